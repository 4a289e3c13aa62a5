"""Finds self-attention over a map's pixels, as one call or as two products and a softmax."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.compiler.operations import CHANNEL_MULTIPLE
from ncsn_fast.compiler.sums import as_sum
from ncsn_fast.compiler.views import view_of
from ncsn_fast.recording.graph import Node, call, call_with_result, reshaped
from ncsn_fast.recording.shapes import aten


def attention(queries: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float) -> Tensor:
    """Self-attention on maps [N, C, H, W]. Each head takes a consecutive run of the channels."""
    q, k, v = (x.flatten(2).unflatten(1, (heads, -1)).mT for x in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return mixed.transpose(1, 2).flatten(2).mT.unflatten(2, queries.shape[2:])


class Product(NamedTuple):
    """A contraction as `left @ right`, of [B, M, K] and [B, K, N]."""

    left: Node
    right: Node
    restore: Callable[[Node], Node]  # from [B, M, N] to the contraction's own layout

    def transposed(self) -> "Product":
        return Product(
            _flipped(self.right), _flipped(self.left), lambda y: self.restore(_flipped(y))
        )


def as_attention(node: Node) -> Node | None:
    """The node as a view of `attention`'s result, if it is one."""
    if node.is_a(aten.scaled_dot_product_attention):
        named, operands = node.named, node.args[:3]
        is_plain = not any(named[name] for name in ("attn_mask", "dropout_p", "is_causal"))
        if not is_plain or any(operand.shape != node.shape for operand in operands):
            return None
        scale = node.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
        found = _on_maps([reshaped(x, -1, *node.shape[-2:]) for x in operands], scale)
        return reshaped(found, *node.shape) if found else None
    if not any(view_of(source).base.is_a(aten.softmax) for source in node.inputs):
        return None
    product = _as_product(node)
    for mixing in (product, product.transposed()) if product else ():
        if (logits := _logits_of(mixing.left)) and (
            found := _on_maps([logits[0], logits[1], mixing.right], logits[2])
        ):
            return mixing.restore(found)
    return None


def _logits_of(shares: Node) -> tuple[Node, Node, float] | None:
    """The queries, keys and scale, if `shares` [B, M, K] is softmax(scale * q @ k.mT) along K."""
    view = view_of(shares)
    softmax, scale = view.base, 1.0
    if not softmax.is_a(aten.softmax) or not view.keeps_order or softmax.named["dtype"]:
        return None
    if (
        softmax.named["dim"] not in (-1, len(softmax.shape) - 1)
        or softmax.shape[-1] != shares.shape[2]
    ):
        return None
    logits = softmax.args[0]
    while (view := view_of(logits)).keeps_order:
        total = as_sum(logits := view.base)
        if not total or total.offset or len(total.terms) != 1:
            break
        logits, scale = total.terms[0][0], scale * total.terms[0][1]
    product = _as_product(logits)
    if product is None or (*product.left.shape[:2], product.right.shape[2]) != shares.shape:
        return None
    is_in_order = view_of(product.restore(marker := call(aten.neg.default, shares)))
    if is_in_order.base is not marker or not is_in_order.keeps_order:
        return None
    return product.left, _flipped(product.right), scale


def _on_maps(operands: list[Node], scale: float) -> Node | None:
    """An `attention` node for queries, keys and values [N * heads, pixels, channels].

    The result has their layout. It is None unless all three are views of maps [N, C, H, W].
    """
    views, (batch, pixels, channels) = list(map(view_of, operands)), operands[0].shape
    maps = [view.base for view in views]
    if len(shape := maps[0].shape) != 4 or math.prod(shape[2:]) != pixels or shape[1] % channels:
        return None
    heads = shape[1] // channels
    are_maps = all(
        view.base.shape == shape
        and view.meta.shape == (shape[0] * heads, pixels, channels)
        and view.has_strides(channels * pixels, 1, pixels)
        for view in views
    )
    if not are_maps or (heads > 1 and channels % CHANNEL_MULTIPLE):
        return None
    result = call_with_result(attention, [*maps, heads, scale], {}, maps[0].meta)
    return _flipped(reshaped(result, batch, channels, pixels))


def _as_product(node: Node) -> Product | None:
    """A `bmm`, `matmul` or `einsum` of two tensors as a batched matrix product, or else None."""
    if len(node.inputs) != 2 or len({source.dtype for source in (node, *node.inputs)}) != 1:
        return None
    left, right = node.inputs
    if node.is_a(aten.bmm, aten.matmul) and len(left.shape) == len(right.shape) > 2:
        outer = "ABCDEFGH"[: len(left.shape) - 2]
        equation = f"{outer}mk,{outer}kn->{outer}mn"
    elif node.is_a(aten.einsum):
        equation = node.args[0].replace(" ", "")
    else:
        return None
    a, b, result, *_ = *equation.replace("->", ",").split(","), "", ""
    sizes = dict(zip(a + b, left.shape + right.shape, strict=False))
    named = zip((a, b, result), (left, right, node), strict=True)
    if any(len(set(s)) != len(s) or tuple(map(sizes.get, s)) != x.shape for s, x in named):
        return None  # such as with an ellipsis, a diagonal or broadcasting
    batch, rows, columns = (
        "".join(letter for letter in result if (letter in a, letter in b) == membership)
        for membership in ((True, True), (True, False), (False, True))
    )
    inner = "".join(letter for letter in a if letter not in result)
    if set(inner) != set(b) - set(result):
        return None

    def grouped(x: Node, letters: str, *groups: str) -> Node:
        moved = call(aten.permute.default, x, [letters.index(k) for k in "".join(groups)])
        return reshaped(moved, *(math.prod(sizes[k] for k in group) for group in groups))

    def restore(y: Node) -> Node:
        order = batch + rows + columns
        return grouped(reshaped(y, *(sizes[k] for k in order)), order, *result)

    return Product(
        grouped(left, a, batch, rows, inner), grouped(right, b, batch, inner, columns), restore
    )


def _flipped(matrices: Node) -> Node:
    return call(aten.transpose.int, matrices, 1, 2)
