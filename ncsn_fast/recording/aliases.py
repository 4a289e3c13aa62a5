"""Tracks tensors that share memory, so that a write to one gives all of them new nodes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.recording.graph import Node, call, call_with_result, converted
from ncsn_fast.recording.shapes import aten

Place = tuple[Any, ...]  # the root's strides, then a view's size, strides and offset


@dataclass
class Memory:
    """The storage that a tensor and its views share."""

    root: Tensor  # the meta tensor that the views were taken from
    node: Node  # the root's value now
    is_the_callers: bool = False  # whether it belongs to an argument or a weight
    has_detached_view: bool = False  # autograd does not see a write through such a view


class Alias:
    """A tensor that `forward` holds, with the meta tensor that has its layout."""

    def __init__(self, tensor: Tensor, meta: Tensor, node: Node, memory: Memory) -> None:
        self.tensor, self.meta, self.memory = tensor, meta, memory
        self._node, self._root_then = node, memory.node

    @property
    def node(self) -> Node:
        """The node for the tensor's current value, after any write through another view."""
        if (root := self.memory.node) is not self._root_then:
            self._node = call(strided_part, root, *place) if (place := self._place()) else root
            self._root_then = root
        return self._node

    def write(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Record an in-place operation on this tensor. Its tensor arguments are given as nodes."""
        name, memory = op.overloadpacket.__name__.removesuffix("_"), self.memory
        twin = getattr(getattr(aten, name, None), op._overloadname, None)
        if twin and torch.Tag.pointwise in twin.tags and op.namespace == "aten":
            node = converted(call(twin, *args, **kwargs), self.meta.dtype)
        else:
            node = call_with_result(overwritten, [op, *args], kwargs, self.node.meta)
        place = self._place()
        memory.node = call(with_strided_part, memory.node, node, *place) if place else node
        self._node, self._root_then = node, memory.node

    def _place(self) -> Place:
        """Where this view lies in its root, or () if it is the whole root."""
        root, view = self.memory.root, self.meta
        if view.dtype != root.dtype:
            raise NotImplementedError("a write to a view of another type")
        if (view.shape, view.stride()) == (root.shape, root.stride()):
            return ()
        return root.stride(), list(view.shape), view.stride(), view.storage_offset()


def overwritten(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply an in-place operation to a copy of the tensor, and return the copy."""
    return op(tensor.clone(), *args, **kwargs)  # type: ignore[no-any-return]


def strided_part(root: Tensor, root_strides: Any, *view: Any) -> Tensor:
    """The view of `root` with this size, strides and offset, once `root` has `root_strides`."""
    return _laid_out(root, root_strides).as_strided(*view)


def with_strided_part(root: Tensor, part: Tensor, root_strides: Any, *view: Any) -> Tensor:
    """A copy of `root` with new values in one view."""
    copy = _laid_out(root, root_strides)
    copy.as_strided(*view).copy_(part)
    return copy


def _laid_out(tensor: Tensor, strides: Any) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
