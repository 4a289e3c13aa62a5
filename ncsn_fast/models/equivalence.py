"""Checks that a module computes the same as our NCSN or NCSNv2, by comparing the two plans."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ncsn_fast.compiler.operations import Conv, Value
from ncsn_fast.compiler.plan import Plan, ToTensor
from ncsn_fast.compiler.planner import make_plan
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import nominal_architecture
from ncsn_fast.models.model import ScoreNetwork, skeleton
from ncsn_fast.models.recognise import recognise
from ncsn_fast.models.score_graph import read_score_graph, score_call
from ncsn_fast.models.weight_checks import check_finite
from ncsn_fast.recording.graph import Node, evaluate
from ncsn_fast.recording.record import Recording, record

SIDE = 4  # the least side of the coarsest feature map, so that circular padding fits


def read_architecture(module: nn.Module, size: Sequence[int] = (0, 0)) -> Architecture:
    """Return the architecture that computes exactly what `module` does, or raise an error.

    The two are compared on images whose height and width are about `size`.
    """
    return checked_architecture(module, size)[0]


def checked_architecture(module: nn.Module, size: Sequence[int]) -> tuple[Architecture, Recording]:
    """Return the result of `read_architecture`, and the module's recording that it came from."""
    weights = dict(module.named_parameters())
    of_weights = recognise(weights)
    check_finite(weights)
    architecture = nominal_architecture(module) or of_weights
    step = architecture.shrinkage
    # The official code works on sides that are multiples of `step`.
    sides = [max(SIDE, side // step) * step for side in size]
    call = score_call((2, architecture.channels, *sides), torch.device("cpu"))
    recording = record(module, call)
    if recording.graph is None:
        raise ValueError(f"the module cannot be shown to be NCSN or NCSNv2: {recording.refusal}")
    score = read_score_graph(recording.graph, module)
    plan = make_plan(recording.graph.inputs, [score.output], call.device)
    activation = next((conv.before for conv in plan.convs if conv.before), architecture.activation)
    architecture = replace(architecture, activation=activation, divide_by_sigma=score.divides)

    ours = network_on_weights_of(module, architecture)
    graph = record(ours, call).graph
    assert graph
    own_plan = make_plan(graph.inputs, [read_score_graph(graph, ours).output], call.device)
    if plan is not own_plan and _fingerprint(plan) != _fingerprint(own_plan):
        raise ValueError(
            f"the module has the weights of {architecture}, but its forward, a block or a hook "
            "computes something else. `accelerate` and `sample` take it as it is"
        )
    return architecture, recording


def network_on_weights_of(module: nn.Module, architecture: Architecture) -> ScoreNetwork:
    """Build a `ScoreNetwork` that shares the module's parameters and sigmas, without copies."""
    network = skeleton(architecture)
    for name, weight in module.named_parameters():
        layer, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(layer), attribute, weight)
    network.sigmas = module.sigmas if architecture.divide_by_sigma else None  # type: ignore[assignment]
    if isinstance(module, ScoreNetwork):
        network.sampling = module.sampling
    return network


def _fingerprint(plan: Plan) -> list[Hashable]:
    """Hash each of a plan's outputs by the operations and constants that produce it.

    The hashes do not depend on the order in which the operations run.
    """
    prints: dict[Value | Node, Hashable] = {node: k for k, node in enumerate(plan.inputs)}

    def of(field: Any) -> Hashable:
        if isinstance(field, Node) and field.is_constant:
            values = evaluate(field, torch.device("cpu")).contiguous().numpy()
            return field.shape, hashlib.sha256(values.data).digest()
        if isinstance(field, Node | Value):
            return prints.get(field, field)
        return tuple(map(of, field)) if isinstance(field, tuple) else field  # type: ignore[no-any-return]

    for op in plan.operations:
        written = op.tensor if isinstance(op, ToTensor) else op.target
        fields = {name: of(value) for name, value in vars(op).items() if value is not written}
        if isinstance(op, Conv):
            fields["residuals"] = tuple(sorted(map(repr, map(of, op.residuals))))
        prints[written] = hashlib.sha256(repr((type(op), written.shape, fields)).encode()).digest()
    return [of(output) for output in plan.outputs]
