"""Gradients for a compiled call: the forward stays fast, and the backward recomputes the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.recording.graph import Evaluator
from ncsn_fast.recording.record import Graph


class WithGradients(torch.autograd.Function):
    """`tensors` are the graph's inputs and then its weights."""

    @staticmethod
    def forward(
        ctx: Any, graph: Graph, run: Callable[[], list[Tensor]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        # The caller may go on to change a buffer, and one made in inference mode cannot be saved.
        ctx.save_for_backward(*(t if t.requires_grad else _unchanging(t) for t in tensors))
        nodes = zip((*graph.inputs, *graph.weights), tensors, strict=True)
        trained, outputs = {node for node, tensor in nodes if tensor.requires_grad}, run()
        pairs = zip(outputs, graph.gradient_sources, strict=True)
        ctx.mark_non_differentiable(*(y for y, sources in pairs if trained.isdisjoint(sources)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        graph: Graph = ctx.graph
        differentiable = torch.is_grad_enabled()  # the caller asked for create_graph
        needed = ctx.needs_input_grad[2:]
        with torch.enable_grad(), torch.autocast(graph.device.type, enabled=False):
            # Aliases make these partial derivatives, even where x came from the same weights.
            aliases = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            evaluate = Evaluator(graph.outputs, [*graph.inputs, *graph.weights])
            outputs = evaluate([tensor.to(graph.device) for tensor in aliases])
            pairs = [
                (y, g)
                for y, g in zip(outputs, upstream, strict=True)
                if g is not None and y.requires_grad
            ]
            if not pairs:
                return (None,) * len(ctx.needs_input_grad)
            wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need]
            ends, gradients = zip(*pairs, strict=True)
            found = iter(
                torch.autograd.grad(
                    ends, wanted, gradients, create_graph=differentiable, allow_unused=True
                )
            )
        return None, None, *(next(found) if need else None for need in needed)


def _unchanging(tensor: Tensor) -> Tensor:
    is_safe = isinstance(tensor, torch.nn.Parameter) and not tensor.is_inference()
    return tensor if is_safe else tensor.clone()
