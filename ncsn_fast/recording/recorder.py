"""Turns the PyTorch operations of one `forward` into a graph, without computing them.

The arguments are meta tensors, which have a shape and no values. Whatever is computed from them or
from the weights is one too. What depends on neither is computed for real, and becomes a literal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import getitem
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ncsn_fast.recording import graph
from ncsn_fast.recording.graph import Node, Weight, call, converted
from ncsn_fast.recording.shapes import (
    META,
    aten,
    found_in,
    may_alias,
    meta_like,
    replaced,
    run_on_meta,
)

RETURN_VALUES = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose}
# Whether an operation draws random numbers, or updates running statistics, can depend on these.
SWITCHES = ("train", "training", "use_input_stats", "p", "dropout_p")


class Unrecordable(BaseException):
    """The module does something that a graph cannot hold. Its own `except` clauses let this by."""


@dataclass
class Memory:
    """The storage that a tensor and its views share."""

    root: Tensor  # the meta tensor that first had it
    node: Node  # the root's value now
    is_the_callers: bool  # an argument's or a weight's


@dataclass
class Recorded:
    """A tensor that `forward` holds, and its node as of the last write to its memory."""

    tensor: Tensor
    meta: Tensor
    node: Node
    memory: Memory
    root_then: Node


def overwritten(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An in-place operation, on a copy."""
    return op(tensor.clone(), *args, **kwargs)  # type: ignore[no-any-return]


def strided_part(root: Tensor, *place: Any) -> Tensor:
    """The view with this size, these strides and this offset."""
    return root.clone(memory_format=torch.contiguous_format).as_strided(*place)


def with_strided_part(root: Tensor, part: Tensor, *place: Any) -> Tensor:
    """A copy of `root` with new values in one view."""
    copy = root.clone(memory_format=torch.contiguous_format)
    copy.as_strided(*place).copy_(part)
    return copy


