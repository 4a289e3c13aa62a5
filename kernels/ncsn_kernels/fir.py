"""`upfirdn2d` over [N, H, W, C]. ncsn_fast/recording/fir.py defines it."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.pixels import pixel_block, pixel_grid


@triton.jit
def _source_of(at: tl.tensor, size: tl.tensor, UP: tl.constexpr) -> tl.tuple:
    """The source's index for a place in the upsampled map, and whether a pixel lies there.

    The other places hold inserted zeros or padding.
    """
    return at // UP, (at >= 0) & (at % UP == 0) & (at < size * UP)


@triton.jit(do_not_specialize=["source_height", "source_width", "pixels", "width", "pad"])
def fir_kernel(
    source: tl.tensor,
    target: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    taps: tl.tensor,
    pad: tl.tensor,
    SIZE: tl.constexpr,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    image, pixel, channels, exists = pixel_block(pixels, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS)
    plane = source + image * source_height * source_width * CHANNELS + channels
    total = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
    for i in range(SIZE):
        row, has_row = _source_of(pixel // width * DOWN - pad + i, source_height, UP)
        for j in tl.static_range(SIZE):
            column, has_column = _source_of(pixel % width * DOWN - pad + j, source_width, UP)
            at = (row * source_width + column) * CHANNELS
            x = tl.load(plane + at, mask=exists & has_row & has_column, other=0.0)
            total += tl.load(taps + (SIZE - i) * SIZE - 1 - j) * x.to(tl.float32)
    out = target + image * pixels * CHANNELS + pixel * CHANNELS + channels
    tl.store(out, total.to(target.dtype.element_ty), mask=exists)


def fir(source: Tensor, target: Tensor, taps: Tensor, up: int, down: int, pad: int) -> None:
    """Upsample, filter and downsample `source` into `target`.

    `taps` is float32 [size, size], and `pad` is the padding before the first pixel.
    """
    (height, width), (grid, blocks) = target.shape[1:3], pixel_grid(target)
    sizes = *source.shape[1:3], height * width, width
    launch(fir_kernel, grid, source, target, *sizes, taps, pad, len(taps), up, down, **blocks)
