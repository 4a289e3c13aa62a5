"""The network's input, from float32 [N, C, H, W] to the kernels' [N, H, W, channels].

At the lowest sigma the noise is only about 20 fp16 steps of a pixel. So the channels are the C
rounded values, then what rounding took from each, then zeros; the first weights appear twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch

BLOCK_ELEMENTS = 2048


@triton.jit(do_not_specialize=["pixels"])
def ingest_kernel(
    x: tl.tensor,
    target: tl.tensor,
    pixels: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(pixels, BLOCK_PIXELS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    used = (pixel < pixels) & (channels < 2 * REAL_CHANNELS)
    planes = x + image * REAL_CHANNELS * pixels + channels % REAL_CHANNELS * pixels
    value = tl.load(planes + pixel, mask=used, other=0.0)
    value = tl.where(used, (value - centre) * scale, 0.0)
    rounded = value.to(target.dtype.element_ty)
    remainder = (value - rounded.to(tl.float32)).to(target.dtype.element_ty)
    tl.store(
        target + image * pixels * CHANNELS + pixel * CHANNELS + channels,
        tl.where(channels < REAL_CHANNELS, rounded, remainder),
        mask=(pixel < pixels) & (channels < CHANNELS),
    )


def ingest(x: Tensor, target: Tensor, centre: float, scale: float) -> None:
    """Stores (x - centre) * scale."""
    images, height, width, channels = target.shape
    block_channels = triton.next_power_of_2(channels)
    block_pixels = max(1, BLOCK_ELEMENTS // block_channels)
    launch(
        ingest_kernel,
        (images * triton.cdiv(height * width, block_pixels),),
        x,
        target,
        height * width,
        centre=centre,
        scale=scale,
        REAL_CHANNELS=x.shape[1],
        CHANNELS=channels,
        BLOCK_CHANNELS=block_channels,
        BLOCK_PIXELS=block_pixels,
    )
