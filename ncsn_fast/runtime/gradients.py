"""Gradients for the fused network: the forward stays fast, and the backward recomputes it."""

from typing import Any

import torch
from torch import Tensor

from ncsn_fast.models.model import before_scaling
from ncsn_fast.runtime.compiled import CompiledModule
from ncsn_fast.runtime.evaluation import evaluate_network


class WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        compiled: CompiledModule,
        frozen: bool,
        x: Tensor,
        labels: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.architecture, ctx.names = compiled.architecture, list(compiled.weights)
        ctx.save_for_backward(labels.clone(), x, *weights)
        return evaluate_network(compiled, x, labels, frozen)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        labels, *saved = ctx.saved_tensors
        differentiable = torch.is_grad_enabled()  # the caller asked for create_graph
        needed = [ctx.needs_input_grad[2], *ctx.needs_input_grad[4:]]
        with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
            # Aliases make these partial derivatives, even where x came from the same weights.
            inputs = [tensor.view_as(tensor) for tensor in saved]
            x, *weights = (tensor.to(upstream.device, torch.float32) for tensor in inputs)
            named = dict(zip(ctx.names, weights, strict=True))
            output = before_scaling(ctx.architecture, named, x, labels)
            wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
            found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=differentiable))
        for_x, *for_weights = (next(found) if need else None for need in needed)
        return None, None, for_x, None, *for_weights
