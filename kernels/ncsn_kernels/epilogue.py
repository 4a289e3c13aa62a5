"""What follows a convolution's products: bias, residuals, activation, stores and statistics.

The choices among these are run-time flags. They cost a uniform branch, and let a network's 75
layers share a handful of compiled kernels.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.activation import activate
from ncsn_kernels.launch import launch
from ncsn_kernels.rounding import rounded_for
from ncsn_kernels.statistics import store_statistics

ADD_FIRST, ADD_SECOND, ACTIVATE = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
STORE, STORE_ACTIVATED, STATISTICS = tl.constexpr(8), tl.constexpr(16), tl.constexpr(32)


class Tile(NamedTuple):
    """One program's share of the output, and how it runs."""

    channels: int
    rows: int
    columns: int
    warps: int
    stages: int = 1

    def count(self, target: Tensor) -> int:
        """Tiles of pixels in an image of `target` [N, H, W, C]."""
        return triton.cdiv(target.shape[1], self.rows) * triton.cdiv(target.shape[2], self.columns)

    def programs(self, target: Tensor) -> int:
        return len(target) * self.count(target) * triton.cdiv(target.shape[3], self.channels)


@dataclass(frozen=True)
class Epilogue:
    """Feature maps are [N, H, W, C]."""

    bias: Tensor  # float32 [N, C], with a stride of 0 if all images share it
    residuals: tuple[Tensor, ...]
    activation: str
    activates: bool
    target: Tensor
    stores: bool = True  # false where only `activated` is ever read
    activated: Tensor | None = None  # gets the target's activation
    statistics: Tensor | None = None
    scale: float = 1.0  # of the sum, before the activation

    def arguments(self, tile: Tile) -> dict[str, Any]:
        flags = {
            ADD_FIRST: len(self.residuals) > 0,
            ADD_SECOND: len(self.residuals) > 1,
            ACTIVATE: self.activates,
            STORE: self.stores,
            STORE_ACTIVATED: self.activated is not None,
            STATISTICS: self.statistics is not None,
        }
        # What a flag turns off gets a stand-in of the same type, which is never touched.
        first, second, *_ = *self.residuals, self.target, self.target
        return {
            "bias": self.bias,
            "bias_step": self.bias.stride(0),
            "scale": None if self.scale == 1 else self.scale,
            "first": first,
            "second": second,
            "target": self.target,
            "activated": self.target if self.activated is None else self.activated,
            "statistics": self.bias if self.statistics is None else self.statistics,
            "flags": sum(flag.value for flag, is_set in flags.items() if is_set),
            "height": self.target.shape[1],
            "width": self.target.shape[2],
            "ACTIVATION": self.activation,
            "CHANNELS": self.target.shape[3],
            "TILE_CHANNELS": tile.channels,
            "TILE_ROWS": tile.rows,
            "TILE_COLUMNS": tile.columns,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }


