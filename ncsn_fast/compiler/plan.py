"""The plan: what a back end has to run. It knows no device."""

from dataclasses import dataclass
from functools import cached_property

from ncsn_fast.compiler.buffers import assign_buffers
from ncsn_fast.compiler.gradient_operations import (
    MaxPoolGradient,
    NormGradient,
    PixelSums,
    PointwiseGradient,
    WeightGradient,
)
from ncsn_fast.compiler.operations import (
    Attention,
    Conv,
    Export,
    Filter,
    Ingest,
    Resize,
    Value,
    padded,
)
from ncsn_fast.recording.graph import Node, Weight


@dataclass(frozen=True)
class Torch:
    """A stage of plain PyTorch, which computes `results` from `given` on the whole batch."""

    given: tuple[Node, ...]
    results: tuple[Node, ...]
    nodes: tuple[Node, ...]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(operation_name(node) for node in self.nodes))


def operation_name(node: Node) -> str:
    return str(node.op.__name__).partition(".")[0]


# Fused operations by what they write: sums over pixels, any `Value`, or an ordinary tensor.
ToSums = NormGradient | PixelSums
ToValue = Ingest | Conv | Resize | Filter | Attention | PointwiseGradient | MaxPoolGradient | ToSums
ToTensor = Export | WeightGradient
Operation = ToValue | ToTensor
Fused = tuple[Operation, ...]  # a fused stage, which may take the batch in any chunks


@dataclass(frozen=True, eq=False)
class Plan:
    """Stages that alternate between PyTorch and fused operations. Each value is written once."""

    inputs: tuple[Node, ...]
    stages: tuple[Torch | Fused, ...]
    outputs: tuple[Node, ...]
    images: int  # the batch size of the fused operations
    index_ranges: dict[Node, range]  # the values that an input may have, if it indexes tables
    # In a plan for gradients, the forward plan, whose inputs, stages and outputs come first.
    forward: "Plan | None" = None
    range_checks: tuple[Node, ...] = ()  # NaN where a gradient is too small for fp16

    def __post_init__(self) -> None:
        written: set[Value] = set()
        for op in self.operations:
            targets = set() if isinstance(op, ToTensor) else {op.target}
            if targets & written or not written.issuperset(op.reads):
                raise ValueError(f"'{op}' writes a value again, or reads one not yet written")
            written |= targets

    @cached_property
    def fused_stages(self) -> list[Fused]:
        return [stage for stage in self.stages if not isinstance(stage, Torch)]

    @cached_property
    def torch_stages(self) -> list[Torch]:
        return [stage for stage in self.stages if isinstance(stage, Torch)]

    @cached_property
    def operations(self) -> list[Operation]:
        return [op for stage in self.fused_stages for op in stage]

    @cached_property
    def convs(self) -> list[Conv]:
        """The `Conv` operations that have a weight."""
        return [op for op in self.operations if isinstance(op, Conv) and op.weight]

    @cached_property
    def values(self) -> list[Value]:
        return [op.target for op in self.operations if not isinstance(op, ToTensor)]

    @cached_property
    def images_ingested(self) -> dict[Value, Ingest]:
        return {op.target: op for op in self.operations if isinstance(op, Ingest) and op.is_image}

    @cached_property
    def in_float32(self) -> set[Value]:
        """The values that are stored in float32 in every precision.

        These are sums over pixels, and the results of convolutions that only an `Export` reads.
        """
        read = {v for op in self.operations if not isinstance(op, Export) for v in op.reads}
        sums = {op.target for op in self.operations if isinstance(op, ToSums)}
        return sums | ({conv.target for conv in self.convs} - read)

    @cached_property
    def lasting(self) -> set[Value]:
        """The values that a later stage reads. They have to be kept for the whole batch."""
        return {
            value
            for stage in self.fused_stages
            for value in {v for op in stage for v in op.reads}
            - {op.target for op in stage if not isinstance(op, ToTensor)}
        }

    @cached_property
    def buffers(self) -> dict[Value, int]:
        """The buffer number of each value and its statistics.

        No operation writes a buffer that it reads.
        """
        steps = [
            (op.reads, None if isinstance(op, ToTensor) else op.target) for op in self.operations
        ]
        apart = {*self.images_ingested, *self.in_float32, *self.lasting}
        return assign_buffers(steps, apart)

    @cached_property
    def tensors(self) -> list[Node]:
        """The nodes that pass between stages, constants included."""
        nodes = [*self.inputs, *self.outputs, *self.range_checks]
        nodes += [node for stage in self.torch_stages for node in (*stage.given, *stage.results)]
        for op in self.operations:
            nodes += [op.tensor, *op.operands] if isinstance(op, ToTensor) else op.operands
        return list(dict.fromkeys(nodes))

    @cached_property
    def weights(self) -> frozenset[Weight]:
        constants = [node for node in self.tensors if node.is_constant]
        constants += [conv.weight for conv in self.convs if conv.weight]
        return frozenset().union(*(node.weights for node in constants))

    @cached_property
    def flops(self) -> int:
        """The FLOPs of the fused convolutions, for one image."""
        return sum(conv.flops for conv in self.convs)

    @cached_property
    def longest_stage_flops(self) -> int:
        return max(sum(op.flops for op in ops if isinstance(op, Conv)) for ops in self.fused_stages)

    @cached_property
    def largest_map(self) -> int:
        """The number of elements in one image's largest feature map, with its channels padded."""
        values = [*self.values, *(conv.source for conv in self.convs)]
        return max(padded(value.channels) * value.pixels for value in values)
