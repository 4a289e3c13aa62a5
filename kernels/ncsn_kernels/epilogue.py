"""What follows a convolution's products: bias, residuals, activation, stores and statistics.

Each kernel is compiled for the parts that it uses. A map that it does not use is passed as None.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ncsn_kernels.activation import activate
from ncsn_kernels.launch import launch
from ncsn_kernels.rounding import rounded_to
from ncsn_kernels.statistics import store_statistics


class Tile(NamedTuple):
    """The block of the output that one program computes, with its warps and pipeline stages."""

    channels: int
    rows: int
    columns: int
    warps: int
    stages: int = 1

    def count(self, target: Tensor) -> int:
        """The number of tiles that cover the pixels of one image of `target` [N, H, W, C]."""
        return triton.cdiv(target.shape[1], self.rows) * triton.cdiv(target.shape[2], self.columns)

    def programs(self, target: Tensor) -> int:
        return len(target) * self.count(target) * triton.cdiv(target.shape[3], self.channels)

    def described(self, feature_map: Tensor | None, tma: bool) -> Any:
        """The map as a kernel's argument: with TMA, a descriptor of tiles of this size."""
        if feature_map is None or not tma:
            return feature_map
        return TensorDescriptor.from_tensor(
            feature_map, [1, self.rows, self.columns, self.channels]
        )


