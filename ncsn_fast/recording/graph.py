"""A graph of PyTorch operations that never write in place, and its evaluation."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter, getitem
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ncsn_fast.recording.shapes import META, as_key, aten, found_in, replaced, run_on_meta

MOST_LITERAL_VALUES_TO_COMPARE = 4096
DEPTH = attrgetter("depth")


class Node:
    """One tensor of a graph, or the list of them that one operation returns.

    Equal computations are the same object, in one graph or across several. So a repeated one runs
    once, and graphs for different image sizes share whatever they derive from the weights.
    """

    op: Any = None
    packet: Any = None  # for an ATen operation, all of its overloads, such as `aten.add`
    args: Sequence[Any] = ()
    inputs: tuple["Node", ...] = ()
    is_constant = True  # whether it is the same for all arguments of the module
    depth = 0  # the most convolutions on any path that leads to it

    def __init__(self, result: Any) -> None:
        """`result` is a tensor with this node's shape and dtype, or a list of such tensors."""
        is_list = not isinstance(result, Tensor)
        self.kwargs: dict[str, Any] = {}
        self.items: list[Tensor] = result if is_list else []
        self.shape: tuple[int, ...] = () if is_list else tuple(result.shape)
        self.dtype: Any = None if is_list else result.dtype

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument of an ATen operation by its name, the defaults included."""
        expected = self.op._schema.arguments
        given = {argument.name: value for argument, value in zip(expected, self.args, strict=False)}
        return {a.name: a.default_value for a in expected} | given | self.kwargs

    @property
    def weights(self) -> frozenset["Weight"]:
        """The module's tensors that this node is computed from."""
        return frozenset(node for node in ordered([self]) if isinstance(node, Weight))

    def is_a(self, *packets: Any) -> bool:
        """Whether its operation is any overload of one of these, such as `aten.add`."""
        return self.packet in packets

    def meta(self) -> Any:
        """A meta tensor with this node's shape and dtype, or a list of them."""
        return self.items or torch.empty(self.shape, dtype=self.dtype, device=META)


class Input(Node):
    """One of the module's arguments."""

    is_constant = False


class Weight(Node):
    """A tensor that the module holds: a parameter, a buffer or any other. Its values may change."""

    tensor: Tensor
    name = ""


class Literal(Node):
    """A tensor that `forward` makes from no argument and no weight."""

    tensor: Tensor


_nodes: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_lock = threading.RLock()


def _shared(key: Hashable, kind: type[Node], result: Callable[[], Any], **fields: Any) -> Any:
    """The node that has this key, which is created if there is none yet."""
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = kind(result())
            vars(node).update(fields)
        return node


def input_node(position: int, like: Tensor, device: torch.device) -> Input:
    return _shared((Input, position, like.shape, like.dtype, device), Input, lambda: like)  # type: ignore[no-any-return]


def weight_node(tensor: Tensor) -> Weight:
    return _shared((Weight, id(tensor), as_key(tensor)), Weight, lambda: tensor, tensor=tensor)  # type: ignore[no-any-return]


def literal_node(tensor: Tensor, device: torch.device) -> Literal:
    """The node for a fixed tensor. It holds a copy, on the device that the graph runs on."""
    copy = tensor.detach().to(device, copy=True)
    is_small = copy.numel() <= MOST_LITERAL_VALUES_TO_COMPARE
    key = Literal, as_key(copy), device, repr(tensor.tolist()) if is_small else id(copy)
    return _shared(key, Literal, lambda: copy, tensor=copy)  # type: ignore[no-any-return]


def call(op: Any, *args: Any, **kwargs: Any) -> Node:
    """The node for `op(*args, **kwargs)`, where nodes stand for tensors."""

    def result() -> Any:
        operands = replaced([args, kwargs], (Node, torch.device), _as_meta)
        return op(*operands[0]) if op is getitem else run_on_meta(op, *operands)

    return call_with_result(op, args, kwargs, result)


def _as_meta(argument: Node | torch.device) -> Any:
    return argument.meta() if isinstance(argument, Node) else META


def call_with_result(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Callable[[], Any]
) -> Node:
    """Like `call`, but takes the result's shape and dtype from the tensor `result()`."""
    inputs = tuple(found_in([args, kwargs], Node))
    return _shared(  # type: ignore[no-any-return]
        (op, as_key([args, kwargs]), torch.get_default_dtype()),
        Node,
        result,
        op=op,
        packet=getattr(op, "overloadpacket", None),
        args=args,
        kwargs=kwargs,
        inputs=inputs,
        is_constant=all(map(attrgetter("is_constant"), inputs)),
        depth=max(map(DEPTH, inputs), default=0) + (op is aten.conv2d.default),
    )


def reshaped(node: Node, *shape: int) -> Node:
    return node if node.shape == shape else call(aten.reshape.default, node, list(shape))


def converted(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else call(aten.to.dtype, node, dtype)


def ordered(outputs: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes that lead from those `given` to the outputs, each after its inputs.

    The deepest input goes first, so that a short branch runs just before its result is needed.
    """
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, has_inputs = stack.pop()
        if has_inputs:
            done[node] = None
        elif node not in done and node not in given:
            stack.append((node, True))
            stack += [(source, False) for source in sorted(node.inputs, key=DEPTH)]
    return list(done)


class Evaluator:
    """Computes the `outputs` in plain PyTorch from the values of the nodes `given`."""

    def __init__(self, outputs: Sequence[Node], given: Sequence[Node]) -> None:
        self.outputs, self.given = outputs, given
        nodes = ordered(outputs, set(given))
        last_reader = {source: node for node in nodes for source in node.inputs}
        self.steps = [
            (node, {s for s in node.inputs if last_reader[s] is node and s not in outputs})
            for node in nodes
        ]

    def __call__(
        self, values: Sequence[Tensor], on_result: Callable[[Node, Any], None] | None = None
    ) -> list[Tensor]:
        held: dict[Node, Any] = dict(zip(self.given, values, strict=True))
        for node, finished in self.steps:
            if isinstance(node, Literal):
                held[node] = node.tensor
                continue
            kwargs = node.kwargs and replaced(node.kwargs, Node, held.__getitem__)
            held[node] = node.op(*replaced(node.args, Node, held.__getitem__), **kwargs)
            if on_result:
                on_result(node, held[node])
            for source in finished:
                del held[source]
        return [held[node] for node in self.outputs]


WeightReader = Callable[[Weight], Tensor]


def current_value(weight: Weight) -> Tensor:
    return weight.tensor.detach()


def evaluate(constant: Node, device: torch.device, read: WeightReader = current_value) -> Tensor:
    """A constant node's value, which may share memory with a weight."""
    if device == META:
        return constant.meta()  # type: ignore[no-any-return]
    weights = list(constant.weights)
    return Evaluator([constant], weights)([read(weight).to(device) for weight in weights])[0]
