"""InstanceNorm++ as a table of scales and shifts, for the CUDA kernel to apply."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.prologue import Norm, norm_arguments
from ncsn_kernels.statistics import norm_affine


@triton.jit(do_not_specialize=["tiles", "levels"])
def affine_kernel(
    target: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    image, channels = tl.program_id(0), tl.arange(0, BLOCK_CHANNELS)
    scale, shift = norm_affine(
        statistics, tiles, table, levels, labels, image, REAL_CHANNELS, CHANNELS, BLOCK_CHANNELS
    )
    own = target + image.to(tl.int64) * (2 * CHANNELS) + channels
    tl.store(own, scale, mask=channels < CHANNELS)
    tl.store(own + CHANNELS, shift, mask=channels < CHANNELS)


def affine(norm: Norm, statistics: Tensor, target: Tensor) -> None:
    """`target` is float32 [N, 2, C]."""
    images, tiles, _, channels = statistics.shape
    arguments = norm_arguments(norm, channels)
    launch(affine_kernel, (images,), target, statistics, tiles, CHANNELS=channels, **arguments)
