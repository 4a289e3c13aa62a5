"""All that the CUDA kernel is compiled for: a layer's sizes and formats, and its tile."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.prologue import Norm
from ncsn_kernels.rounding import LARGEST_E4M3

SHARED_BYTES = 227 * 1024
TEAM_FILTERS = 64
MOST_FILTERS, MOST_PIXELS = 2 * TEAM_FILTERS, 256  # of a tile
STRIP_COLUMNS = 8
STAGE_BYTES = 64
# Two such halos, the norm of so many channels and the weights fill the shared memory.
MOST_HALO_PIXELS, MOST_INPUTS = 1024, 1280
MOST_UNMERGED_TILES = 32  # of statistics, which the kernel then merges for itself


class Strips(NamedTuple):
    """A tile of pixels: `across` strips side by side, each 8 columns wide."""

    across: int
    rows: int

    @property
    def pixels(self) -> int:
        return self.across * self.rows * STRIP_COLUMNS

    def tiles(self, height: int, width: int) -> int:
        return cdiv(height, self.rows) * cdiv(width, self.across * STRIP_COLUMNS)

    def halo_pixels(self, margin: int) -> int:
        """`margin` is how many more rows and columns the taps read than a strip has."""
        return self.across * (self.rows + margin) * (STRIP_COLUMNS + margin)

    @staticmethod
    @cache
    def covering(height: int, width: int, margin: int, most_pixels: int) -> "Strips":
        """Those that cover a map in the fewest tiles, then with the least waste and halo."""
        most = most_pixels // STRIP_COLUMNS
        shapes = (Strips(n, rows) for n in range(1, most + 1) for rows in range(1, most // n + 1))
        return min(
            (strips for strips in shapes if strips.halo_pixels(margin) <= MOST_HALO_PIXELS),
            key=lambda s: (s.tiles(height, width), s.pixels, s.halo_pixels(margin)),
        )


class Form(NamedTuple):
    height: int
    width: int
    source_height: int
    source_width: int
    first_inputs: int
    appended_inputs: int
    weight_inputs: int
    outputs: int
    kernel: int
    dilation: int
    circular: bool
    fp8: bool
    float_target: bool
    before: str
    after: str
    teams: int = 1
    strips: Strips = Strips(1, 1)

    @property
    def filters(self) -> int:
        return self.teams * TEAM_FILTERS

    @property
    def margin(self) -> int:
        """An even kernel runs as four of half its size."""
        return self.dilation * (self.kernel // (2 - self.kernel % 2) - 1)

    def tiled(self, most_filters: int, most_pixels: int) -> "Form":
        return self._replace(
            teams=cdiv(min(self.outputs, most_filters), TEAM_FILTERS),
            strips=Strips.covering(self.height, self.width, self.margin, most_pixels),
        )

    @property
    def tiles(self) -> int:
        return self.strips.tiles(self.height, self.width)

    def jobs(self, images: int) -> int:
        return images * self.tiles * cdiv(self.outputs, self.filters)

    def header(self) -> str:
        """The text of form.cuh."""
        constants = {
            "int kHeight": self.height,
            "int kWidth": self.width,
            "int kSourceHeight": self.source_height,
            "int kSourceWidth": self.source_width,
            "int kWeightInputs": self.weight_inputs,
            "int kFirstInputs": self.first_inputs,
            "int kAppendedInputs": self.appended_inputs,
            "int kOutputs": self.outputs,
            "int kKernel": self.kernel,
            "int kDilation": self.dilation,
            "int kTeams": self.teams,
            "int kStrips": self.strips.across,
            "int kRows": self.strips.rows,
            "int kSharedBytes": SHARED_BYTES,
            "bool kCircular": int(self.circular),
            "bool kFp8": int(self.fp8),
            "float kLargestE4m3": LARGEST_E4M3.value,
        }
        macros = {"BEFORE": self.before, "AFTER": self.after, **self._wgmma()}
        return "\n".join(
            [
                f"using Target = {'float' if self.float_target else 'unsigned short'};",
                *(f"constexpr {name} = {value};" for name, value in constants.items()),
                *(f"#define NCSN_{name} {text}" for name, text in macros.items()),
            ]
        )

    def _wgmma(self) -> dict[str, str]:
        """The instruction and its operands: a thread's sums, two descriptors and a predicate."""
        count = self.strips.pixels // 2
        sums = ", ".join(f"%{i}" for i in range(count))
        operands, layouts = ("k32.f32.e4m3.e4m3", "") if self.fp8 else ("k16.f32.f16.f16", ", 0, 0")
        instruction = (
            f"{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; "
            f"wgmma.mma_async.sync.aligned.m64n{self.strips.pixels}{operands} "
            f"{{{sums}}}, %{count}, %{count + 1}, adds, 1, 1{layouts}; }}"
        )
        return {
            "WGMMA": f'"{instruction}"',
            "WGMMA_SUMS": ", ".join(f'"+f"(sums[{i}])' for i in range(count)),
        }


class OwnPrologue(NamedTuple):
    """What the CUDA kernel does to its source as it loads it."""

    activation: str | None = None
    norm: Norm | None = None
    statistics: tuple[Tensor, ...] = ()  # of each source, for the norm


class FusedConv(NamedTuple):
    """A layer for the CUDA kernel. Its sources are fp16, also where its weights are fp8."""

    prologue: OwnPrologue
    convolution: Convolution
    epilogue: Epilogue

    def form(self, most_filters: int = MOST_FILTERS, most_pixels: int = MOST_PIXELS) -> Form:
        convolution, (_, height, width, outputs) = self.convolution, self.epilogue.target.shape
        _, kernel, _, weight_inputs = convolution.weight.shape
        return Form(
            height,
            width,
            source_height=convolution.source.shape[1],
            source_width=convolution.source.shape[2],
            first_inputs=convolution.source.shape[3],
            appended_inputs=0 if convolution.appended is None else convolution.appended.shape[3],
            weight_inputs=weight_inputs,
            outputs=outputs,
            kernel=kernel,
            dilation=convolution.dilation,
            circular=convolution.circular,
            fp8=convolution.scales is not None,
            float_target=self.epilogue.target.dtype == torch.float32,
            # Whether either activation applies is a run-time flag, so that layers share forms.
            before=self.prologue.activation or self.epilogue.activation,
            after=self.epilogue.activation,
        ).tiled(most_filters, most_pixels)
