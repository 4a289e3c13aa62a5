"""A backward pass as it is being written: its operations, and the gradients found so far."""

from collections.abc import Sequence
from itertools import count

import torch

from ncsn_fast.compiler.gradient_operations import PointwiseGradient, Term
from ncsn_fast.compiler.gradient_scale import GradientScale
from ncsn_fast.compiler.operations import MOST_RESIDUALS, Export, Ingest, Value
from ncsn_fast.compiler.plan import Operation, Plan, ToValue
from ncsn_fast.recording.graph import Input, Node, call, converted
from ncsn_fast.recording.shapes import META, aten


def placeholder(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Node:
    """A new node for a tensor that comes from the caller or a fused operation, not from PyTorch."""
    return Input(torch.empty(shape, dtype=dtype, device=META))


class Tape:
    """Collects the operations of a backward pass, and each node's and value's gradient so far.

    A value's gradient is kept as a list of terms, so that later operations can add them to their
    own results without a separate pass. `varying` holds all that needs a gradient.
    """

    def __init__(self, plan: Plan, varying: set[Node | Value], device: torch.device) -> None:
        self.plan, self.varying, self.device = plan, varying, device
        self.operations: list[Operation] = []
        self.of_values: dict[Value, list[Term]] = {}
        self.of_nodes: dict[Node, Node] = {}
        # Gradients already taken back through a 2x2 mean. A residual block's two means share one.
        self.doubled: dict[tuple[Value, int, int], Value] = {}
        self.scale: GradientScale | None = None
        self.range_checks: list[Node] = []
        self._numbers = count(1 + max(value.number for value in plan.values))

    def new_value(self, channels: int, height: int, width: int) -> Value:
        return Value(next(self._numbers), channels, height, width)

    def emit(self, op: ToValue) -> Value:
        self.operations.append(op)
        return op.target

    def add_to_value(self, value: Value, gradient: Value, factor: float = 1.0) -> None:
        if value in self.varying:
            self.of_values.setdefault(value, []).append(Term(gradient, factor))

    def add_to_node(self, node: Node, gradient: Node) -> None:
        if node in self.varying:
            gradient, earlier = converted(gradient, node.dtype), self.of_nodes.get(node)
            self.of_nodes[node] = call(aten.add.Tensor, earlier, gradient) if earlier else gradient

    def take_addends(self, value: Value, of_one_factor: bool = False) -> tuple[Term, ...]:
        """Remove and return as many terms of the value's gradient as one operation can add."""
        terms = self.of_values.get(value, [])
        fitting = [term for term in terms if not of_one_factor or term.factor == terms[0].factor]
        for term in (taken := tuple(fitting[:MOST_RESIDUALS])):
            terms.remove(term)
        return taken

    def total(self, value: Value) -> Term:
        """The value's whole gradient as one term. Emits the operations that add its terms up."""
        terms = self.of_values[value]
        while len(terms) > 1:
            target = self.new_value(*value.shape)
            terms.append(
                Term(self.emit(PointwiseGradient(terms.pop(), target, self.take_addends(value))))
            )
        return terms[0]

    def exported(self, value: Value) -> Node:
        self.operations.append(
            Export(value, tensor := placeholder((self.plan.images, *value.shape)))
        )
        return tensor

    def ingested(self, tensor: Node) -> Value:
        return self.emit(Ingest(tensor, self.new_value(*tensor.shape[1:]), is_image=False))

    def true_gradient(self, exported: Node, factor: float) -> Node:
        """An exported gradient times `factor`, with any scaling for fp16 undone."""
        gradient = exported if factor == 1 else call(aten.mul.Tensor, exported, factor)
        return self.scale.unscaled(gradient) if self.scale else gradient
