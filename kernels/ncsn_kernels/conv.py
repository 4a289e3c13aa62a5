"""The dilated convolution as an implicit GEMM on tensor cores, with its epilogue."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ncsn_kernels.epilogue import Epilogue, Tile, finish_tile, locate, prepare_tile, tile_pixels
from ncsn_kernels.launch import launch
from ncsn_kernels.prologue import Norm, block_pixels, norm_arguments, prepare_pixels
from ncsn_kernels.statistics import norm_affine

ROW_BYTES = 128  # of one step's input channels: the widest swizzle
RUN_TIME_SIZES = [
    "source_height",
    "source_width",
    "dilation",
    "bias_step",
    "height",
    "width",
]


@dataclass(frozen=True)
class Convolution:
    """The input, weight and geometry of one convolution.

    Channel counts are multiples of 16. An even kernel has stride 2, as it includes a 2x2 mean.
    """

    source: Tensor  # [N, H, W, inputs]
    weight: Tensor  # [outputs, kernel, kernel, inputs], with inputs a multiple of 32 in fp8
    dilation: int
    circular: bool
    scales: Tensor | None = None  # float32 [outputs], in fp8
    appended: Tensor | None = None  # for a 1x1 kernel, more input channels in a map of their own

    @property
    def stride(self) -> int:
        return 2 - self.weight.shape[1] % 2

    @property
    def padding(self) -> int:
        return self.dilation * ((self.weight.shape[1] - 1) // 2)

    @property
    def step_inputs(self) -> int:
        """The input channels for each step of the main loop, which is the GEMM's block of K."""
        inputs = self.weight.shape[3] | (0 if self.appended is None else self.source.shape[3])
        return min(inputs & -inputs, ROW_BYTES // self.source.itemsize)

    def arguments(self, tile: Tile, tma: bool) -> dict[str, Any]:
        source: Any = self.source
        appended: Any = self.appended
        weight: Any = self.weight.flatten(1)
        if tma:
            box = [1, tile.rows, tile.columns, self.step_inputs]
            source = TensorDescriptor.from_tensor(source, box)
            appended = None if appended is None else TensorDescriptor.from_tensor(appended, box)
            weight = TensorDescriptor.from_tensor(weight, [tile.channels, self.step_inputs])
        return {
            "source": source,
            "appended": appended,
            "weight": weight,
            "scales": self.scales,
            "source_height": self.source.shape[1],
            "source_width": self.source.shape[2],
            "dilation": self.dilation,
            "INPUTS": self.source.shape[3],
            "APPENDED_INPUTS": 0 if self.appended is None else self.appended.shape[3],
            "STEP_INPUTS": self.step_inputs,
            "KERNEL": self.weight.shape[1],
            "CIRCULAR": self.circular,
            "TMA": tma,
            # Three TF32 products give fp32's accuracy on tensor cores.
            "PRECISION": "tf32x3" if self.source.dtype == torch.float32 else None,
        }


@triton.jit
def _add_products(
    sums: tl.tensor,
    source: tl.tensor,
    inputs: tl.tuple,
    place: tl.tuple,
    filters: tl.tensor,
    FIRST_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    ALL_INPUTS: tl.constexpr,
    STEP_INPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    CIRCULAR: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Add one source's products with the weight to `sums`.

    The source holds the weight's input channels from `FIRST_INPUT` on.
    """
    image, _, top, left, channel = place
    weight, source_height, source_width, dilation = inputs
    stride: tl.constexpr = 2 - KERNEL % 2
    steps_a_tap: tl.constexpr = (INPUTS + STEP_INPUTS - 1) // STEP_INPUTS
    if not TMA:
        rows, columns = tile_pixels(top, left, TILE_ROWS, TILE_COLUMNS)
        lanes = tl.arange(0, STEP_INPUTS)[None, :]
        tap_inputs: tl.constexpr = (ALL_INPUTS + STEP_INPUTS - 1) // STEP_INPUTS * STEP_INPUTS
        filter_at = filters[:, None] * (KERNEL * KERNEL * tap_inputs) + FIRST_INPUT + lanes
        plane = source + image.to(tl.int64) * source_height * source_width * INPUTS

    for step in range(KERNEL * KERNEL * steps_a_tap):
        tap = step // steps_a_tap
        lane = (step - tap * steps_a_tap) * STEP_INPUTS
        down = (tap // KERNEL - (KERNEL - 1) // 2) * dilation
        right = (tap - tap // KERNEL * KERNEL - (KERNEL - 1) // 2) * dilation
        if TMA:  # it reads zeros outside the image, which is the padding
            x = source.load([image, top + down, left + right, lane])
            x = x.reshape(TILE_ROWS * TILE_COLUMNS, STEP_INPUTS)
            w = weight.load([channel, FIRST_INPUT + step * STEP_INPUTS])
        else:
            y_at, x_at = rows * stride + down, columns * stride + right
            if CIRCULAR:
                y_at, x_at = _wrap(y_at, source_height), _wrap(x_at, source_width)
            inside = (y_at >= 0) & (y_at < source_height) & (x_at >= 0) & (x_at < source_width)
            pixel_at = ((y_at * source_width + x_at) * INPUTS)[:, None] + lanes
            exists = inside[:, None]
            if INPUTS % STEP_INPUTS != 0:
                exists &= lane + lanes < INPUTS
            x = tl.load(plane + lane + pixel_at, mask=exists, other=0.0)
            w = tl.load(weight + step * STEP_INPUTS + filter_at)
        sums = tl.dot(w, x.T, sums, input_precision=PRECISION)
    return sums


@triton.jit
def _convolve_tile(
    number: tl.tensor,
    source: tl.tensor,
    appended: tl.tensor,
    inputs: tl.tuple,
    scales: tl.tensor,
    outputs: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    APPENDED_INPUTS: tl.constexpr,
    STEP_INPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    CIRCULAR: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    AFTER: tl.constexpr,
    NEXT_ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Compute output tile `number`, and return what `finish_tile` does.

    The sums are [channels, pixels]. This way round, both operands go from shared memory straight to
    the tensor cores.
    """
    place = locate(number, height, width, CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS)
    # Channels past the last repeat the first ones, and the epilogue drops them.
    filters = (place[4] + tl.arange(0, TILE_CHANNELS)) % CHANNELS
    sums = tl.zeros([TILE_CHANNELS, TILE_ROWS * TILE_COLUMNS], tl.float32)
    sums = _add_products(
        sums, source, inputs, place, filters, 0, INPUTS, INPUTS + APPENDED_INPUTS, STEP_INPUTS,
        KERNEL, CIRCULAR, TMA, PRECISION, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip
    if APPENDED_INPUTS > 0:
        sums = _add_products(
            sums, appended, inputs, place, filters, INPUTS, APPENDED_INPUTS,
            INPUTS + APPENDED_INPUTS, STEP_INPUTS, KERNEL, CIRCULAR, TMA, PRECISION, TILE_ROWS,
            TILE_COLUMNS,
        )  # fmt: skip
    if scales is not None:
        sums *= tl.load(scales + filters)[:, None]
    return finish_tile(
        sums, place, outputs, height, width, AFTER, NEXT_ACTIVATION, RAGGED, CHANNELS,
        TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip


@triton.jit
def _halves(vector: tl.tensor) -> tl.tuple:
    return vector.reshape(2, vector.shape[0] // 2).T.split()


@triton.jit
def _wrap(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(at < 0, at + size, tl.where(at >= size, at - size, at))


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "levels"])
def conv_kernel(
    source: tl.tensor,
    appended: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    dilation: tl.tensor,
    bias: tl.tensor,
    bias_step: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    target: tl.tensor,
    activated: tl.tensor,
    statistics: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    APPENDED_INPUTS: tl.constexpr,
    STEP_INPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    CIRCULAR: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    AFTER: tl.constexpr,
    NEXT_ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    # With a table, a program owns a whole image, and goes on to the next layer's prologue.
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    prepared: tl.tensor,
    REAL_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    inputs = weight, source_height, source_width, dilation
    outputs = bias, bias_step, scale, first, second, target, activated, statistics
    tiles = tl.cdiv(height, TILE_ROWS) * tl.cdiv(width, TILE_COLUMNS)
    if table is None:
        _convolve_tile(
            tl.program_id(0), source, appended, inputs, scales, outputs, height, width, INPUTS,
            APPENDED_INPUTS, STEP_INPUTS, KERNEL, CIRCULAR, TMA, PRECISION, AFTER, NEXT_ACTIVATION,
            RAGGED, CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS,
        )  # fmt: skip
    elif IN_REGISTERS:
        image, blocks = tl.program_id(0), BLOCK_CHANNELS // TILE_CHANNELS
        held: tl.tuple = ()
        for block in tl.static_range(BLOCK_CHANNELS // TILE_CHANNELS):
            finished = _convolve_tile(
                image * blocks + block, source, appended, inputs, scales, outputs, height, width,
                INPUTS, APPENDED_INPUTS, STEP_INPUTS, KERNEL, CIRCULAR, TMA, PRECISION, AFTER, None,
                RAGGED, CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS,
            )  # fmt: skip
            held += (finished,)
        tl.debug_barrier()  # the norm reads the statistics that other threads have stored
        gain, shift = norm_affine(
            statistics, 1, table, levels, labels, image, REAL_CHANNELS, CHANNELS, BLOCK_CHANNELS
        )
        if BLOCK_CHANNELS == TILE_CHANNELS:
            prepare_tile(held[0], prepared, gain, shift, NEXT_ACTIVATION)
        else:
            gains, shifts = _halves(gain), _halves(shift)
            prepare_tile(held[1], prepared, gains[1], shifts[1], NEXT_ACTIVATION)
            prepare_tile(held[0], prepared, gains[0], shifts[0], NEXT_ACTIVATION)
    else:
        image, own = tl.program_id(0), tiles * ((CHANNELS + TILE_CHANNELS - 1) // TILE_CHANNELS)
        number = image * own
        while number < (image + 1) * own:
            _convolve_tile(
                number, source, appended, inputs, scales, outputs, height, width, INPUTS,
                APPENDED_INPUTS, STEP_INPUTS, KERNEL, CIRCULAR, TMA, PRECISION, AFTER, None, RAGGED,
                CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS,
            )  # fmt: skip
            number += 1
        tl.debug_barrier()  # the tail reads what the program's other threads have stored
        base = image.to(tl.int64) * height * width * CHANNELS
        prepare_pixels(
            target + base, prepared + base, image, tl.zeros_like(image), height * width,
            (statistics, tiles, table, levels, labels), NEXT_ACTIVATION, REAL_CHANNELS, CHANNELS,
            CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS,
        )  # fmt: skip


def conv(convolution: Convolution, epilogue: Epilogue, tile: Tile, tma: bool) -> None:
    """Launch the convolution and its epilogue, with one program for each tile."""
    launch(
        conv_kernel,
        (tile.programs(epilogue.target),),
        **convolution.arguments(tile, tma),
        **epilogue.arguments(tile, tma),
        **norm_arguments(None, 1),
        prepared=None,
        BLOCK_PIXELS=1,
        IN_REGISTERS=False,
    )


def conv_whole_image(
    convolution: Convolution,
    epilogue: Epilogue,
    tile: Tile,
    tma: bool,
    *,
    may_hold: bool,
    norm: Norm,
    activates: bool,
    prepared: Tensor,
) -> None:
    """Launch the convolution and then the next layer's norm and activation, into `prepared`.

    One program takes a whole image, and reads its values back from the target once the norm is
    known. With `may_hold`, one tile with up to two blocks of channels waits in registers.
    """
    channels, activation = prepared.shape[3], epilogue.activation if activates else None
    in_registers = may_hold and tile.count(prepared) == 1 and channels <= 2 * tile.channels
    tail: dict[str, Any] = {"NEXT_ACTIVATION": activation}
    if not in_registers:  # the barrier before the values are read back would not wait for TMA
        tail["target"] = epilogue.target
    launch(
        conv_kernel,
        (len(prepared),),
        **convolution.arguments(tile, tma),
        **epilogue.arguments(tile, tma) | tail,
        **norm_arguments(norm, channels),
        prepared=tile.described(prepared, in_registers),
        IN_REGISTERS=in_registers,
        BLOCK_PIXELS=block_pixels(channels) * tile.warps // 4,
    )