class Recorder:
    """`in_float32` reads every floating-point weight as float32."""

    def __init__(self, device: torch.device, in_float32: bool) -> None:
        self.device, self.in_float32 = device, in_float32
        self.recorded: dict[int, Recorded] = {}  # by the tensor's id
        self.literal_memory: dict[int, list[Tensor]] = {}  # each storage's root and views
        self.weights: dict[Weight, None] = {}
        self.values_read: list[tuple[Callable[[], Any], Any]] = []  # of weights, and each result
        self.has_gradients = torch.is_grad_enabled()
        self.hides_gradients = False  # by `no_grad`, or by a custom autograd function
        self.has_numbers = False
        self.refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Unrecordable

    def placeholder(self, node: Node, is_the_callers: bool = False) -> Tensor:
        """A meta tensor that stands for this node."""
        meta = node.meta()
        self._note(meta, meta, node, Memory(meta, node, is_the_callers))
        return meta  # type: ignore[no-any-return]

    def node_of(self, tensor: Tensor) -> Node:
        return self._lookup(tensor).node

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """The type that the graph reads it in."""
        widens = self.in_float32 and tensor.is_floating_point() and not tensor.is_meta
        return torch.float32 if widens and not self.is_literal(tensor) else tensor.dtype

    def is_temporary(self, old: Any, new: Any) -> bool:
        """Whether an attribute is a weight that each call derives anew, as pruning's hook does."""
        derived = self.recorded.get(id(new))
        was_read = id(old) in self.recorded
        return (
            isinstance(old, Tensor) and not was_read and bool(derived and derived.node.is_constant)
        )

    def _note(self, tensor: Tensor, meta: Tensor, node: Node, memory: Memory) -> Recorded:
        self.recorded[id(tensor)] = found = Recorded(tensor, meta, node, memory, memory.node)
        return found

    def is_literal(self, tensor: Tensor) -> bool:
        is_real = id(tensor) not in self.recorded and tensor.layout == torch.strided
        return is_real and _storage(tensor) in self.literal_memory

    def _lookup(self, tensor: Tensor) -> Recorded:
        found = self.recorded.get(id(tensor))
        if found is None:
            return self._from_outside(tensor)
        if found.root_then is not found.memory.node:  # written through another view since
            found.root_then, place = found.memory.node, self._place(found)
            found.node = call(strided_part, found.root_then, *place) if place else found.root_then
        return found

    def _from_outside(self, tensor: Tensor) -> Recorded:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            self.refuse(f"it holds a {type(tensor).__name__} with the layout {tensor.layout}")
        if self.is_literal(tensor):  # `forward` may yet write to it, so it is not remembered
            node = _as_zeros(tensor, self.device) or graph.literal_node(tensor, self.device)
            meta = meta_like(tensor)
            return Recorded(tensor, meta, node, Memory(meta, node, False), node)
        if tensor.is_meta:
            self.refuse("it holds a tensor with no values")
        self.weights[weight := graph.weight_node(tensor)] = None
        node = converted(weight, self.dtype_of(tensor))
        meta = node.meta() if node is not weight else meta_like(tensor)
        return self._note(tensor, meta, node, Memory(meta, node, True))

    def _place(self, found: Recorded) -> tuple[Any, ...]:
        """Where a view lies in its root, or nothing if it is the whole root."""
        root, view = found.memory.root, found.meta
        if (view.shape, view.stride(), view.dtype) == (root.shape, root.stride(), root.dtype):
            return ()
        if not root.is_contiguous() or view.dtype != root.dtype:
            self.refuse("it writes to a view of a transposed or complex tensor")
        return list(view.shape), list(view.stride()), view.storage_offset()

    def operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record one operation, and return what stands for its result."""
        op = aten.detach.default if op is aten.detach_.default else op
        tensors, schema = found_in([args, kwargs], Tensor), getattr(op, "_schema", None)
        if schema:
            self._check(op, args, kwargs)
        if op is aten.lift_fresh.default or all(map(self.is_literal, tensors)):
            return self._compute_literal(op, args, kwargs)
        if schema and schema.is_mutable and self.is_literal(args[0]):
            self._stop_computing(args[0])
        self.hides_gradients |= self.has_gradients and not torch.is_grad_enabled()
        held = {id(tensor): self._lookup(tensor) for tensor in tensors}

        def standing_in(field: str, device: torch.device) -> Any:
            def replace(given: Any) -> Any:
                return getattr(held[id(given)], field) if id(given) in held else device

            return replaced([args, kwargs], (Tensor, torch.device), replace)

        nodes, metas = standing_in("node", self.device), standing_in("meta", META)
        if schema and op.overloadpacket in RETURN_VALUES:
            return self._read_value(op, *nodes)
        result = run_on_meta(op, *metas)
        if schema and schema.is_mutable:
            self._write(held[id(args[0])], op, *nodes)
            return args[0]
        if not (results := found_in([result], Tensor)):
            return result

        first = held[id(tensors[0])]
        if result is first.meta:
            return tensors[0]
        whole = graph.call_with_result(op, nodes[0], nodes[1], lambda: result)
        for position, meta in enumerate(results):
            node = whole if meta is result else call(getitem, whole, position)
            is_view = may_alias(op) and _storage(meta) == _storage(first.meta)
            self._note(meta, meta, node, first.memory if is_view else Memory(meta, node, False))
        return result

    def _check(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name, is_random = _traits(op)
        if is_random or name in ("batch_norm", "instance_norm"):
            expected = op._schema.arguments
            given = {a.name: a.default_value for a in expected} | kwargs
            given |= {a.name: value for a, value in zip(expected, args, strict=False)}
            is_on = all(given[switch] for switch in SWITCHES if given.get(switch) is not None)
            if is_on and is_random:
                self.refuse(f"it draws random numbers in {name}; is it in training mode?")
            if is_on and given["running_mean"] is not None:
                self.refuse(f"it updates the statistics of a {name}; is it in training mode?")
        if name in ("as_strided", "set_", "resize_") or not op._schema.returns:
            self.refuse(f"it calls {name}")
        if torch.is_autocast_enabled(self.device.type):
            self.refuse("it switches autocast on")

    def _compute_literal(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # torch puts its own temporaries on the device of the meta tensor that they are for.
        real = replaced([args, kwargs], torch.device, lambda d: self.device if d == META else d)
        result = op(*real[0], **real[1])
        for tensor in found_in([result], Tensor):
            self.literal_memory.setdefault(_storage(tensor), []).append(tensor)
        return result

    def _stop_computing(self, literal: Tensor) -> None:
        """A recorded value is about to be written to it, so it and its views become nodes."""
        views = self.literal_memory[_storage(literal)]
        memory = self._from_outside(views[0]).memory
        for view in views:
            meta = memory.root.as_strided(view.shape, view.stride(), view.storage_offset())
            self._note(view, meta, self._from_outside(view).node, memory)

    def _read_value(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A weight's value may steer Python, so every call reads it again and compares."""
        if not all(node.is_constant for node in found_in(args, Node)):
            self.refuse("its Python code reads a value that depends on its arguments")
        device = self.device

        def read() -> Any:
            return op(*replaced(args, Node, lambda node: graph.evaluate(node, device)), **kwargs)

        self.values_read.append((read, value := read()))
        return value

    def _write(self, target: Recorded, op: Any, args: Sequence[Any], kwargs: Any) -> None:
        """An in-place operation gives its target a new node, and so its root too."""
        name, memory = op.overloadpacket.__name__, target.memory
        written = [a.alias_info and a.alias_info.is_write for a in op._schema.arguments]
        if any(written[1:]) or torch.Tag.inplace_view in op.tags:
            self.refuse(f"it calls {name} in place")
        if memory.is_the_callers:
            self.refuse(f"it writes to an argument, a weight or a buffer, in {name}")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), op._overloadname, None)
        if twin and torch.Tag.pointwise in twin.tags and op.namespace == "aten":
            node = converted(call(twin, *args, **kwargs), target.node.dtype)
        else:
            node = graph.call_with_result(overwritten, [op, *args], kwargs, target.node.meta)
        place = self._place(target)
        memory.node = call(with_strided_part, memory.node, node, *place) if place else node
        self._note(target.tensor, target.meta, node, memory)


@cache
def _traits(op: Any) -> tuple[str, bool]:
    """Its name, and whether it may draw random numbers."""
    return op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _as_zeros(tensor: Tensor, device: torch.device) -> Node | None:
    """Sums often start from zeros as large as a feature map, which are better not kept."""
    if tensor.ndim < 3 or tensor.any():
        return None
    return call(aten.zeros.default, list(tensor.shape), dtype=tensor.dtype, device=device)
