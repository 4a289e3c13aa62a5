"""Extends a plan by its backward pass, one operation at a time from the last."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ncsn_fast.compiler.gradient_scale import GradientScale
from ncsn_fast.compiler.operations import Conv, Export, Ingest, Value
from ncsn_fast.compiler.plan import Fused, Plan, Torch, ToTensor
from ncsn_fast.compiler.planner import in_stages
from ncsn_fast.compiler.pullback import pulled_back
from ncsn_fast.compiler.tape import Tape, placeholder
from ncsn_fast.compiler.transposes import transpose
from ncsn_fast.recording.graph import Node, converted


class Request(NamedTuple):
    """Which gradients a backward pass is to find."""

    outputs: tuple[Node, ...]  # the outputs whose gradients are given
    leaves: frozenset[Node]  # the inputs and weights whose gradients are wanted


class GradientPlan(NamedTuple):
    """A plan with both passes, and the nodes whose gradients it computes.

    Its last inputs are the gradients of the requested outputs, and its last outputs are the
    gradients of `targets`.
    """

    plan: Plan
    targets: list[Node]  # inputs, and constants that are computed from the weights


def differentiate(
    plan: Plan, request: Request, device: torch.device, is_narrow: bool
) -> GradientPlan:
    """Build the plan that runs `plan` and then computes the requested gradients.

    `is_narrow` says that the fused operations may run in fp16, so their gradients need scaling.
    """
    tape = Tape(plan, _varying(plan, request.leaves), device)
    upstream = [placeholder(output.shape, output.dtype) for output in request.outputs]
    for output, gradient in zip(request.outputs, upstream, strict=True):
        tape.add_to_node(output, gradient)
    for stage in reversed(plan.stages):
        if isinstance(stage, Torch):
            _through_pytorch(tape, stage)
        else:
            _through_fused(tape, stage, is_narrow)

    targets = [node for node in tape.of_nodes if node.is_constant or node in plan.inputs]
    gradients = [tape.of_nodes[node] for node in targets]
    known = [*plan.tensors, *upstream]
    stages = in_stages(tape.operations, known, [*gradients, *tape.range_checks])
    whole = Plan(
        inputs=(*plan.inputs, *upstream),
        stages=(*plan.stages, *stages),
        outputs=(*plan.outputs, *gradients),
        images=plan.images,
        index_ranges=plan.index_ranges,
        forward=plan,
        range_checks=tuple(tape.range_checks),
    )
    return GradientPlan(whole, targets)


def _varying(plan: Plan, leaves: Collection[Node]) -> set[Node | Value]:
    """The leaves, and the floating-point nodes and values that depend on them."""
    constants = [*plan.tensors, *(conv.weight for conv in plan.convs if conv.weight)]
    varying: set[Node | Value] = {*leaves}
    varying.update(n for n in constants if n.is_constant and not n.weights.isdisjoint(leaves))

    def follow(written: Node | Value, read: Sequence[Node | Value | None]) -> None:
        dtype = getattr(written, "dtype", None) or torch.float32
        if (dtype.is_floating_point or dtype.is_complex) and not varying.isdisjoint(read):
            varying.add(written)

    for stage in plan.stages:
        if isinstance(stage, Torch):
            for node in stage.nodes:
                follow(node, node.inputs)
            continue
        for op in stage:
            weight = op.weight if isinstance(op, Conv) else None
            follow(
                op.tensor if isinstance(op, ToTensor) else op.target,
                [*op.reads, *op.operands, weight],
            )
    return varying


def _through_pytorch(tape: Tape, stage: Torch) -> None:
    if gradients := {node: tape.of_nodes[node] for node in stage.results if node in tape.of_nodes}:
        wanted = [node for node in stage.given if node in tape.varying]
        for node, gradient in pulled_back(gradients, dict.fromkeys(stage.given), wanted).items():
            tape.add_to_node(node, gradient)


def _through_fused(tape: Tape, stage: Fused, is_narrow: bool) -> None:
    for op in reversed(stage):
        if isinstance(op, Export) and op.tensor in tape.of_nodes:
            if is_narrow and tape.scale is None:
                exports = (other for other in tape.plan.operations if isinstance(other, Export))
                tape.scale = GradientScale(
                    filter(None, (tape.of_nodes.get(e.tensor) for e in exports))
                )
            gradient = converted(tape.of_nodes[op.tensor], torch.float32)
            tape.add_to_value(
                op.source, tape.ingested(tape.scale.scaled(gradient) if tape.scale else gradient)
            )
        elif isinstance(op, ToTensor) or op.target not in tape.of_values:
            continue
        elif isinstance(op, Ingest):
            value, factor = tape.total(op.target)
            exported = tape.exported(value)
            if tape.scale and op.is_image:
                tape.range_checks.append(tape.scale.range_check(exported))
            tape.add_to_node(op.tensor, tape.true_gradient(exported, factor * op.scale))
        else:
            transpose(op, tape.total(op.target), tape)
