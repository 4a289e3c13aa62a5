"""Sees through operations that only rearrange a tensor, however they are spelt."""

from operator import getitem
from typing import Any, NamedTuple

from torch import Tensor

from ncsn_fast.recording.graph import Node
from ncsn_fast.recording.shapes import aten

REARRANGE = (
    *(aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.movedim, aten.swapaxes),
    *(aten.slice, aten.select, aten.narrow, aten.split, aten.split_with_sizes, aten.chunk),
    aten.unbind,
)


class View(NamedTuple):
    """A node described as a strided view of `base`, as if `base` were contiguous."""

    base: Node
    meta: Any  # a meta tensor with those strides, or a list of them

    def has_strides(self, *strides: int) -> bool:
        """Whether it has these strides and starts at the base's first value."""
        return self.meta.storage_offset() == 0 and self.steps_by(*strides)

    def steps_by(self, *strides: int) -> bool:
        """Whether it has these strides, at any offset. A dimension of size 1 matches any stride."""
        found = zip(self.meta.shape, self.meta.stride(), strides, strict=False)
        return self.meta.ndim == len(strides) and all(n == 1 or a == b for n, a, b in found)

    @property
    def keeps_order(self) -> bool:
        """Whether it is the whole base, at most reshaped."""
        is_whole = self.meta.numel() == self.base.meta().numel()
        return bool(is_whole and self.meta.is_contiguous() and self.meta.storage_offset() == 0)


def view_of(node: Node) -> View:
    """The node as a view of the tensor that it rearranges. Any other node is its own base."""
    if node.op is getitem:
        base, metas = view_of(node.args[0])
        if base is not node.args[0]:
            return View(base, metas[node.args[1]])
    elif node.is_a(*REARRANGE) and len(node.inputs) == 1:
        base, source = view_of(node.args[0])
        metas = node.op(source, *node.args[1:], **node.kwargs)
        first = metas if isinstance(metas, Tensor) else metas[0]
        if first.untyped_storage()._cdata == source.untyped_storage()._cdata:
            return View(base, metas)
    return View(node, node.meta())
