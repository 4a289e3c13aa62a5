"""Finds images that fit the measurements while staying near given images, the anchors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.sampling.measurement import Measurement

MOST_ITERATIONS = 20
TOLERANCE = 1e-2  # stop at this fraction of the gradient's initial norm
# The rms of the finite difference's step, in widths of the data's range. A linear function gets 1.
PROBE_LENGTH = 1e-2
TINY = torch.finfo(torch.float32).tiny


class Point(NamedTuple):
    """An iterate of the solver. Each tensor has a row for each image."""

    x: Tensor
    misfit: Tensor
    gradient: Tensor  # of half the loss


def fit_near(
    anchors: Tensor, measurement: Measurement, sigma: float, unit: float, least_move: float
) -> Tensor:
    """Minimises |misfit|^2 / noise^2 + |x - anchor|^2 / sigma^2 by conjugate gradients.

    The curvature along each direction comes from a finite difference, which is exact for a linear
    measurement. For any other, a step that does not help is undone, and the next is halved. Each
    image stops by itself, at the latest after a step whose rms is under `least_move`.
    """
    start, variances = anchors.flatten(1), measurement.variances
    weights = variances.repeat(len(start) // len(variances))[:, None] / sigma**2

    def point_at(x: Tensor) -> Point:
        with torch.enable_grad():
            leaf = x.view_as(anchors).detach().requires_grad_()
            misfit = measurement.misfit(leaf)
        (gradient,) = torch.autograd.grad(misfit, leaf, misfit)
        # A root or a magnitude has no finite derivative at 0.
        return Point(
            x, misfit.detach(), gradient.flatten(1).nan_to_num(0, 0, 0) + weights * (x - start)
        )

    def loss(point: Point) -> Tensor:
        return _squares(point.misfit) + weights * _squares(point.x - start)

    best, length = point_at(start), unit * (1 if measurement.is_linear else PROBE_LENGTH)
    goal, direction = TOLERANCE**2 * _squares(best.gradient), -best.gradient
    is_open, trust = goal > 0, torch.ones_like(goal)
    for _ in range(MOST_ITERATIONS):
        if not is_open.any():
            break
        probe = length * direction / direction.square().mean(1, True).sqrt().clamp(TINY)
        ahead = point_at(best.x + probe)
        curvature = _squares(ahead.misfit - best.misfit) + weights * _squares(probe)
        step = -trust * _dot(best.gradient, probe) / curvature.clamp(TINY)
        if measurement.is_linear:
            tried, helps = (
                Point(*(a + step * (b - a) for a, b in zip(best, ahead, strict=True))),
                is_open,
            )
        else:
            tried = point_at(best.x + step * probe)
            helps = is_open & (loss(tried) < loss(best))  # false for NaN

        # Polak and Ribiere's beta, the weight of the last direction.
        share = _dot(tried.gradient, tried.gradient - best.gradient) / _squares(best.gradient)
        direction = (share.clamp(0) * direction - tried.gradient).where(helps, -best.gradient)
        trust = (2 * trust).clamp(max=1).where(helps, trust / 2)
        best = Point(*(new.where(helps, old) for new, old in zip(tried, best, strict=True)))
        is_open = is_open & (_squares(best.gradient) > goal) & ~(step.abs() * length < least_move)
    return best.x.view_as(anchors)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _squares(rows: Tensor) -> Tensor:
    return _dot(rows, rows)
