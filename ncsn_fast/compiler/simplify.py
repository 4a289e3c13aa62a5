"""Rewrites a graph so that each pattern that can be fused is written in only one way."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.compiler.attention import as_attention
from ncsn_fast.compiler.sums import as_sum
from ncsn_fast.compiler.views import REARRANGE, view_of
from ncsn_fast.recording.graph import Node, call, call_with_result, converted, ordered, reshaped
from ncsn_fast.recording.shapes import aten, replaced

# Without gradients, and in a graph that never writes in place, these do nothing.
COPIES = (aten.clone, aten.contiguous, aten.alias, aten.detach, aten.dropout, aten.feature_dropout)
RESHAPES = (aten.view, aten.view_as, aten.reshape_as, aten._unsafe_view)
RESIZES = (aten.upsample_bilinear2d, aten.upsample_nearest2d)
FUSED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def simplify(outputs: Sequence[Node], device: torch.device) -> list[Node]:
    """Return equivalent outputs, in a rewritten graph that depends on no tensor's strides."""
    simplifier, new = Simplifier(device), dict[Node, Node]()
    for node in ordered(outputs):
        new[node] = node
        if any(new[source] is not source for source in node.inputs):
            args, kwargs = replaced([node.args, node.kwargs], Node, new.__getitem__)
            new[node] = call_with_result(node.op, args, kwargs, node.meta)
        new[node] = simplifier.rewrite(new[node])
    return [new[node] for node in outputs]


def reinterpreted(op: Any, x: Tensor, *args: Any) -> Tensor:
    """Apply a view as another dtype to a contiguous copy of x, since such views need one."""
    return op(x.clone(memory_format=torch.contiguous_format), *args)  # type: ignore[no-any-return]


class Simplifier:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sizes: dict[int, tuple[int, ...]] = {}  # H * W to the last convolution's (H, W)

    def rewrite(self, node: Node) -> Node:
        """The node's simpler form, or the node itself. Its inputs must be rewritten already."""
        rules = self._same_values, _plainer, _mean_of_four_slices, as_attention, self._over_pixels
        node = node if node.op is None else next(filter(None, (rule(node) for rule in rules)), node)
        if node.is_a(aten.conv2d) and len(node.shape) == 4:
            self.sizes[math.prod(node.shape[2:])] = node.shape[2:]
        if (
            node.is_a(*REARRANGE)
            and not node.items
            and (view := view_of(node)).base.shape == node.shape
        ):
            return view.base if view.keeps_order else node
        return node

    def _same_values(self, node: Node) -> Node | None:
        """Remove copies and arithmetic that does nothing, and unify conversions and reshapes."""
        if node.op is aten.view.dtype or node.is_a(aten.view_as_complex):
            return call_with_result(reinterpreted, [node.op, *node.args], {}, node.meta)
        if node.is_a(*COPIES, aten.to, aten.type_as, aten._to_copy):
            return converted(node.args[0], node.dtype)
        if node.is_a(*RESHAPES):
            return reshaped(node.args[0], *node.shape)
        if node.is_a(aten.expand_as):
            return call(aten.expand.default, node.args[0], list(node.shape))
        if node.is_a(aten.zeros_like, aten.new_zeros):
            return call(aten.zeros.default, list(node.shape), dtype=node.dtype, device=self.device)
        is_same_size = node.is_a(*RESIZES) and node.shape == node.args[0].shape
        is_unpadded = node.is_a(aten.pad) and not any(node.named["pad"])
        if is_unpadded or (is_same_size and node.named.get("scale_factors", ()) is None):
            return node.args[0]  # type: ignore[no-any-return]
        if (total := as_sum(node)) and total.offset == 0:
            terms = [term for term in total.terms if not term[0].is_a(aten.zeros)]
            if len(terms) == 1 and terms[0][1] == 1 and terms[0][0].shape == node.shape:
                return terms[0][0]
        return None

    def _over_pixels(self, node: Node) -> Node | None:
        """Rewrite a layer on a list of pixels, as in attention blocks, as one on the map itself.

        This covers a group norm, a bias, and a linear layer, which becomes a 1x1 convolution.
        """
        if node.is_constant or node.dtype not in FUSED_TYPES or len(node.shape) not in (3, 4):
            return None
        if node.is_a(aten.group_norm) and len(node.shape) == 3:
            view = view_of(node.args[0])
            is_flattened = len(view.base.shape) == 4 and view.base.shape[:2] == node.shape[:2]
            if is_flattened and view.keeps_order:
                return reshaped(call(node.op, view.base, *node.args[1:]), *node.shape)
        elif product := _channel_product(node):
            pixels, weight, bias = product
            if source := self._as_map(pixels):
                kernel = reshaped(weight, *weight.shape, 1, 1)
                return _as_pixels(call(aten.conv2d.default, source, kernel, bias), node.shape)
        elif node.op is aten.add.Tensor and len(node.inputs) == 2 and node.named["alpha"] == 1:
            pixels, bias = node.inputs
            is_bias = bias.is_constant and (bias.shape, bias.dtype) == (node.shape[-1:], node.dtype)
            if is_bias and pixels.shape == node.shape and (source := _map_behind(pixels)):
                return _as_pixels(call(node.op, source, reshaped(bias, -1, 1, 1)), node.shape)
        return None

    def _as_map(self, pixels: Node) -> Node | None:
        """Turn [N, H, W, C] or [N, H * W, C] into [N, C, H, W].

        Returns None unless an earlier convolution had that many pixels, which gives H and W.
        """
        size = self.sizes.get(math.prod(pixels.shape[1:-1]))
        if size is None:
            return None
        grid = reshaped(pixels, pixels.shape[0], *size, pixels.shape[-1])
        return _map_behind(pixels) or call(aten.permute.default, grid, [0, 3, 1, 2])


