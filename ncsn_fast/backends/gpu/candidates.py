"""The ways to run a convolution on a GPU, and which are worth trying for a layer."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ncsn_fast.backends.gpu.bound_conv import BoundConv
from ncsn_fast.backends.gpu.cuda_tiles import likeliest_forms
from ncsn_kernels.epilogue import Tile

TILE_COLUMNS = 16
SMALLEST_DOT = 16
MOST_STAGES = 4
MOST_WHOLE_IMAGE_TILES = 16
MINOR_SHARE = 0.05  # of the arithmetic: for less, several large tiles are not worth compiling


class Card(NamedTuple):
    name: str
    capability: int  # 90 is Hopper
    multiprocessors: int
    shared_bytes: int  # the most shared memory for one thread block
    memory_bytes: int

    @property
    def has_tma(self) -> bool:
        """Whether to use TMA loads, which is so on Hopper and data-centre Blackwell.

        Consumer Blackwell has the unit too, but no tensor cores that read shared memory.
        """
        return 90 <= self.capability < 120

    @staticmethod
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":
            return Card("interpreter", 90, 1, 227 * 1024, 2**33)
        found: Any = torch.cuda.get_device_properties(device)
        return Card(
            found.name,
            10 * found.major + found.minor,
            found.multi_processor_count,
            found.shared_memory_per_block_optin,
            found.total_memory,
        )


class Candidate(NamedTuple):
    design: str  # "tiles", "whole image", "cudnn" or "cuda"
    channels: int
    pixels: int
    warps: int
    tma: bool = False

    def __str__(self) -> str:
        loads = "" if self.design in ("cudnn", "cuda") else " tma" if self.tma else " pointers"
        return f"{self.design} {self.channels}x{self.pixels}{loads}"

    def tile_for(self, target: Tensor) -> Tile:
        """This candidate's tile, shrunk to fit a map [N, H, W, C]."""
        height, width, channels = map(triton.next_power_of_2, target.shape[1:])
        columns, channels = min(width, TILE_COLUMNS), min(channels, self.channels)
        rows = max(min(height, self.pixels // columns), SMALLEST_DOT // columns)
        return Tile(
            channels, rows, columns, self.warps if channels * rows * columns >= 128 * 64 else 4
        )

    def tile(self, bound: BoundConv, card: Card) -> Tile:
        """The tile for this layer, with as many pipeline stages as fit the card's shared memory."""
        tile, source = self.tile_for(bound.epilogue.target), bound.convolution.source
        stage = (
            (tile.channels + tile.rows * tile.columns)
            * bound.convolution.step_inputs
            * source.itemsize
        )
        # tf32x3 also keeps split copies of its operands in shared memory.
        spare = 1024 + (2 * stage if source.itemsize == 4 else 0)
        buffers = (card.shared_bytes - spare) // stage
        if self.design == "tiles" and card.shared_bytes > 6 * stage + 4096 > 2**17:
            buffers = 3  # two programs then fit a multiprocessor, and hide each other's epilogues
        # Where the tensor cores read registers, Triton keeps one buffer fewer than it has stages.
        stages = min(MOST_STAGES, max(2, buffers + (not card.has_tma)))
        return tile._replace(stages=stages)


LARGE = Candidate("tiles", 128, 256, 8)
WIDE = Candidate("tiles", 256, 128, 8)  # it reads half as many pixels, which no other tile shares
MEDIUM = Candidate("tiles", 128, 128, 8)
SMALL = Candidate("tiles", 64, 64, 4)
TINY = Candidate("tiles", 64, 32, 4)
CUDNN = Candidate("cudnn", 64, 128, 8)


def candidates_for(bound: BoundConv, card: Card) -> list[Candidate]:
    """List the candidates to try for a layer, with the likeliest winner first.

    Each costs a compilation, so those that cannot win are left out.
    """
    if bound.own_prologue:
        return _cuda_candidates(bound, card)
    target, next_prologue = bound.epilogue.target, bound.next_prologue
    in_fp32 = bound.convolution.source.dtype == torch.float32

    def fill(candidate: Candidate) -> float:
        """The number of programs for each multiprocessor."""
        return candidate.tile(bound, card).programs(target) / card.multiprocessors

    is_wide = card.capability == 90 and target.shape[3] % WIDE.channels == 0
    big = [SMALL] if in_fp32 else [LARGE, *[WIDE] * is_wide, MEDIUM]
    is_minor = bound.share < MINOR_SHARE and fill(big[0]) >= 2
    chosen = [candidate for candidate in big[: 1 if is_minor else None] if fill(candidate) >= 0.5]
    if fill(big[-1]) < 2:
        chosen += [SMALL, TINY] if fill(SMALL) < 1 else [SMALL]
    uses_tma = card.has_tma and bound.suits_tma
    # With pointers, the large tile leaves no registers for a loop round it.
    whole = big[0 if uses_tma else -1]._replace(design="whole image")
    if (
        not is_minor
        and next_prologue is not None
        and next_prologue.norm is not None
        and 2 * len(target) >= card.multiprocessors
        and whole.tile(bound, card).count(target) <= MOST_WHOLE_IMAGE_TILES
    ):
        chosen.append(whole)
    if uses_tma:
        chosen = [candidate._replace(tma=True) for candidate in chosen]
    if bound.suits_cudnn:
        chosen.append(CUDNN)
    distinct = {(c.design, c.tile(bound, card)): c for c in reversed(chosen)}
    return [candidate for candidate in dict.fromkeys(chosen) if candidate in distinct.values()]


def _cuda_candidates(bound: BoundConv, card: Card) -> list[Candidate]:
    forms = likeliest_forms(bound.fused.form(), len(bound.epilogue.target), card.multiprocessors)
    return [Candidate("cuda", form.filters, form.strips.pixels, warps=12) for form in forms]
