"""Connects a compiled call to PyTorch's autograd."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.compiler.differentiate import GradientPlan, Request
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.compiler.pullback import Pullback
from ncsn_fast.recording.graph import Node
from ncsn_fast.recording.record import Graph
from ncsn_fast.runtime.compiled import CompiledModule
from ncsn_fast.runtime.evaluation import ForwardPass, run_backward, run_plan
from ncsn_fast.runtime.registry import CompiledCall


@dataclass(frozen=True)
class DifferentiableCall:
    found: CompiledCall
    graph: Graph
    plan: Plan
    compiled: CompiledModule
    frozen: bool

    @property
    def leaves(self) -> list[Node]:
        return [*self.graph.inputs, *self.graph.weights]

    def request(self, outputs: Sequence[bool], leaves: set[Node]) -> Request:
        """The request for the gradients of `leaves`, from the outputs that are marked True."""
        chosen = (
            output for output, is_used in zip(self.plan.outputs, outputs, strict=True) if is_used
        )
        return Request(tuple(chosen), frozenset(leaves))

    def fused(self, request: Request) -> GradientPlan | None:
        """The plan for these gradients, or None if the fused kernels cannot compute them."""
        choice = self.compiled.choice
        has_weights = any(leaf.is_constant for leaf in request.leaves)
        if not request.leaves or (has_weights and not choice.backend_class.has_weight_gradients):
            return None
        return self.found.gradient_plan(request, is_narrow=choice.precision != "fp32")


class WithGradients(torch.autograd.Function):
    """The autograd function of a compiled call. `tensors` are the graph's inputs, then weights.

    The forward pass cannot know which gradients will be asked for. It keeps what the last backward
    pass would have needed, or at first what the inputs' gradients need. Any other backward pass
    repeats the forward one.
    """

    @staticmethod
    def forward(ctx: Any, call: DifferentiableCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.forward_pass = call, ForwardPass()
        ctx.set_materialize_grads(False)
        # The caller may go on to change a buffer, and one made in inference mode cannot be saved.
        ctx.save_for_backward(*(t if t.requires_grad else _unchanging(t) for t in tensors))
        trained = {node for node, t in zip(call.leaves, tensors, strict=True) if t.requires_grad}
        varies = [not trained.isdisjoint(sources) for sources in call.graph.gradient_sources]

        inputs, last = trained.intersection(call.graph.inputs), call.found.last_request
        likely = last if last and last.leaves in (inputs, trained) else call.request(varies, inputs)
        fused = call.fused(likely)
        outputs = run_plan(
            call.compiled,
            fused.plan if fused else call.plan,
            list(tensors[: len(call.graph.inputs)]),
            call.frozen,
            ctx.forward_pass,
        )
        ctx.mark_non_differentiable(*(y for y, has in zip(outputs, varies, strict=True) if not has))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call: DifferentiableCall = ctx.call
        values = dict(zip(call.leaves, ctx.saved_tensors, strict=True))
        receivers = zip(call.leaves, ctx.next_functions, strict=True)
        asked = {leaf for leaf, (receiver, _) in receivers if receiver and _is_asked_for(receiver)}
        found = _gradients(call, values, asked, upstream, ctx.forward_pass)
        return None, *(
            None if (gradient := found.get(leaf)) is None else gradient.to(value.device)
            for leaf, value in values.items()
        )


def _gradients(
    call: DifferentiableCall,
    values: dict[Node, Tensor],
    asked: set[Node],
    upstream: Sequence[Tensor | None],
    forward_pass: ForwardPass,
) -> Mapping[Node, Tensor | None]:
    """Compute the gradients `asked` for, on the fused kernels if possible and else in PyTorch."""
    pairs = zip(call.graph.outputs, upstream, strict=True)
    given = {output: gradient for output, gradient in pairs if gradient is not None}
    if not asked or not given:
        return {}
    # One plan serves all subsets of the inputs, and one all subsets of the weights.
    with_weights = any(leaf.is_constant for leaf in asked)
    trained = {leaf for leaf, value in values.items() if value.requires_grad}
    leaves = {leaf for leaf in trained if with_weights or not leaf.is_constant}
    request = call.request([output in given for output in call.graph.outputs], leaves)
    create_graph, device = torch.is_grad_enabled(), call.graph.device
    fused = None if create_graph else call.fused(request)
    call.found.last_request = request if fused else None
    if fused is None:
        return _by_pytorch(given, values, asked, device, create_graph)

    inputs = [values[node] for node in call.graph.inputs]
    results = run_backward(call.compiled, fused.plan, inputs, list(given.values()), forward_pass)
    found = dict(zip(fused.targets, results, strict=True))
    if of_constants := {node: found.pop(node) for node in fused.targets if node.is_constant}:
        weights = {leaf: value for leaf, value in values.items() if leaf.is_constant}
        return found | _by_pytorch(of_constants, weights, asked, device, create_graph=False)
    return found


def _by_pytorch(
    gradients: dict[Node, Tensor],
    values: dict[Node, Tensor],
    asked: set[Node],
    device: torch.device,
    create_graph: bool,
) -> dict[Node, Tensor | None]:
    """Backpropagate `gradients` to the leaves `asked` for, by running the graph in PyTorch."""
    pullback = Pullback(list(gradients), list(values), asked)
    with torch.autocast(device.type, enabled=False):
        on_device = [value.to(device) for value in values.values()]
        found = pullback(on_device, list(gradients.values()), create_graph=create_graph)
    return dict(zip((leaf for leaf in values if leaf in asked), found, strict=True))


def _is_asked_for(receiver: Any) -> bool:
    """Whether this backward pass needs the gradient, which `needs_input_grad` does not tell."""
    try:
        return torch._C._will_engine_execute_node(receiver)
    except RuntimeError:  # raised for just those leaves that `torch.autograd.grad` was given
        return True


def _unchanging(tensor: Tensor) -> Tensor:
    """The tensor in a form that is safe to save for the backward pass.

    This is a copy, unless the tensor is a parameter that was made outside inference mode.
    """
    is_safe = isinstance(tensor, torch.nn.Parameter) and not tensor.is_inference()
    return tensor if is_safe else tensor.clone()
