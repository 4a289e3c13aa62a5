"""Bilinear resizing with aligned corners, over [N, H, W, C]."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.pixels import pixel_block, pixel_grid


@triton.jit
def _between(at: tl.tensor, ratio: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The two source indices that a target index lies between, and the weight of the second."""
    position = at.to(tl.float32) * ratio
    low = tl.minimum(position.to(tl.int32), size - 1)
    return low, tl.minimum(low + 1, size - 1), position - low.to(tl.float32)


@triton.jit
def _blend(first: tl.tensor, second: tl.tensor, weight: tl.tensor, exists: tl.tensor) -> tl.tensor:
    a = tl.load(first, mask=exists, other=0.0).to(tl.float32)
    return a + weight * (tl.load(second, mask=exists, other=0.0).to(tl.float32) - a)


@triton.jit(do_not_specialize=["source_height", "source_width", "pixels", "width"])
def resize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    image, pixel, channels, exists = pixel_block(pixels, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS)
    upper, lower, to_lower = _between(pixel // width, down, source_height)
    left, right, to_right = _between(pixel % width, across, source_width)
    plane = source + image * source_height * source_width * CHANNELS + channels
    above, below = plane + upper * source_width * CHANNELS, plane + lower * source_width * CHANNELS
    top = _blend(above + left * CHANNELS, above + right * CHANNELS, to_right, exists)
    bottom = _blend(below + left * CHANNELS, below + right * CHANNELS, to_right, exists)
    resized = (top + to_lower * (bottom - top)).to(target.dtype.element_ty)
    tl.store(target + image * pixels * CHANNELS + pixel * CHANNELS + channels, resized, mask=exists)


def resize(source: Tensor, target: Tensor) -> None:
    (source_height, source_width), (height, width) = source.shape[1:3], target.shape[1:3]
    grid, blocks = pixel_grid(target)
    down, across = (source_height - 1) / max(height - 1, 1), (source_width - 1) / max(width - 1, 1)
    sizes = source_height, source_width, height * width, width
    launch(resize_kernel, grid, source, target, *sizes, down, across, **blocks)