@dataclass(frozen=True)
class Epilogue:
    """The tensors and options of one epilogue. Feature maps are [N, H, W, C]."""

    bias: Tensor  # float32 [N, C], with a stride of 0 if all images share it
    residuals: tuple[Tensor, ...]
    activation: str
    activates: bool
    target: Tensor
    stores: bool = True  # false where only `activated` is ever read
    activated: Tensor | None = None  # gets the target's activation
    statistics: Tensor | None = None
    scale: float = 1.0  # of the sum, before the activation

    def arguments(self, tile: Tile, tma: bool = False) -> dict[str, Any]:
        described = partial(tile.described, tma=tma)
        first, second, *_ = *self.residuals, None, None
        _, height, width, _ = self.target.shape
        return {
            "bias": self.bias,
            "bias_step": self.bias.stride(0),
            "scale": None if self.scale == 1 else self.scale,
            "first": described(first),
            "second": described(second),
            "target": described(self.target) if self.stores else None,
            "activated": described(self.activated),
            "statistics": self.statistics,
            "height": height,
            "width": width,
            "AFTER": self.activation if self.activates else None,
            "NEXT_ACTIVATION": None if self.activated is None else self.activation,
            "RAGGED": bool(height % tile.rows or width % tile.columns),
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
    """Find the tile that has this number.

    Returns the image, the index of its pixel tile in the whole batch, and its first row, column and
    channel. Channels vary fastest, so that programs which run together read the same pixels.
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
def _load_tile(feature_map: tl.tensor, where: tl.tuple) -> tl.tensor:
    """Load a tile as float32 [channels, pixels], by pointers or by a TMA descriptor.

    It is transposed before it is widened, which halves the cost.
    """
    corner, at, exists = where
    if isinstance(feature_map, tl.tensor):
        x = tl.load(feature_map + at, mask=exists, other=0.0)
    else:
        x = feature_map.load(corner).reshape(at.shape)
    return x.T.to(tl.float32)


@triton.jit
def _store_tile(feature_map: tl.tensor, where: tl.tuple, y: tl.tensor) -> tl.tensor:
    """Round and store a tile, and return the rounded values as float32."""
    corner, at, exists = where
    if isinstance(feature_map, tl.tensor):
        stored = rounded_to(y, feature_map.dtype.element_ty)
        tl.store(feature_map + at, stored.T, mask=exists)
    else:
        stored = rounded_to(y, feature_map.dtype)
        feature_map.store(corner, stored.T.reshape(feature_map.block_shape))
    return stored.to(tl.float32)


@triton.jit
def finish_tile(
    sums: tl.tensor,
    place: tl.tuple,
    outputs: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    AFTER: tl.constexpr,
    NEXT_ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Run the epilogue on one tile.

    `sums` is float32 [channels, pixels], and `place` is from `locate`. For `prepare_tile`, it
    returns the values in fp16 and where in a map they belong.
    """
    image, tile, top, left, channel = place
    bias, bias_step, scale, first, second, target, activated, statistics = outputs
    channels = channel + tl.arange(0, TILE_CHANNELS)
    rows, columns = tile_pixels(top, left, TILE_ROWS, TILE_COLUMNS)
    inside = (rows < height) & (columns < width) if RAGGED else tl.full(rows.shape, 1, tl.int1)
    exists = inside[:, None]
    if CHANNELS % TILE_CHANNELS != 0:
        exists &= channels[None, :] < CHANNELS
    base = image.to(tl.int64) * height * width * CHANNELS
    at = base + (((rows * width + columns) * CHANNELS)[:, None] + channels[None, :])
    where = (image, top, left, channel), at, exists

    y = sums + tl.load(bias + image * bias_step + channels % CHANNELS)[:, None]
    if first is not None:
        y += _load_tile(first, where)
    if second is not None:
        y += _load_tile(second, where)
    if scale is not None:
        y *= scale
    if AFTER is not None:
        y = activate(y, AFTER) + 0.0 * y  # so that an overflow to -inf does not vanish
    # Statistics are of the values as they are stored. The norm of a plane with no variance would
    # otherwise multiply their rounding by 1 / sqrt(epsilon), which is 316.
    stored = y if target is None else _store_tile(target, where, y)
    if statistics is not None:
        count = tl.minimum(height - top, TILE_ROWS) * tl.minimum(width - left, TILE_COLUMNS)
        mean = tl.sum(tl.where(inside[None, :], stored, 0.0), 1) / count
        deviations = tl.where(inside[None, :], stored - mean[:, None], 0.0)
        own = statistics + tile.to(tl.int64) * (3 * CHANNELS)
        store_statistics(own, channels, count, mean, tl.sum(deviations * deviations, 1), CHANNELS)
    if activated is not None:
        _store_tile(activated, where, activate(y, NEXT_ACTIVATION))
    return stored.to(tl.float16), where


@triton.jit
def prepare_tile(
    finished: tl.tuple,
    prepared: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Apply the next layer's norm and activation to a result of `finish_tile`, and store it."""
    values, where = finished
    # Without the + 0.0, the compiler would hold the float32 values, in twice the registers.
    x = (values + 0.0).to(tl.float32) * scale[:, None] + shift[:, None]
    if ACTIVATION is not None:
        x = activate(x, ACTIVATION)
    _store_tile(prepared, where, x)


@triton.jit(do_not_specialize=["bias_step", "height", "width"])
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
    height: tl.tensor,
    width: tl.tensor,
    AFTER: tl.constexpr,
    NEXT_ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    place = locate(
        tl.program_id(0), height, width, CHANNELS, TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS
    )
    image, _, top, left, channel = place
    channels = (channel + tl.arange(0, TILE_CHANNELS))[None, :]
    rows, columns = tile_pixels(top, left, TILE_ROWS, TILE_COLUMNS)
    exists = ((rows < height) & (columns < width))[:, None] & (channels < CHANNELS)
    plane = products + image.to(tl.int64) * height * width * CHANNELS
    at = ((rows * width + columns) * CHANNELS)[:, None] + channels
    sums = tl.load(plane + at, mask=exists, other=0.0).T.to(tl.float32)
    outputs = bias, bias_step, scale, first, second, target, activated, statistics
    finish_tile(
        sums, place, outputs, height, width, AFTER, NEXT_ACTIVATION, RAGGED, CHANNELS,
        TILE_CHANNELS, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip


def finish(products: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    """Launch the epilogue as a pass of its own, over cuDNN's products or any other map."""
    launch(epilogue_kernel, (tile.programs(epilogue.target),), products, **epilogue.arguments(tile))
