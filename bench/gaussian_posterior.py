"""`restore` against the exact posterior of a Gaussian prior: python -m bench.gaussian_posterior"""

from functools import partial

import torch
import torch.nn.functional as F

import ncsn_fast
from ncsn_fast.models.settings import geometric_ladder

SIDE, MEAN, DEVIATION, CORRELATION_LENGTH, NOISE = 8, 0.5, 0.2, 2.0, 0.05
SIGMAS = geometric_ladder(10, 0.01, 100)
PLACES = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
COVARIANCE = DEVIATION**2 * torch.exp(-torch.cdist(PLACES, PLACES) / CORRELATION_LENGTH)

shrink = partial(F.avg_pool2d, kernel_size=2)


def score(x, labels):
    noisy = COVARIANCE + SIGMAS[labels[0]] ** 2 * torch.eye(SIDE**2)
    return torch.linalg.solve(noisy, MEAN - x.flatten(1), left=False).view_as(x)


def compare_with_posterior(is_linear, samples):
    """For enlargement by 2. Both figures are in units of the posterior's own deviation."""
    torch.manual_seed(0)
    matrix = shrink(torch.eye(SIDE**2).view(-1, 1, SIDE, SIDE)).flatten(1).T
    truth = MEAN + torch.linalg.cholesky(COVARIANCE) @ torch.randn(SIDE**2)
    measured = matrix @ truth + NOISE * torch.randn(len(matrix))
    covariance = (COVARIANCE.inverse() + matrix.T @ matrix / NOISE**2).inverse()
    mean = MEAN + covariance @ matrix.T @ (measured - MEAN) / NOISE**2

    def forward(x):
        """A clamp that no likely image reaches makes it non-linear, with the same posterior."""
        return shrink(x if is_linear else x.clamp(-1, 2)).flatten(1)

    options = {"noise": NOISE, "samples": samples, "sigmas": SIGMAS, "shape": (1, SIDE, SIDE)}
    drawn = ncsn_fast.restore(score, measured[None], forward, seed=0, **options).flatten(1)
    size = covariance.trace().sqrt()
    return {
        "error of the mean": ((drawn.mean(0) - mean).norm() / size).item(),
        "spread": (drawn.var(0).sum().sqrt() / size).item(),
    }


if __name__ == "__main__":
    for is_linear in (True, False):
        print("linear" if is_linear else "non-linear", compare_with_posterior(is_linear, 2000))
