"""The backward pass of the 5x5 max pool over [N, H, W, C], in two passes and with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.pixels import pixel_block, pixel_grid
from ncsn_kernels.pool import REACH, SIZE


@triton.jit
def _neighbour(
    pixel: tl.tensor, height: tl.tensor, width: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tuple:
    row, column = pixel // width + down, pixel % width + across
    return row * width + column, (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit(do_not_specialize=["height", "width"])
def largest_tap_kernel(
    source: tl.tensor,
    taps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Store which of each window's 25 pixels is the largest. Among equals it is the first."""
    image, pixel, channels, exists = pixel_block(
        height * width, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS
    )
    base = image * height * width * CHANNELS
    largest = tl.full([BLOCK_PIXELS, BLOCK_CHANNELS], float("-inf"), tl.float32)
    chosen = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.int32)
    for i in range(SIZE):
        for j in tl.static_range(SIZE):
            other, inside = _neighbour(pixel, height, width, i - REACH, j - REACH)
            at = base + (other * CHANNELS + channels)
            x = tl.load(source + at, mask=exists & inside, other=float("-inf")).to(tl.float32)
            chosen = tl.where(x > largest, i * SIZE + j, chosen)
            largest = tl.maximum(largest, x)
    tl.store(taps + base + (pixel * CHANNELS + channels), chosen.to(tl.int8), mask=exists)


@triton.jit(do_not_specialize=["height", "width"])
def gather_taps_kernel(
    gradient: tl.tensor,
    taps: tl.tensor,
    target: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Each pixel sums the gradients of the windows that chose it."""
    image, pixel, channels, exists = pixel_block(
        height * width, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS
    )
    base = image * height * width * CHANNELS
    total = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
    for i in range(SIZE):
        for j in tl.static_range(SIZE):
            window, inside = _neighbour(pixel, height, width, REACH - i, REACH - j)
            at = base + (window * CHANNELS + channels)
            chosen = tl.load(taps + at, mask=exists & inside, other=0)
            g = tl.load(gradient + at, mask=exists & inside, other=0.0).to(tl.float32)
            total += tl.where(chosen.to(tl.int32) == i * SIZE + j, g, 0.0)
    out = target + base + (pixel * CHANNELS + channels)
    tl.store(out, total.to(target.dtype.element_ty), mask=exists)


def max_pool_gradient(source: Tensor, gradient: Tensor, taps: Tensor, target: Tensor) -> None:
    """Write the gradient of the pool's input to `target`.

    `taps` is int8 working memory of the maps' shape.
    """
    size, (grid, blocks) = target.shape[1:3], pixel_grid(target)
    launch(largest_tap_kernel, grid, source, taps, *size, **blocks)
    launch(gather_taps_kernel, grid, gradient, taps, target, *size, **blocks)
