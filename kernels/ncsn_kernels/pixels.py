"""Shares a map [N, H, W, C] among programs, each of which takes a run of one image's pixels."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_ELEMENTS = 2048


def pixel_grid(target: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The launch's grid, and the constants that `pixel_block` takes."""
    images, height, width, channels = target.shape
    block_channels = triton.next_power_of_2(channels)
    block_pixels = max(1, BLOCK_ELEMENTS // block_channels)
    blocks = {"CHANNELS": channels, "BLOCK_CHANNELS": block_channels, "BLOCK_PIXELS": block_pixels}
    return (images * triton.cdiv(height * width, block_pixels),), blocks


@triton.jit
def pixel_block(
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> tl.tuple:
    """This program's image, its pixels as a column, its channels as a row, and which exist."""
    blocks = tl.cdiv(pixels, BLOCK_PIXELS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    return image, pixel, channels, (pixel < pixels) & (channels < CHANNELS)
