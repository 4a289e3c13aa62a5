"""Norms as tables of scales and shifts, float32 [N, 2, C], for another kernel to apply."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.prologue import Norm, norm_arguments
from ncsn_kernels.statistics import concatenated_moments, norm_affine, row_of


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
    """Write InstanceNorm++'s scales and shifts to `target`, from a map's statistics."""
    images, tiles, _, channels = statistics.shape
    arguments = norm_arguments(norm, channels)
    launch(affine_kernel, (images,), target, statistics, tiles, CHANNELS=channels, **arguments)


@triton.jit(do_not_specialize=["tiles", "appended_tiles", "levels"])
def group_affine_kernel(
    target: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    appended: tl.tensor,
    appended_tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    epsilon: tl.tensor,
    FIRST_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Each program computes one group of one image. A group may span both concatenated maps."""
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHANNELS)
    real = lanes < GROUP_CHANNELS
    channels = tl.where(real, tl.program_id(1) * GROUP_CHANNELS + lanes, CHANNELS)
    count, means, squares = concatenated_moments(
        statistics, tiles, appended, appended_tiles, image, channels, FIRST_CHANNELS, CHANNELS
    )
    mean = tl.sum(means) / GROUP_CHANNELS
    variance = tl.sum(squares + count * (means - mean) * (means - mean)) / tl.sum(count)

    rows = table + row_of(labels, image, levels) * (3 * CHANNELS) + channels
    scale = tl.load(rows, mask=real, other=0.0) * tl.rsqrt(variance + epsilon)
    shift = tl.load(rows + 2 * CHANNELS, mask=real, other=0.0) - scale * mean
    tl.store(target + image * (2 * CHANNELS) + channels, scale, mask=real)
    tl.store(target + image * (2 * CHANNELS) + CHANNELS + channels, shift, mask=real)


def group_affine(norm: Norm, statistics: list[Tensor], target: Tensor) -> None:
    """Write GroupNorm's scales and shifts to `target`, for one map or two concatenated.

    The target's padding is left as it is.
    """
    first, appended, *_ = *statistics, None
    size = norm.real_channels // norm.groups
    launch(
        group_affine_kernel,
        (len(target), norm.groups),
        target,
        first,
        first.shape[1],
        appended,
        0 if appended is None else appended.shape[1],
        norm.table,
        len(norm.table),
        norm.labels,
        float(norm.epsilon),
        FIRST_CHANNELS=first.shape[3],
        CHANNELS=target.shape[2],
        GROUP_CHANNELS=size,
        BLOCK_CHANNELS=triton.next_power_of_2(size),
        num_warps=1,
    )
