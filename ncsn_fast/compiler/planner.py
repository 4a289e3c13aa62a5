"""Makes a plan from a graph: fuses what the kernels compute, and orders the stages."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from ncsn_fast.compiler.fuse import Fuser
from ncsn_fast.compiler.gradient_operations import WeightGradient
from ncsn_fast.compiler.operations import Export, Value
from ncsn_fast.compiler.patterns import as_convolution
from ncsn_fast.compiler.plan import Fused, Operation, Plan, Torch, ToTensor
from ncsn_fast.compiler.simplify import simplify
from ncsn_fast.compiler.vectors import argument_behind, lookup_of
from ncsn_fast.recording.graph import Node, ordered
from ncsn_fast.recording.record import Graph
from ncsn_fast.recording.shapes import aten

_plans: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()


def plan_graph(graph: Graph) -> Plan:
    return make_plan(graph.inputs, simplify(graph.outputs, graph.device), graph.device)


def make_plan(inputs: Sequence[Node], outputs: Sequence[Node], device: torch.device) -> Plan:
    """The plan for outputs that `simplify` has returned.

    The same graph gets the same plan, and so keeps its programs after a harmless change.
    """
    key = tuple(inputs), tuple(outputs), device
    if (plan := _plans.get(key)) is None:
        # A plan fuses at one batch size only: the one whose convolutions have the most weights.
        weights: Counter[int] = Counter()
        for node in filter(as_convolution, ordered(outputs)):
            weights[node.shape[0]] += math.prod(node.args[1].shape)
        images = max(weights, key=weights.__getitem__, default=0)
        operations = Fuser(outputs, images, device).run() if images else []
        stages, ranges = in_stages(_renumbered(operations), inputs, outputs), _index_ranges(outputs)
        plan = _plans[key] = Plan(tuple(inputs), stages, tuple(outputs), images, ranges)
    return plan


def _index_ranges(outputs: Sequence[Node]) -> dict[Node, range]:
    """For each integer argument that indexes tables, the indices that are valid in them all."""
    ranges: dict[Node, range] = {}
    for node in ordered(outputs):
        if (lookup := lookup_of(node)) and (argument := argument_behind(lookup[1])):
            rows = lookup[0].shape[0]
            own = range(0 if node.is_a(aten.embedding) else -rows, rows)
            known = ranges.get(argument, own)
            ranges[argument] = range(max(known.start, own.start), min(known.stop, own.stop))
    return ranges


def _renumbered(operations: list[Operation]) -> list[Operation]:
    """The same operations, with their values numbered in the order in which they are written."""
    targets = (op.target for op in operations if not isinstance(op, ToTensor))
    new = {value: value._replace(number=number) for number, value in enumerate(targets)}

    def renumber(field: Any) -> Any:
        if type(field) is tuple:
            return tuple(map(renumber, field))
        return new[field] if isinstance(field, Value) else field

    return [type(op)(**{name: renumber(v) for name, v in vars(op).items()}) for op in operations]


def in_stages(
    operations: list[Operation], inputs: Sequence[Node], outputs: Sequence[Node]
) -> tuple[Torch | Fused, ...]:
    """Sort the fused operations, and the nodes that PyTorch computes, into alternating stages.

    Each goes in the earliest stage that it can. Even stages are PyTorch's, and odd ones are fused.
    The weights' gradients are sums over images, so they come last and have a stage to themselves.
    """
    stage_of: dict[Node | Value, int] = dict.fromkeys(inputs, 0)
    members: defaultdict[int, list[Any]] = defaultdict(list)

    def place(member: Any, needs: Sequence[Node | Value], is_fused: bool, earliest: int = 0) -> int:
        stage = max([earliest, *(stage_of.get(need, 0) for need in needs)])
        stage += stage % 2 != is_fused
        members[stage].append(member)
        return stage

    def compute(wanted: Sequence[Node]) -> None:
        for node in ordered(wanted, stage_of):  # type: ignore[arg-type]
            stage_of[node] = 0 if node.is_constant else place(node, node.inputs, is_fused=False)

    for op in operations:
        compute([node for node in op.operands if not node.is_constant])
        if not isinstance(op, WeightGradient):
            written = op.tensor if isinstance(op, Export) else op.target
            stage_of[written] = place(op, [*op.reads, *op.operands], is_fused=True)
    last = max(members, default=0) + 1
    for op in operations:
        if isinstance(op, WeightGradient):
            stage_of[op.tensor] = place(op, (), is_fused=True, earliest=last)
    compute(outputs)

    wanted = {*outputs, *(node for op in operations for node in op.operands)}
    stages: list[Torch | Fused] = []
    for number in sorted(members, reverse=True):
        if number % 2:
            stages.append(tuple(members[number]))
            continue
        nodes = members[number]
        read = dict.fromkeys(source for node in nodes for source in node.inputs)
        own = set(nodes)
        given = [node for node in read if node not in own]
        stages.append(Torch(tuple(given), tuple(n for n in nodes if n in wanted), tuple(nodes)))
        wanted.update(given)
    return tuple(stages[::-1])
