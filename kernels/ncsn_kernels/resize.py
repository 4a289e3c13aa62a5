"""Bilinear resizing with aligned corners, over [N, H, W, C]."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch

BLOCK_ELEMENTS = 2048


@triton.jit
def _between(at: tl.tensor, ratio: tl.tensor, size: tl.tensor) -> tl.tuple:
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
    blocks = tl.cdiv(pixels, BLOCK_PIXELS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    exists = (pixel < pixels) & (channels < CHANNELS)
    upper, lower, to_lower = _between(pixel // width, down, source_height)
    left, right, to_right = _between(pixel % width, across, source_width)
    plane = source + image * source_height * source_width * CHANNELS + channels
    above, below = plane + upper * source_width * CHANNELS, plane + lower * source_width * CHANNELS
    top = _blend(above + left * CHANNELS, above + right * CHANNELS, to_right, exists)
    bottom = _blend(below + left * CHANNELS, below + right * CHANNELS, to_right, exists)
    resized = (top + to_lower * (bottom - top)).to(target.dtype.element_ty)
    tl.store(target + image * pixels * CHANNELS + pixel * CHANNELS + channels, resized, mask=exists)


def resize(source: Tensor, target: Tensor) -> None:
    (images, source_height, source_width, channels), (height, width) = (
        source.shape,
        target.shape[1:3],
    )
    block_channels = triton.next_power_of_2(channels)
    block_pixels = max(1, BLOCK_ELEMENTS // block_channels)
    launch(
        resize_kernel,
        (images * triton.cdiv(height * width, block_pixels),),
        source,
        target,
        source_height,
        source_width,
        pixels=height * width,
        width=width,
        down=(source_height - 1) / max(height - 1, 1),
        across=(source_width - 1) / max(width - 1, 1),
        CHANNELS=channels,
        BLOCK_CHANNELS=block_channels,
        BLOCK_PIXELS=block_pixels,
    )
