"""Instance statistics: gathered a tile at a time, merged, and turned into InstanceNorm++'s affine.

They are float32 [image, tile, 3, channel]: count, mean and sum of squared deviations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch

EPSILON = tl.constexpr(1e-5)
INLINE_TILES = tl.constexpr(8)  # each reader merges up to this many itself
MERGE_TILES, MERGE_CHANNELS = tl.constexpr(256), tl.constexpr(16)


@triton.jit
def store_statistics(
    tile_statistics: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    exists = channels < CHANNELS
    tl.store(tile_statistics + channels, count, mask=exists)
    tl.store(tile_statistics + CHANNELS + channels, mean, mask=exists)
    tl.store(tile_statistics + 2 * CHANNELS + channels, squares, mask=exists)


@triton.jit
def merge_tiles(
    image_statistics: tl.tensor,
    tiles: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> tl.tuple:
    """Merge an image's tiles by Chan's formula.

    Returns each channel's count, mean and sum of squared deviations.
    """
    count = tl.zeros(channels.shape, tl.float32)
    # Starting from the first tile's mean keeps every sum below small.
    mean = tl.load(image_statistics + CHANNELS + channels, mask=channels < CHANNELS, other=0.0)
    squares = tl.zeros(channels.shape, tl.float32)
    first = 0
    while first < tiles:
        tile = first + tl.arange(0, BLOCK_TILES)[:, None]
        exists = (tile < tiles) & (channels < CHANNELS)[None, :]
        at = image_statistics + tile * (3 * CHANNELS) + channels[None, :]
        counts = tl.load(at, mask=exists, other=0.0)
        means = tl.load(at + CHANNELS, mask=exists, other=0.0)
        within = tl.load(at + 2 * CHANNELS, mask=exists, other=0.0)
        total = count + tl.sum(counts, 0)
        shift = tl.sum(counts * (means - mean[None, :]), 0) / tl.maximum(total, 1.0)
        mean += shift
        between = means - mean[None, :]
        squares += count * shift * shift + tl.sum(within + counts * between * between, 0)
        count = total
        first += BLOCK_TILES
    return count, mean, squares


@triton.jit
def concatenated_moments(
    statistics: tl.tensor,
    tiles: tl.tensor,
    appended: tl.tensor,
    appended_tiles: tl.tensor,
    image: tl.tensor,
    channels: tl.tensor,
    FIRST_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """As `merge_tiles`, for channels of one map or of two concatenated."""
    # A channel past a map's last gives zeros, so the two maps' results can be added.
    own = statistics + image * tiles * (3 * FIRST_CHANNELS)
    count, means, squares = merge_tiles(own, tiles, channels, FIRST_CHANNELS, INLINE_TILES)
    if appended is not None:
        rest: tl.constexpr = CHANNELS - FIRST_CHANNELS
        later = tl.where(channels < FIRST_CHANNELS, rest, channels - FIRST_CHANNELS)
        own = appended + image * appended_tiles * (3 * rest)
        more = merge_tiles(own, appended_tiles, later, rest, INLINE_TILES)
        count, means, squares = count + more[0], means + more[1], squares + more[2]
    return count, means, squares


@triton.jit
def row_of(labels: tl.tensor, image: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """The image's row of a norm's table. A wrong label must not read outside it."""
    return tl.minimum(tl.maximum(tl.load(labels + image).to(tl.int32), 0), levels - 1)


@triton.jit
def norm_affine(
    statistics: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    image: tl.tensor,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The norm of one image as (scale, shift), from table [levels, 3, CHANNELS] or None.

    With no statistics, the table is [images, 2, C] and holds each image's result already. `levels`
    is then the stride of its rows.
    """
    channels = tl.arange(0, BLOCK_CHANNELS)
    if table is None:
        scale = tl.full([BLOCK_CHANNELS], 1.0, tl.float32)
        shift = tl.zeros([BLOCK_CHANNELS], tl.float32)
    elif statistics is None:
        ready = table + image.to(tl.int64) * (2 * levels) + channels
        scale = tl.load(ready, mask=channels < CHANNELS, other=0.0)
        shift = tl.load(ready + levels, mask=channels < CHANNELS, other=0.0)
    else:
        real = channels < REAL_CHANNELS
        rows = table + row_of(labels, image, levels) * (3 * CHANNELS) + channels
        gain = tl.load(rows, mask=real, other=0.0)
        mean_gain = tl.load(rows + CHANNELS, mask=real, other=0.0)
        beta = tl.load(rows + 2 * CHANNELS, mask=real, other=0.0)
        own = statistics + image.to(tl.int64) * tiles * (3 * CHANNELS)
        count, mean, squares = merge_tiles(own, tiles, channels, CHANNELS, INLINE_TILES)
        offset = tl.where(real, mean - tl.sum(tl.where(real, mean, 0.0)) / REAL_CHANNELS, 0.0)
        spread = tl.sum(offset * offset) / (REAL_CHANNELS - 1)
        scale = gain * tl.rsqrt(squares / tl.maximum(count, 1.0) + EPSILON)
        shift = mean_gain * offset * tl.rsqrt(spread + EPSILON) + beta - scale * mean
    return scale, shift


@triton.jit(do_not_specialize=["tiles"])
def merge_kernel(
    statistics: tl.tensor, merged: tl.tensor, tiles: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    image = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * MERGE_CHANNELS + tl.arange(0, MERGE_CHANNELS)
    own = statistics + image * tiles * (3 * CHANNELS)
    count, mean, squares = merge_tiles(own, tiles, channels, CHANNELS, MERGE_TILES)
    store_statistics(merged + image * (3 * CHANNELS), channels, count, mean, squares, CHANNELS)


def new_statistics(like: Tensor, tiles: int) -> Tensor:
    """Allocate the statistics for a feature map [N, H, W, C]."""
    return like.new_empty(len(like), tiles, 3, like.shape[-1], dtype=torch.float32)


def merge(statistics: Tensor, merged: Tensor) -> None:
    """Merge many tiles' statistics into one, so that each reader need not repeat that work."""
    images, tiles, _, channels = statistics.shape
    grid = images, triton.cdiv(channels, MERGE_CHANNELS.value)
    launch(merge_kernel, grid, statistics, merged, tiles, CHANNELS=channels)
