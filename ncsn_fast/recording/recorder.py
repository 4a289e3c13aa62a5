"""Turns the PyTorch operations of one `forward` into a graph, without computing them.

The arguments are meta tensors, which have a shape and no values. Whatever is computed from them or
from the weights is one too. What depends on neither is computed for real, and becomes a literal.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import getitem
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ncsn_fast.recording import graph
from ncsn_fast.recording.aliases import Alias, Memory
from ncsn_fast.recording.call import Call, is_channels_last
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

# The graph may be run on other strides than it was recorded with, where a `view` could fail.
SAFER_FORMS = {aten.view.default: aten.reshape.default, aten.detach_.default: aten.detach.default}
RETURN_VALUES = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose}
# Arguments that can switch off an operation's random draws, or its update of running statistics.
SWITCHES = ("train", "training", "use_input_stats", "p", "dropout_p")


class Unrecordable(BaseException):
    """Raised when the module does something that a graph cannot hold.

    It is a `BaseException`, so that an `except Exception` in the module does not catch it.
    """


class Condition:
    """Recomputes, from the graph's inputs, a value that the module's Python code has read."""

    def __init__(self, node: Node, inputs: list[Node], device: torch.device) -> None:
        self.weights, self.device = list(node.weights), device
        self.evaluate = graph.Evaluator([node], [*inputs, *self.weights])

    def __call__(self, inputs: list[Tensor]) -> Any:
        tensors = *inputs, *(weight.tensor for weight in self.weights)
        return self.evaluate([tensor.detach().to(self.device) for tensor in tensors])[0]


class Recorder:
    """Builds the graph of one call."""

    def __init__(self, call: Call) -> None:
        self.device, self.in_float32 = call.device, call.in_float32
        self.arguments: dict[Node, Tensor] = {}  # the inputs, if the call has their values
        self.conditions: list[tuple[Condition, Any]] = []  # each with its result on those inputs
        self.aliases: dict[int, Alias] = {}  # by the tensor's id
        self.literal_memory: dict[int, list[Tensor]] = {}  # each storage's root and views
        self.weights: dict[Weight, None] = {}
        self.held: dict[int, Tensor] = {}  # the weights, and others whose shape Python has read
        # Each function that reads a value from the weights, with the result that it gave.
        self.values_read: list[tuple[Callable[[], Any], Any]] = []
        self.has_gradients = torch.is_grad_enabled()
        self.hides_gradients = False  # autograd on the graph might not give the module's own
        self.has_numbers = self.is_busy = False
        self.refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Unrecordable

    def placeholder(self, node: Node, like: Tensor) -> Tensor:
        """A meta tensor that stands for an argument."""
        layout = torch.channels_last if is_channels_last(like) else torch.contiguous_format
        meta = node.meta().contiguous(memory_format=layout).requires_grad_(like.requires_grad)
        self._note(meta, meta, node, Memory(meta, node, is_the_callers=True))
        return meta  # type: ignore[no-any-return]

    def node_of(self, tensor: Tensor) -> Node:
        return self._alias(tensor).node

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """The dtype in which the graph reads this tensor."""
        widens = self.in_float32 and tensor.is_floating_point() and not tensor.is_meta
        return torch.float32 if widens and not self.is_literal(tensor) else tensor.dtype

    def guard(self, read: Callable[[], Any]) -> Any:
        """Return `read()`, and keep both so that every later call can read again and compare.

        This is for a value that may steer the module's Python code.
        """
        self.values_read.append((read, value := read()))
        return value

    def is_literal(self, tensor: Tensor) -> bool:
        is_real = id(tensor) not in self.aliases and tensor.layout == torch.strided
        return is_real and _storage(tensor) in self.literal_memory

    def _note(self, tensor: Tensor, meta: Tensor, node: Node, memory: Memory) -> Alias:
        self.aliases[id(tensor)] = alias = Alias(tensor, meta, node, memory)
        return alias

    def _alias(self, tensor: Tensor) -> Alias:
        return self.aliases.get(id(tensor)) or self._from_outside(tensor)

    def _from_outside(self, tensor: Tensor) -> Alias:
        """The alias for a real tensor that the graph has not met: a literal or a weight."""
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            self.refuse(f"it holds a {type(tensor).__name__} with the layout {tensor.layout}")
        if self.is_literal(tensor):  # `forward` may yet write to it, so it is not remembered
            node = _as_zeros(tensor, self.device) or graph.literal_node(tensor, self.device)
            return Alias(tensor, meta := meta_like(tensor), node, Memory(meta, node))
        if tensor.is_meta:
            self.refuse("it holds a tensor with no values")
        self.weights[weight := graph.weight_node(tensor)], self.held[id(tensor)] = None, tensor
        node = converted(weight, self.dtype_of(tensor))
        meta = meta_like(tensor).to(node.dtype)
        return self._note(tensor, meta, node, Memory(meta, node, is_the_callers=True))

    def operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record one operation, and return what stands for its result."""
        op = SAFER_FORMS.get(op, op)
        tensors, schema = found_in([args, kwargs], Tensor), getattr(op, "_schema", None)
        if schema and op.namespace != "profiler":
            self._check(op, args, kwargs)
        if op is aten.lift_fresh.default or all(map(self.is_literal, tensors)):
            return self._compute_literal(op, args, kwargs)
        if schema and schema.is_mutable and self.is_literal(args[0]):
            self._stop_computing(args[0])
        given = {id(tensor): self._alias(tensor) for tensor in tensors}
        if self.has_gradients and not (torch.is_grad_enabled() or self.hides_gradients):
            self.hides_gradients = any(_may_have_gradient(alias.node) for alias in given.values())

        def standing_in(field: str, device: torch.device) -> Any:
            def replace(value: Any) -> Any:
                return getattr(given[id(value)], field) if id(value) in given else device

            return replaced([args, kwargs], (Tensor, torch.device), replace)

        nodes, metas = standing_in("node", self.device), standing_in("meta", META)
        if schema and op.overloadpacket in RETURN_VALUES:
            return self._read_value(op, *nodes)
        result = run_on_meta(op, *metas)
        if schema and schema.is_mutable:
            self._write(given[id(args[0])], op, *nodes)
            return args[0]
        if not (results := found_in([result], Tensor)):
            return result

        # A call such as `contiguous` may return its operand itself.
        sources = list(given.values()) if may_alias(op) else []
        if same := [alias.tensor for alias in sources if alias.meta is result]:
            return same[0]
        whole = graph.call_with_result(op, nodes[0], nodes[1], lambda: result)
        for position, meta in enumerate(results):
            node = whole if meta is result else call(getitem, whole, position)
            shared = (alias.memory for alias in sources if _storage(alias.meta) == _storage(meta))
            memory = next(shared, None) or Memory(meta, node)
            memory.has_detached_view |= op is aten.detach.default
            self._note(meta, meta, node, memory)
        return result

    def _check(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Refuse an operation that a graph cannot hold, such as one that draws random numbers."""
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
        """Turn a literal and its views into nodes, before a recorded value is written to it."""
        views = self.literal_memory[_storage(literal)]
        memory = self._from_outside(views[0]).memory
        for view in views:
            meta = memory.root.as_strided(view.shape, view.stride(), view.storage_offset())
            self._note(view, meta, self._from_outside(view).node, memory)

    def _read_value(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute a value that Python asks for, as by `item`, and check it on later calls.

        It must be a constant or come before any convolution, to be cheap to compute on every call.
        """
        node = graph.call_with_result(op, args, kwargs, lambda: torch.empty((), device=META))
        if node.is_constant:
            return self.guard(partial(graph.evaluate, node, self.device))
        if node.depth or not self.arguments:
            self.refuse("its Python code reads a value that depends on its arguments")
        condition = Condition(node, list(self.arguments), self.device)
        self.conditions.append((condition, value := condition(list(self.arguments.values()))))
        return value

    def _write(self, target: Alias, op: Any, args: Sequence[Any], kwargs: Any) -> None:
        name = op.overloadpacket.__name__
        written = [a.alias_info and a.alias_info.is_write for a in op._schema.arguments]
        if any(written[1:]) or torch.Tag.inplace_view in op.tags:
            self.refuse(f"it calls {name} in place")
        if target.memory.is_the_callers:
            self.refuse(f"it writes to an argument, a weight or a buffer, in {name}")
        self.hides_gradients |= target.memory.has_detached_view
        target.write(op, args, kwargs)


def _may_have_gradient(node: Node) -> bool:
    is_trained = not node.is_constant or any(type(w.tensor) is nn.Parameter for w in node.weights)
    return is_trained and (node.dtype.is_floating_point or node.dtype.is_complex)


@cache
def _traits(op: Any) -> tuple[str, bool]:
    """The operation's name, and whether it may draw random numbers."""
    return op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _as_zeros(tensor: Tensor, device: torch.device) -> Node | None:
    """An `aten.zeros` node for an all-zero tensor of three or more dimensions, or else None.

    Sums often start from zeros as large as a feature map, which would waste memory as a literal.
    """
    if tensor.ndim < 3 or tensor.any():
        return None
    return call(aten.zeros.default, list(tensor.shape), dtype=tensor.dtype, device=device)
