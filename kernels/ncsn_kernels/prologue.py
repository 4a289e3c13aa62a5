"""What precedes a convolution: the norm and the activation, in one pass over [N, H, W, C]."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.activation import activate
from ncsn_kernels.launch import launch
from ncsn_kernels.rounding import rounded_to
from ncsn_kernels.statistics import norm_affine

BLOCK_ELEMENTS = 8192
MOST_BLOCKS_A_PROGRAM = 8
FEWEST_PROGRAMS = 1024


class Norm(NamedTuple):
    """The parameters of a GroupNorm, or of an InstanceNorm++, whose groups are single channels."""

    table: Tensor  # float32 [levels, 3, C]: gain, mean gain, shift
    labels: Tensor  # int64 [N]
    real_channels: int  # the rest of C is padding
    groups: int
    epsilon: float


def norm_arguments(norm: Norm | Tensor | None, channels: int) -> dict[str, Any]:
    """The kernel arguments that describe a norm to `norm_affine`.

    A `Norm` is an InstanceNorm++ that the kernel computes from the statistics. A tensor holds the
    scales and shifts of any norm, already computed, as float32 [N, 2, C].
    """
    table, levels, labels, real_channels = None, 0, None, channels
    if isinstance(norm, Norm):
        (table, labels, real_channels, *_), levels = norm, len(norm.table)
    elif norm is not None:
        table, levels = norm, norm.stride(1)
    return {
        "table": table,
        "levels": levels,
        "labels": labels,
        "REAL_CHANNELS": real_channels,
        "BLOCK_CHANNELS": triton.next_power_of_2(channels),
    }


@triton.jit
def prepare_pixels(
    source: tl.tensor,
    target: tl.tensor,
    image: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    norm: tl.tuple,
    ACTIVATION: tl.constexpr,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TARGET_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Normalise and activate pixels [first, end) of the image that `source` and `target` point to.

    Loads run a block ahead, so that the first one arrives during the norm's own arithmetic.
    """
    channels, block = tl.arange(0, BLOCK_CHANNELS)[None, :], tl.arange(0, BLOCK_PIXELS)[:, None]
    real, source = channels < CHANNELS, source + (block * CHANNELS + channels)
    ahead = tl.load(source + first * CHANNELS, mask=real & (first + block < end), other=0.0)
    statistics, tiles, table, levels, labels = norm
    scale, shift = norm_affine(
        statistics, tiles, table, levels, labels, image, REAL_CHANNELS, CHANNELS, BLOCK_CHANNELS
    )
    while first < end:
        x, pixels = ahead.to(tl.float32) * scale[None, :] + shift[None, :], first + block
        first += BLOCK_PIXELS
        ahead = tl.load(source + first * CHANNELS, mask=real & (first + block < end), other=0.0)
        if ACTIVATION is not None:
            x = activate(x, ACTIVATION)
        at = pixels * TARGET_CHANNELS + channels
        tl.store(target + at, rounded_to(x, target.dtype.element_ty), mask=real & (pixels < end))


@triton.jit(do_not_specialize=["pixels", "span", "tiles", "levels"])
def prologue_kernel(
    source: tl.tensor,
    target: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    ACTIVATION: tl.constexpr,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TARGET_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    spans = tl.cdiv(pixels, span)
    image, first = tl.program_id(0) // spans, tl.program_id(0) % spans * span
    base, norm = image.to(tl.int64) * pixels, (statistics, tiles, table, levels, labels)
    prepare_pixels(
        source + base * CHANNELS, target + base * TARGET_CHANNELS, image, first,
        tl.minimum(first + span, pixels), norm, ACTIVATION, REAL_CHANNELS, CHANNELS,
        TARGET_CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS,
    )  # fmt: skip


def block_pixels(channels: int) -> int:
    return max(1, BLOCK_ELEMENTS // triton.next_power_of_2(channels))


def prologue(
    source: Tensor,
    target: Tensor,
    norm: Norm | Tensor | None,
    statistics: Tensor | None,
    activation: str | None,
) -> None:
    """Apply the norm and the activation to `source`, and write the result to `target`.

    The target may be a slice of a wider map's channels, which is how maps are concatenated.
    """
    images, height, width, channels = source.shape
    pixels, block = height * width, block_pixels(channels)
    # Longer spans repeat the norm's own arithmetic less often.
    blocks = images * triton.cdiv(pixels, block) // FEWEST_PROGRAMS
    span = block * min(max(1, blocks), MOST_BLOCKS_A_PROGRAM)
    launch(
        prologue_kernel,
        (images * triton.cdiv(pixels, span),),
        source,
        target,
        pixels,
        span,
        statistics,
        0 if statistics is None else statistics.shape[1],
        ACTIVATION=activation,
        CHANNELS=channels,
        TARGET_CHANNELS=target.stride(2),
        BLOCK_PIXELS=block,
        **norm_arguments(norm, channels),
        num_warps=8,
    )
