"""Fold the traced graph into fused operations for one image size."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any

from torch import fx, nn

from ncsn_fast.compiler.operations import POOL_SIZE, Conv, Operation, Plan, Resize, Value
from ncsn_fast.compiler.trace import trace
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.blocks import ResizeLike
from ncsn_fast.models.norm import ConditionalInstanceNormPlus, InstanceNormPlus


@dataclass(frozen=True)
class Prologue:
    """A stored value, and what the next convolution is to do to it first."""

    source: Value
    norm: str | None = None
    activate_input: bool = False
    pool: str | None = None


# What a node stands for: a stored value, work waiting for a convolution, a convolution that can
# still take more into its epilogue, or a sum waiting to become one's residuals.
Pending = Value | Prologue | Conv | list[Value]


@lru_cache(maxsize=64)
def make_plan(architecture: Architecture, height: int, width: int) -> Plan:
    architecture.check_shape((architecture.channels, height, width))
    operations = Fuser(*trace(architecture)).run(Value(0, architecture.channels, height, width))
    normalised = {op.source for op in operations if isinstance(op, Conv) and op.norm}
    operations = [
        replace(op, emits_statistics=op.target in normalised) if isinstance(op, Conv) else op
        for op in operations
    ]
    return Plan(tuple(operations), architecture.activation, architecture.input_map)


class Fuser:
    def __init__(self, network: nn.Module, graph: fx.Graph) -> None:
        self.layers = dict(network.named_modules())
        self.graph = graph
        self.pending: dict[Any, Pending] = {}
        self.operations: list[Operation] = []
        self.numbers = count(1)
        self.open_conv: fx.Node | None = None  # the one node that stands for an unstored Conv

    def run(self, image: Value) -> list[Operation]:
        for node in self.graph.nodes:
            if node.op == "placeholder":
                self.pending[node] = image
            elif node.op == "output":
                self.store(node.args[0])
            else:
                is_layer = node.op == "call_module"
                self.pending[node] = self.layer(node) if is_layer else self.add(*node.args)
                if isinstance(self.pending[node], Conv):
                    self.open_conv = node
                if len(node.users) > 1:
                    self.store(node)
        return self.operations

    def store(self, node: Any) -> Value:
        pending = self.pending[node]
        if isinstance(pending, Conv):
            self.operations.append(pending)
            pending = self.pending[node] = pending.target
        assert isinstance(pending, Value), f"no fused form for {node}"
        return pending

    def add(self, left: Any, right: Any) -> Pending:
        earlier = self.pending[left]
        terms = earlier if isinstance(earlier, list) else [self.store(left)]
        conv = self.pending[right]
        if isinstance(conv, Conv):
            return replace(conv, residuals=(*conv.residuals, *terms))
        return [*terms, self.store(right)]

    def layer(self, node: fx.Node) -> Pending:
        name, argument = str(node.target), node.args[0]
        layer, pending = self.layers[name], self.pending[argument]
        if isinstance(layer, nn.Conv2d):
            if self.open_conv is not None:
                self.store(self.open_conv)  # keeps the network's own order
            return self.conv(name, layer, self.prologue(argument))
        if isinstance(layer, InstanceNormPlus | ConditionalInstanceNormPlus):
            return Prologue(self.store(argument), norm=name)
        if isinstance(layer, ResizeLike):
            return self.resize(name, self.store(argument), self.store(node.args[1]))
        if isinstance(layer, nn.AvgPool2d | nn.MaxPool2d):
            if layer.kernel_size == POOL_SIZE:
                pool = "max" if isinstance(layer, nn.MaxPool2d) else "mean"
                return replace(self.prologue(argument), pool=pool)
            assert isinstance(pending, Conv)
            target = pending.target
            halved = target._replace(height=target.height // 2, width=target.width // 2)
            return replace(pending, halve=True, target=halved)
        if not isinstance(layer, nn.ELU | nn.ReLU | nn.LeakyReLU | nn.SiLU):
            raise NotImplementedError(
                f"{name} is a {type(layer).__name__}, which has no fused form"
            )
        # An activation that several layers read is stored; the rest wait for their reader.
        if len(node.users) > 1:
            assert isinstance(pending, Conv)
            return replace(pending, activate_output=True)
        return replace(self.prologue(argument), activate_input=True)

    def prologue(self, node: Any) -> Prologue:
        pending = self.pending[node]
        return pending if isinstance(pending, Prologue) else Prologue(self.store(node))

    def conv(self, name: str, layer: nn.Conv2d, prologue: Prologue) -> Conv:
        return Conv(
            name=name,
            target=prologue.source._replace(number=next(self.numbers), channels=layer.out_channels),
            kernel=layer.kernel_size[0],
            dilation=layer.dilation[0],
            circular=layer.padding_mode == "circular",
            **vars(prologue),
        )

    def resize(self, name: str, source: Value, like: Value) -> Value:
        if source[2:] == like[2:]:
            return source
        target = like._replace(number=next(self.numbers), channels=source.channels)
        self.operations.append(Resize(name, source, target))
        return target
