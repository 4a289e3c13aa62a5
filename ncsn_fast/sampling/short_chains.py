"""Chains that cover the full chain's Langevin time in fewer, larger steps.

A step moves e times the way to the denoised image: its size is e * sigma^2. These networks cannot
correct a wrong noise level, so each step adds just the noise that leaves the next level's variance
(consistent annealed sampling, arXiv:2009.05475).
"""

import math
from collections.abc import Sequence

import numpy as np

from ncsn_fast.sampling.schedule import Step

LARGEST_STEP = 0.9
FEWEST_FAST_STEPS = 50  # by default: with fewer, samples get worse however short the full chain is
# `diagonal` is the distance between the darkest and the brightest image possible. A top sigma under
# this share of it is far below the distance between real images.
LOW_LADDER = 0.25


def starts_low(sigmas: Sequence[float], diagonal: float) -> bool:
    """Whether the top sigma is too low to hide an image, so that it must form there, as in NCSN."""
    return sigmas[0] < LOW_LADDER * diagonal


def fast_budget(is_low: bool, full_steps: int, share_of_levels: float) -> int:
    """The default number of evaluations, for a chain that runs this share of the noise levels."""
    fewest = min(full_steps, int(FEWEST_FAST_STEPS * share_of_levels))
    return max(full_steps // (5 if is_low else 10), fewest)


def short_chain(
    sigmas: Sequence[float], is_low: bool, count: int, time: float, *, shares_noise: bool
) -> list[Step]:
    """`count` steps whose e add up to `time`, as far as they can. `is_low` is `starts_low`.

    `shares_noise` uses each draw in two successive steps (Leimkuhler and Matthews), which removes
    the first-order bias of a large step.
    """
    levels = _spread(sigmas, is_low, count)
    steps: list[Step] = []
    last_noise = 0.0
    for level, following in zip(levels, [*levels[1:], levels[-1]], strict=True):
        sigma, target = sigmas[level], sigmas[following]
        e = max(min(time / count, LARGEST_STEP), 1 - target / sigma)
        lacking = max(0.0, target**2 - ((1 - e) * sigma) ** 2)
        if shares_noise:
            # lacking = 2 noise^2 + 2 noise (1 - e) last_noise, as the state holds the last draw.
            held = (1 - e) * last_noise
            last_noise = (math.sqrt(held**2 + 2 * lacking) - held) / 2
            steps.append(Step(sigma, e * sigma**2, last_noise, last_noise, level=level))
        else:
            steps.append(Step(sigma, e * sigma**2, math.sqrt(lacking), level=level))
    return steps


def _spread(sigmas: Sequence[float], is_low: bool, count: int) -> list[int]:
    """Each step's level, from the first to the last."""
    weights = np.sqrt(sigmas) if is_low else np.ones(len(sigmas))
    ends = np.cumsum(weights)
    return np.searchsorted(ends, np.linspace(0, ends[-1], count)).tolist()  # type: ignore[no-any-return]
