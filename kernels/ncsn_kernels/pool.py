"""A norm and the 5x5 pool, over [N, H, W, C]. A program slides down a strip of columns."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch
from ncsn_kernels.prologue import Norm, norm_arguments
from ncsn_kernels.rounding import rounded_to
from ncsn_kernels.statistics import norm_affine

SIZE, REACH, STRIP_ROWS = tl.constexpr(5), tl.constexpr(2), tl.constexpr(8)
BLOCK_ELEMENTS = 2048


@triton.jit
def _join(a: tl.tensor, b: tl.tensor, MAXIMUM: tl.constexpr) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL) if MAXIMUM else a + b


@triton.jit(do_not_specialize=["height", "width", "tiles", "levels"])
def pool_kernel(
    source: tl.tensor,
    target: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    MAXIMUM: tl.constexpr,
    REAL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, BLOCK_COLUMNS), tl.cdiv(height, STRIP_ROWS)
    program = tl.program_id(0)
    image, top = program // (across * down), program // across % down * STRIP_ROWS
    columns = program % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    scale, shift = norm_affine(
        statistics, tiles, table, levels, labels, image, REAL_CHANNELS, CHANNELS, BLOCK_CHANNELS
    )
    base = image.to(tl.int64) * height * width * CHANNELS
    at = columns * CHANNELS + channels
    padding: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    blank = tl.full([BLOCK_COLUMNS, BLOCK_CHANNELS], padding, tl.float32)

    # window_k is the maximum or the sum over the last k rows and five columns.
    window_1, window_2, window_3, window_4 = blank, blank, blank, blank
    for step in range(STRIP_ROWS + 2 * REACH):
        row = top + step - REACH
        line = source + base + row * width * CHANNELS
        # As a block, since Triton 3.9's interpreter cannot put a scalar's comparison into a mask.
        rows = tl.full([1, 1], row, tl.int32)
        joined = blank
        for tap in tl.static_range(SIZE):
            column = columns + (tap - REACH)
            inside = (rows >= 0) & (rows < height) & (column >= 0) & (column < width)
            inside &= channels < CHANNELS
            x = tl.load(line + at + (tap - REACH) * CHANNELS, mask=inside, other=0.0)
            x = x.to(tl.float32) * scale[None, :] + shift[None, :]
            joined = _join(joined, tl.where(inside, x, padding), MAXIMUM)
        pooled = _join(window_4, joined, MAXIMUM) * (1.0 if MAXIMUM else 1.0 / (SIZE * SIZE))
        window_4 = _join(window_3, joined, MAXIMUM)
        window_3 = _join(window_2, joined, MAXIMUM)
        window_2 = _join(window_1, joined, MAXIMUM)
        window_1 = joined
        centre = rows - REACH
        exists = (centre >= top) & (centre < height) & (columns < width) & (channels < CHANNELS)
        out = target + base + (row - REACH) * width * CHANNELS
        tl.store(out + at, rounded_to(pooled, target.dtype.element_ty), mask=exists)


def pool(
    source: Tensor,
    target: Tensor,
    norm: Norm | Tensor | None,
    statistics: Tensor | None,
    maximum: bool,
) -> None:
    images, height, width, channels = source.shape
    columns = max(1, BLOCK_ELEMENTS // triton.next_power_of_2(channels))
    columns = min(columns, triton.next_power_of_2(width))
    programs = images * triton.cdiv(height, STRIP_ROWS.value) * triton.cdiv(width, columns)
    launch(
        pool_kernel,
        (programs,),
        source,
        target,
        height,
        width,
        statistics,
        0 if statistics is None else statistics.shape[1],
        MAXIMUM=maximum,
        CHANNELS=channels,
        BLOCK_COLUMNS=columns,
        **norm_arguments(norm, channels),
        num_warps=8,
        num_stages=1,
    )
