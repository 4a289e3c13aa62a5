"""Finds images that fit the measurements and stay near some others."""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_ITERATIONS = 20
TOLERANCE = 1e-2  # of the gradient's first size
PROBE_LENGTH = 1e-2  # rms, in widths of the data's range
TINY = torch.finfo(torch.float32).tiny


def fit_near(
    anchors: Tensor, residuals: Callable[[Tensor], Tensor], weights: Tensor, unit: float
) -> Tensor:
    """Each x that minimises |residuals(x)|^2 + weight * |x - anchor|^2, by conjugate gradients.

    The curvature along each direction comes from a finite difference, which is exact where the
    residuals are linear in x. Elsewhere a step that does not help is undone, and the next halved.
    Each image stops by itself, so none depends on the others.
    """

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            misfit = residuals(x.view_as(anchors))
            loss = (_dot(misfit, misfit) + weights[:, None] * _dot(x - start, x - start)) / 2
            (gradient,) = torch.autograd.grad(loss.sum(), x)
        # A root or a magnitude has no finite derivative at 0.
        return loss.detach(), misfit.detach(), gradient.nan_to_num(0, 0, 0)

    x = start = anchors.flatten(1)
    loss, misfit, gradient = evaluate(x)
    direction, trust, goal = (
        -gradient,
        torch.ones_like(loss),
        TOLERANCE**2 * _dot(gradient, gradient),
    )
    for _ in range(MOST_ITERATIONS):
        is_open = _dot(gradient, gradient) > goal
        if not is_open.any():
            break
        probe = direction * (
            PROBE_LENGTH * unit / direction.square().mean(1, True).sqrt().clamp(TINY)
        )
        change = residuals((x + probe).view_as(anchors)) - misfit
        curvature = _dot(change, change) + weights[:, None] * _dot(probe, probe)
        tried = x - trust * _dot(gradient, probe) / curvature.clamp(TINY) * probe
        new_loss, new_misfit, new_gradient = evaluate(tried)

        helps = is_open & (new_loss < loss)  # false for NaN
        # Polak and Ribiere's share of the last direction.
        share = (_dot(new_gradient, new_gradient - gradient) / _dot(gradient, gradient)).clamp(0)
        direction = (share * direction - new_gradient).where(helps, -gradient)
        trust = (2 * trust).clamp(max=1).where(helps, trust / 2)
        x, loss = tried.where(helps, x), new_loss.where(helps, loss)
        misfit, gradient = new_misfit.where(helps, misfit), new_gradient.where(helps, gradient)
    return x.view_as(anchors)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
