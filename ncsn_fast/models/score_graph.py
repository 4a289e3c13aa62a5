"""Reads from the graph of `score(x, labels)` how the network uses its noise level."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ncsn_fast.compiler.plan import Plan
from ncsn_fast.compiler.planner import make_plan
from ncsn_fast.compiler.simplify import simplify
from ncsn_fast.compiler.vectors import lookup_of
from ncsn_fast.compiler.views import view_of
from ncsn_fast.models.sigma_network import SigmaNetwork
from ncsn_fast.recording.call import Call
from ncsn_fast.recording.graph import Node, Weight, converted, ordered
from ncsn_fast.recording.record import Graph, record
from ncsn_fast.recording.shapes import aten


class ScoreGraph(NamedTuple):
    """A score network's graph, with any final division by sigma split off."""

    output: Node  # float32, before any division by `sigmas[labels]`
    divides: bool  # whether the module ends with that division
    reads_labels: bool  # whether `output` depends on the labels


def label_type(score: object) -> torch.dtype:
    """The dtype of a score's second argument: float32 for sigma, int64 for a level's index."""
    return torch.float32 if isinstance(score, SigmaNetwork) else torch.int64


def score_call(shape: Sequence[int], device: torch.device, module: object = None) -> Call:
    """Describe the call `module(x, labels)` for recording, with x of this shape.

    The call has gradients off, and its tensors take no memory.
    """
    kinds = torch.float32, label_type(module)
    x, labels = (torch.empty((), dtype=kind, device=device) for kind in kinds)
    with torch.no_grad():
        return Call(
            (x.expand(*shape), labels.expand(shape[0])), {}, in_float32=True, has_values=False
        )


def read_score_graph(graph: Graph, module: nn.Module) -> ScoreGraph:
    x, labels = graph.inputs
    if not isinstance(graph.result, Node) or graph.result.shape != x.shape:
        found = list(graph.result.shape) if isinstance(graph.result, Node) else "no single tensor"
        raise ValueError(f"the score has shape {found} for x of {list(x.shape)}")
    (output,) = simplify(graph.outputs, graph.device)
    is_quotient = output.op is aten.div.Tensor and len(output.inputs) == 2
    divides = is_quotient and output.inputs[0].shape == x.shape
    divides = divides and _is_sigma(output.inputs[1], labels, getattr(module, "sigmas", None))
    output = converted(output.inputs[0] if divides else output, torch.float32)
    return ScoreGraph(output, divides, labels in ordered([output]))


def _is_sigma(divisor: Node, labels: Node, sigmas: object) -> bool:
    """Whether `divisor` is `sigmas[labels]`, viewed as [N, 1, 1, 1]."""
    view = view_of(divisor)
    lookup = lookup_of(view.base)
    if not lookup or not view.keeps_order or divisor.shape != (*labels.shape, 1, 1, 1):
        return False
    table, index = lookup
    table = table.args[0] if table.is_a(aten.to) else table
    return index is labels and isinstance(table, Weight) and table.tensor is sigmas


def score_plan(module: nn.Module, shape: Sequence[int]) -> Plan:
    """Compile the plan that sampling runs for x of this shape, on the module's device."""
    recording = record(module, score_call(shape, next(module.parameters()).device, module))
    if (graph := recording.graph) is None:
        raise ValueError(f"the module cannot be compiled: {recording.refusal}")
    return make_plan(graph.inputs, [read_score_graph(graph, module).output], graph.device)
