"""Converts a float32 tensor [N, C, H, W] to the kernels' [N, H, W, channels], padded with zeros.

At the lowest sigma the noise is only about 20 fp16 steps of a pixel. So an image is split: the C
rounded values come first, and then their C rounding errors. The weights on it appear twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.pixels import pixel_block, pixel_grid


@triton.jit(do_not_specialize=["pixels"])
def ingest_kernel(
    x: tl.tensor,
    target: tl.tensor,
    pixels: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    image, pixel, channels, exists = pixel_block(pixels, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS)
    used = exists & (channels < (2 if SPLITS else 1) * REAL_CHANNELS)
    real = channels % REAL_CHANNELS if SPLITS else channels
    at = pixel * REAL_CHANNELS + real if CHANNELS_LAST else real * pixels + pixel
    value = tl.load(x + image * REAL_CHANNELS * pixels + at, mask=used, other=0.0)
    value = tl.where(used, (value - centre) * scale, 0.0)
    rounded = value.to(target.dtype.element_ty)
    remainder = (value - rounded.to(tl.float32)).to(target.dtype.element_ty)
    tl.store(
        target + image * pixels * CHANNELS + pixel * CHANNELS + channels,
        tl.where(channels < REAL_CHANNELS, rounded, remainder),
        mask=exists,
    )


def ingest(x: Tensor, target: Tensor, centre: float, scale: float, splits: bool) -> None:
    """Stores (x - centre) * scale. x is contiguous, or else channels-last."""
    (_, channels, height, width), (grid, blocks) = x.shape, pixel_grid(target)
    numbers, layout = (height * width, float(centre), float(scale)), (splits, not x.is_contiguous())
    launch(ingest_kernel, grid, x, target, *numbers, *layout, channels, **blocks)
