"""Reads additions, subtractions and products with a number as weighted sums."""

from typing import NamedTuple

from ncsn_fast.recording.graph import Node
from ncsn_fast.recording.shapes import aten


class Sum(NamedTuple):
    """`offset` plus each node times its factor."""

    terms: list[tuple[Node, float]]
    offset: float = 0.0


def as_sum(node: Node) -> Sum | None:
    """The node's own operation as a weighted sum, or None if it is not one.

    All of its tensors must have the node's floating-point dtype.
    """
    if not node.is_a(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg):
        return None
    if not node.dtype.is_floating_point or any(s.dtype != node.dtype for s in node.inputs):
        return None
    if node.is_a(aten.neg):
        return Sum([(node.args[0], -1.0)])
    first, second, alpha = node.named["self"], node.named["other"], node.named.get("alpha", 1)
    if node.is_a(aten.mul, aten.div):
        is_number = type(second) in (int, float) and second != 0
        if not is_number or not isinstance(first, Node) or node.named.get("rounding_mode"):
            return None
        return Sum([(first, second if node.is_a(aten.mul) else 1 / second)])
    if node.is_a(aten.rsub):
        first, second = second, first
    signed = (first, 1.0), (second, alpha if node.is_a(aten.add) else -alpha)
    terms = [(operand, factor) for operand, factor in signed if isinstance(operand, Node)]
    return Sum(
        terms, sum(value * factor for value, factor in signed if not isinstance(value, Node))
    )
