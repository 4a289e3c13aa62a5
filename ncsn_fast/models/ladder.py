"""Chooses noise levels and a step size for a data set, as in NCSNv2 (arXiv:2006.09011).

A "ladder" is a model's noise levels: its sigmas, from the largest to the smallest.
"""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.models.settings import SamplingSettings, geometric_ladder, same_ladder

LOWEST_SIGMA = 0.01
STEPS_PER_LEVEL = 5
# The paper says "about 0.5"; this value gives the noise levels of all five released models.
LEVEL_OVERLAP = 0.567


def largest_distance(images: Tensor) -> float:
    """Return the largest Euclidean distance between two images, the paper's top sigma."""
    points = images.flatten(1)
    points = points - points.mean(0)
    return max(torch.cdist(part, points).max().item() for part in points.split(1024))


def choose_ladder(top_sigma: float, values: int) -> Tensor:
    """Return geometric noise levels from `top_sigma` down to LOWEST_SIGMA.

    In an image of `values` numbers, the norm of the noise lies in a narrow band at each level.
    Bisection finds the ratio of levels at which neighbouring bands overlap by LEVEL_OVERLAP.
    """
    low, high, cdf = 1.0, 10.0, NormalDist().cdf
    for _ in range(60):
        ratio = (low + high) / 2
        gap = math.sqrt(2 * values) * (ratio - 1)
        overlap = cdf(gap + 3 * ratio) - cdf(gap - 3 * ratio)
        low, high = (ratio, high) if overlap > LEVEL_OVERLAP else (low, ratio)
    levels = int(math.log(top_sigma / LOWEST_SIGMA) / math.log(ratio)) + 1
    return geometric_ladder(top_sigma, LOWEST_SIGMA, max(2, levels))


def choose_step_size(sigmas: Tensor, steps_per_level: int) -> float:
    """Return the Langevin step size that brings the chain's variance closest to sigma^2.

    The variance is that after `steps_per_level` steps at a level, if the data is a single point.
    """
    top, bottom = sigmas[0].item(), sigmas[-1].item()
    ratio = (top / bottom) ** (1 / max(1, len(sigmas) - 1))
    e = np.geomspace(1e-4, 1, 20_000)  # candidates for step_size / bottom^2
    limit = 2 / (2 - e)
    variance = (1 - e) ** (2 * steps_per_level) * (ratio**2 - limit) + limit
    return float(f"{e[np.abs(variance - 1).argmin()] * bottom**2:.3g}")


def step_size_for_new_ladder(
    settings: SamplingSettings, old: Tensor, new: Tensor, conditional: bool
) -> float | None:
    """The step size to use with `new` noise levels, in place of one that was meant for `old`."""
    if settings.step_size is None or same_ladder(old[-len(new) :], new):
        return settings.step_size
    # The paper's rule is for NCSNv2 with two levels or more. Otherwise step / sigma^2 is kept.
    if conditional or len(new) == 1:
        return settings.step_size * (new[-1] / old[-1]).item() ** 2
    return choose_step_size(new, settings.steps_per_level or STEPS_PER_LEVEL)