def _plainer(node: Node) -> Node | None:
    """Rewrite an operation in terms of those that the patterns know, or return None."""
    if node.op is getitem and (pair := node.args[0]).is_a(aten.var_mean):
        x, dims, keeps = pair.named["self"], pair.named.get("dim"), pair.named.get("keepdim", False)
        if node.args[1] == 1:
            return call(aten.mean.dim, x, dims, keeps)
        return call(aten.var.correction, x, dims, correction=_correction(pair), keepdim=keeps)
    if node.op is aten.var.dim:
        x, dims, _, keeps = node.named.values()
        return call(aten.var.correction, x, dims, correction=_correction(node), keepdim=keeps)
    if node.is_a(aten.addcmul) and node.named["value"] == 1:
        return call(aten.add.Tensor, node.args[0], call(aten.mul.Tensor, *node.args[1:]))
    if node.is_a(aten.mul) and len(node.inputs) == 2 and node.dtype.is_floating_point:
        for x, gate in (node.inputs, node.inputs[::-1]):
            if gate.is_a(aten.sigmoid) and gate.args[0] is x and x.dtype == node.dtype:
                return call(aten.silu.default, x)
    if node.op is aten.conv2d.padding and node.args[1].shape[2:] in ((1, 1), (3, 3)):
        x, weight, bias, stride, padding, dilation, groups = node.named.values()
        amounts = [step * (weight.shape[2] // 2) * (padding == "same") for step in dilation]
        return call(aten.conv2d.default, x, weight, bias, stride, amounts, dilation, groups)
    return None


def _correction(variance: Node) -> float:
    given = variance.named.get("correction", variance.named.get("unbiased"))
    return 1 if given is None else given + 0


def _mean_of_four_slices(node: Node) -> Node | None:
    """Rewrite the sum of a map's four interleaved quarters as 4 times its 2x2 mean.

    The official networks halve a map in this way. Returns None for any other node.
    """
    parts, rest = list[Node](), node
    while len(parts) < 3 and rest.op is aten.add.Tensor and rest.named["alpha"] == 1:
        if len(rest.inputs) != 2 or not rest.inputs[1].is_a(aten.slice):
            return None
        rest, part = rest.inputs
        parts.append(part)
    views = [view_of(part) for part in (*parts, rest)] if len(parts) == 3 else []
    if not views or len((whole := views[0].base).shape) != 4 or whole.dtype not in FUSED_TYPES:
        return None
    images, channels, height, width = whole.shape
    strides = channels * height * width, height * width, 2 * width, 2
    are_quarters = all(
        view.base is whole
        and view.meta.shape == (images, channels, height / 2, width / 2)
        and view.steps_by(*strides)
        for view in views
    )
    if are_quarters and {view.meta.storage_offset() for view in views} == {0, 1, width, width + 1}:
        return call(aten.mul.Tensor, call(aten.avg_pool2d.default, whole, [2, 2]), 4)
    return None


def _channel_product(node: Node) -> tuple[Node, Node, Node | None] | None:
    """Match a product of the last dimension with a constant matrix, or return None.

    Returns the operand, the weight [outputs, inputs] and the bias.
    """
    bias = None
    if node.is_a(aten.linear):
        x, matrix, bias = node.named.values()
    elif node.is_a(aten.matmul) or (
        node.is_a(aten.einsum) and len(node.inputs) == 2 and _is_matmul(node.args[0])
    ):
        x, matrix = node.inputs
    else:
        return None
    if not matrix.is_constant or len(matrix.shape) != 2 or len(x.shape) != len(node.shape):
        return None
    weight = matrix if node.is_a(aten.linear) else call(aten.t.default, matrix)
    fits = weight.shape[1] == x.shape[-1] and (bias is None or bias.shape == node.shape[-1:])
    return (x, weight, bias) if fits else None


def _is_matmul(equation: str) -> bool:
    """Whether an einsum multiplies the last dimension by a matrix, as "abcd,de->abce" does."""
    operands, _, result = equation.replace(" ", "").partition("->")
    left, _, right = operands.partition(",")
    letters = left + right[1:]
    are_distinct = letters.isalpha() and len(set(letters)) == len(letters)
    is_matrix = len(right) == 2 and right[0] == left[-1:]
    return are_distinct and is_matrix and result == left[:-1] + right[1]


def _map_behind(pixels: Node) -> Node | None:
    """The map [N, C, H, W] that [N, H, W, C] or [N, H * W, C] is a view of."""
    view = view_of(pixels)
    if len(view.base.shape) != 4:
        return None
    images, channels, height, width = view.base.shape
    middle = {(height, width): (width, 1), (height * width,): (1,)}.get(pixels.shape[1:-1])
    is_whole = middle and (pixels.shape[0], pixels.shape[-1]) == (images, channels)
    strides = channels * height * width, *(middle or ()), height * width
    return view.base if is_whole and view.has_strides(*strides) else None


def _as_pixels(feature_map: Node, shape: Sequence[int]) -> Node:
    return reshaped(call(aten.permute.default, feature_map, [0, 2, 3, 1]), *shape)
