"""The methods of the score-matching papers, for any module or function.

`score(x)` maps a batch [N, ...] to its scores. Each loss is a mean over the batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ncsn_fast.models.model import Score

Field = Callable[[Tensor], Tensor]


def exact_loss(score: Field, x: Tensor) -> Tensor:
    """The score-matching loss `tr(ds/dx) + |s|^2 / 2` (Hyvarinen 2005).

    It takes one backward pass for each dimension.

    Args:
        score: A function from a batch `[N, ...]` to its scores.
        x: A batch of data.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        s = score(x).reshape(len(x), -1)
        diagonal = [_gradient(s[:, i], x).reshape(s.shape)[:, i] for i in range(s.shape[1])]
        return (torch.stack(diagonal).sum(0) + 0.5 * _dot(s, s)).mean()


def sliced_loss(
    score: Field, x: Tensor, *, variance_reduction: bool = True, directions: Tensor | None = None
) -> Tensor:
    """The sliced loss `v'(ds/dx)v + (v's)^2 / 2`, for a random direction v (arXiv:1905.07088).

    Args:
        score: A function from a batch `[N, ...]` to its scores.
        x: A batch of data.
        variance_reduction: Whether to replace the last term by its expectation, `|s|^2 / 2`.
        directions: The v to use, in place of a new normal draw.
    """
    v = torch.randn_like(x) if directions is None else directions
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        s = score(x)
        along = _dot(v, s)
        size = _dot(s, s) if variance_reduction else along.square()
        return (_dot(v, _gradient(along, x)) + 0.5 * size).mean()


def denoising_loss(
    score: Field, x: Tensor, sigma: float | Tensor, *, noise: Tensor | None = None
) -> Tensor:
    """The denoising loss `|sigma * s(x + sigma * z) + z|^2 / 2` (Vincent 2011, times sigma^2).

    Args:
        score: A function from a batch `[N, ...]` to its scores.
        x: A batch of data.
        sigma: The noise's standard deviation, or one for each sample.
        noise: The z to use, in place of a new draw.
    """
    z, sigma = torch.randn_like(x) if noise is None else noise, _per_sample(sigma, x)
    error = sigma * score(x + sigma * z) + z
    return 0.5 * _dot(error, error).mean()


def ladder_loss(
    score: Score,
    x: Tensor,
    sigmas: Tensor,
    *,
    labels: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """NCSN's loss: the denoising loss at one random noise level for each sample.

    Args:
        score: A function `score(x, labels)`, where a label is the index of a noise level.
        x: A batch of data.
        sigmas: The noise levels.
        labels: The levels to use, in place of random ones.
        noise: The z to use, in place of a new draw.
    """
    chosen = torch.randint(len(sigmas), [len(x)], device=x.device) if labels is None else labels
    return denoising_loss(lambda y: score(y, chosen), x, sigmas[chosen], noise=noise)


def energy_score(energy: Field) -> Field:
    """Make the score function `-dE/dx` of an energy-based model.

    Args:
        energy: A function from a batch to one energy for each sample.
    """

    def score(x: Tensor) -> Tensor:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return -_gradient(energy(x), x, differentiable)

    return score


def tweedie_denoise(score: Field, y: Tensor, sigma: float | Tensor) -> Tensor:
    """Estimate x from `y = x + sigma * z`, as `E[x | y] = y + sigma^2 s(y)`.

    Args:
        score: The score function of the noisy data.
        y: A batch of noisy data.
        sigma: The noise's standard deviation, or one for each sample.
    """
    return y + _per_sample(sigma, y) ** 2 * score(y)


@torch.no_grad()
def langevin_dynamics(score: Field, x: Tensor, steps: int, step_size: float) -> Tensor:
    """Repeat `x += step_size * s(x) + sqrt(2 * step_size) * z`, and return the last state.

    Args:
        score: A function from a batch `[N, ...]` to its scores.
        x: The first state.
        steps: The number of steps.
        step_size: Their size.
    """
    for _ in range(steps):
        x = x + step_size * score(x) + math.sqrt(2 * step_size) * torch.randn_like(x)
    return x


def _gradient(values: Tensor, x: Tensor, differentiable: bool = True) -> Tensor:
    return torch.autograd.grad(values.sum(), x, create_graph=differentiable)[0]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).reshape(len(a), -1).sum(1)


def _per_sample(sigma: float | Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(sigma, dtype=x.dtype, device=x.device).reshape(-1, *[1] * (x.ndim - 1))
