"""Recognises the single operations that the kernels compute. Only an exact match passes."""

from typing import Any, NamedTuple

import torch

from ncsn_fast.compiler.operations import CHANNEL_MULTIPLE, LEAKY_SLOPE, POOL_SIZE
from ncsn_fast.compiler.simplify import FUSED_TYPES
from ncsn_fast.recording import fir
from ncsn_fast.recording.graph import Node, call, converted
from ncsn_fast.recording.shapes import aten

MOST_TAPS = 8  # along each side of a resampling filter


class Convolution(NamedTuple):
    source: Node  # before any padding
    weight: Node
    bias: Node | None
    dilation: int
    circular: bool


class Resampling(NamedTuple):
    """The arguments of `upfirdn2d`."""

    source: Node
    taps: Node
    up: int
    down: int
    pad: int  # the padding before the first pixel


def is_map(node: Node) -> bool:
    """Whether the node is a non-empty [N, C, H, W] in a dtype that fuses, and is not constant."""
    is_full = len(node.shape) == 4 and min(node.shape) > 0
    return is_full and node.dtype in FUSED_TYPES and not node.is_constant


def _both(sizes: Any) -> int | None:
    """The one size that an argument gives to both axes, or None if they differ."""
    distinct = {sizes} if isinstance(sizes, int) else set(sizes)
    return distinct.pop() if len(distinct) == 1 else None


def as_convolution(node: Node) -> Convolution | None:
    """The node's parts if it is a 1x1 or 3x3 convolution of stride 1 that keeps the size."""
    if node.op is not aten.conv2d.default or not is_map(node):
        return None
    source, weight, bias, stride, padding, dilation, groups = node.named.values()
    if not weight.is_constant or (_both(stride), groups) != (1, 1) or weight.dtype != source.dtype:
        return None
    kernel, padding, circular = _both(weight.shape[2:]), _both(padding), False
    dilation = 1 if kernel == 1 else _both(dilation)
    if (kernel, padding) == (3, 0) and source.is_a(aten.pad) and len(source.named["pad"]) == 4:
        circular = source.named["mode"] == "circular"
        if circular or (source.named["mode"] == "constant" and not source.named["value"]):
            source, padding = source.args[0], _both(source.named["pad"])
    if kernel in (1, 3) and dilation and padding == dilation * (kernel // 2):
        return Convolution(source, weight, bias, dilation, circular)
    return None


def activation_of(node: Node) -> str | None:
    if node.is_a(aten.elu):
        return "elu" if list(node.named.values())[1:] == [1, 1, 1] else None
    if node.is_a(aten.leaky_relu):
        return "lrelu" if node.named["negative_slope"] == LEAKY_SLOPE else None
    return "relu" if node.is_a(aten.relu) else "swish" if node.is_a(aten.silu) else None


def _window(pool: Node) -> tuple[int | None, ...]:
    size, stride, padding = (pool.named[name] for name in ("kernel_size", "stride", "padding"))
    return _both(size), _both(stride or size), _both(padding)


def pool_of(node: Node) -> str | None:
    """Return "max" or "mean" if the node is a 5x5 pool that keeps the size, and else None."""
    if not node.is_a(aten.avg_pool2d, aten.max_pool2d):
        return None
    if _window(node) != (POOL_SIZE, 1, POOL_SIZE // 2):
        return None
    if node.is_a(aten.max_pool2d):
        return "max" if _both(node.named["dilation"]) == 1 else None
    return (
        "mean" if node.named["count_include_pad"] and not node.named["divisor_override"] else None
    )


def is_halving(node: Node) -> bool:
    """Whether it is a 2x2 mean that rounds odd sizes down."""
    if not node.is_a(aten.avg_pool2d) or _window(node) != (2, 2, 0):
        return False
    rounds_down = node.shape[2:] == tuple(side // 2 for side in node.args[0].shape[2:])
    return rounds_down and not node.named["divisor_override"]


def is_doubling(node: Node) -> bool:
    """Whether it is a nearest-neighbour enlargement by 2."""
    if node.op is not aten.upsample_nearest2d.vec:
        return False
    doubled = tuple(2 * side for side in node.args[0].shape[2:])
    return node.shape[2:] == doubled and _both(node.named["scale_factors"] or 2) == 2


def is_bilinear(node: Node) -> bool:
    return node.is_a(aten.upsample_bilinear2d) and bool(node.named["align_corners"])


def box_taps(size: int, value: float, device: torch.device) -> Node:
    return call(aten.full.default, [size, size], value, dtype=torch.float32, device=device)


def as_resampling(node: Node, device: torch.device) -> Resampling | None:
    if node.op is fir.upfirdn2d:
        source, taps, up, down, (before, _) = node.args
        if taps.is_constant and taps.shape[0] == taps.shape[1] <= MOST_TAPS:
            return Resampling(source, converted(taps, torch.float32), up, down, before)
    if is_halving(node):
        return Resampling(node.args[0], box_taps(2, 0.25, device), 1, 2, 0)
    if is_doubling(node):
        return Resampling(node.args[0], box_taps(2, 1.0, device), 2, 1, 1)
    return None


def parts_of(node: Node) -> tuple[Node, ...] | None:
    """The two maps that the node concatenates by channels, or None if it is anything else.

    The first map must have a multiple of `CHANNEL_MULTIPLE` channels.
    """
    if not node.is_a(aten.cat, aten.concat) or node.named["dim"] not in (1, -3):
        return None
    parts = node.inputs
    are_maps = len(parts) == 2 and all(is_map(p) and p.dtype == node.dtype for p in parts)
    return parts if are_maps and parts[0].shape[1] % CHANNEL_MULTIPLE == 0 else None