@triton.jit
def locate(
    number: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Channels vary fastest, so that programs which run together read the same pixels.

    Returns the image, the tile's number among all images', and its first row, column and channel.
    """
    blocks: tl.constexpr = (CHANNELS + TILE_CHANNELS - 1) // TILE_CHANNELS
    across, down = tl.cdiv(width, TILE_COLUMNS), tl.cdiv(height, TILE_ROWS)
    tile = number // blocks
    top, left = tile // across % down * TILE_ROWS, tile % across * TILE_COLUMNS
    return tile // (across * down), tile, top, left, number % blocks * TILE_CHANNELS


@triton.jit
def tile_pixels(
    top: tl.tensor, left: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tl.tuple:
    pixel = tl.arange(0, TILE_ROWS * TILE_COLUMNS)
    return top + pixel // TILE_COLUMNS, left + pixel % TILE_COLUMNS


@triton.jit
def _halves(sums: tl.tensor) -> tl.tuple:
    return sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def finish_tile(
    sums: tl.tensor,
    place: tl.tuple,
    outputs: tl.tuple,
    scale: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`sums` is float32 [channels, pixels], and `place` is from `locate`.

    A large tile goes in 2 or 4 parts, since its sums alone fill half of the registers.
    """
    image, tile, top, left, channel = place
    bias, bias_step, first, second, target, activated, statistics, flags = outputs
    parts: tl.tuple = (sums,) if PARTS == 1 else _halves(sums)
    if PARTS == 4:
        upper, lower = _halves(parts[0]), _halves(parts[1])
        parts = upper[0], upper[1], lower[0], lower[1]
    part_rows: tl.constexpr = TILE_ROWS // PARTS
    channels = channel + tl.arange(0, TILE_CHANNELS)
    biases = tl.load(bias + image * bias_step + channels, mask=channels < CHANNELS, other=0.0)[
        :, None
    ]
    base = image.to(tl.int64) * height * width * CHANNELS
    count = tl.zeros([TILE_CHANNELS], tl.float32)
    mean, squares = count, count

    for part in tl.static_range(PARTS):
        part_top = top + part_rows * part
        rows, columns = tile_pixels(part_top, left, part_rows, TILE_COLUMNS)
        inside = ((rows < height) & (columns < width))[None, :]
        exists = (
            inside if CHANNELS % TILE_CHANNELS == 0 else inside & (channels < CHANNELS)[:, None]
        )
        at = ((rows * width + columns) * CHANNELS)[None, :] + channels[:, None]
        y = parts[part] + biases
        if (flags & ADD_FIRST) != 0:
            y += tl.load(first + base + at, mask=exists, other=0.0).to(tl.float32)
        if (flags & ADD_SECOND) != 0:
            y += tl.load(second + base + at, mask=exists, other=0.0).to(tl.float32)
        if scale is not None:
            y *= scale
        if (flags & ACTIVATE) != 0:
            # 0 * y keeps an overflow to -inf from vanishing into the activation.
            y = activate(y, ACTIVATION) + 0.0 * y
        if (flags & STATISTICS) != 0:
            # Of the values as they are stored: the norm of a plane with no variance would
            # otherwise multiply their rounding by 1 / sqrt(epsilon), which is 316.
            y = y.to(target.dtype.element_ty).to(tl.float32)
            inside_rows = tl.maximum(tl.minimum(height - part_top, part_rows), 0)
            total = count + (inside_rows * tl.minimum(width - left, TILE_COLUMNS)).to(tl.float32)
            shift = tl.sum(tl.where(inside, y - mean[:, None], 0.0), 1) / total
            mean += shift
            deviations = tl.where(inside, y - mean[:, None], 0.0)
            squares += count * shift * shift + tl.sum(deviations * deviations, 1)
            count = total
        if (flags & STORE) != 0:
            tl.store(target + base + at, y.to(target.dtype.element_ty), mask=exists)
        if (flags & STORE_ACTIVATED) != 0:
            result = rounded_for(activated, activate(y, ACTIVATION))
            tl.store(activated + base + at, result, mask=exists)
    if (flags & STATISTICS) != 0:
        own = statistics + tile.to(tl.int64) * (3 * CHANNELS)
        store_statistics(own, channels, count, mean, squares, CHANNELS)


@triton.jit(do_not_specialize=["bias_step", "flags", "height", "width"])
def epilogue_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    bias_step: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    target: tl.tensor,
    activated: tl.tensor,
    statistics: tl.tensor,
    flags: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    place = locate(
        tl.program_id(0), height, width, CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS
    )
    image, _, top, left, channel = place
    channels = (channel + tl.arange(0, TILE_CHANNELS))[:, None]
    rows, columns = tile_pixels(top, left, TILE_ROWS, TILE_COLUMNS)
    exists = ((rows < height) & (columns < width))[None, :] & (channels < CHANNELS)
    plane = products + image.to(tl.int64) * height * width * CHANNELS
    at = ((rows * width + columns) * CHANNELS)[None, :] + channels
    sums = tl.load(plane + at, mask=exists, other=0.0).to(tl.float32)
    outputs = bias, bias_step, first, second, target, activated, statistics, flags
    finish_tile(
        sums, place, outputs, scale, height, width, ACTIVATION, CHANNELS, TILE_CHANNELS, TILE_ROWS,
        TILE_COLUMNS, PARTS=1,
    )  # fmt: skip


def finish(products: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    """The epilogue as a pass of its own, over cuDNN's products or any other map."""
    launch(epilogue_kernel, (tile.programs(epilogue.target),), products, **epilogue.arguments(tile))
