"""The chains that each family was published with. `sigmas` descend."""

import math
from collections.abc import Sequence

from ncsn_fast.models.settings import LAST_TIME
from ncsn_fast.sampling.schedule import Step


def annealed_langevin(
    sigmas: Sequence[float], steps_per_level: int, step_size: float
) -> list[Step]:
    """Song & Ermon's chain, with the released code's step: twice that printed in the 2019 paper."""
    steps = []
    for level, sigma in enumerate(sigmas):
        size = step_size * (sigma / sigmas[-1]) ** 2
        steps += [Step(sigma, size, math.sqrt(2 * size), level=level)] * steps_per_level
    return steps


def denoising(sigmas: Sequence[float]) -> Step:
    """Tweedie's formula at the lowest level."""
    return Step(sigmas[-1], sigmas[-1] ** 2, level=len(sigmas) - 1)


def predictor_corrector(
    sigmas: Sequence[float], snr: float, corrections: int, is_continuous: bool
) -> list[Step]:
    """At each level, Langevin corrections and then a reverse-diffusion step (arXiv:2011.13456).

    A continuous network is given the sigmas of times that run from 1 to LAST_TIME, and not to 0.
    """
    steps = []
    for level, (sigma, following) in enumerate(zip(sigmas, [*sigmas[1:], 0], strict=True)):
        lateness = is_continuous * LAST_TIME * level / max(1, len(sigmas) - 1)
        told, size = sigma * (sigmas[0] / sigmas[-1]) ** lateness, sigma**2 - following**2
        steps += [Step(told, 2 * snr**2, 2 * snr, adapts=True)] * corrections
        steps.append(Step(told, size, math.sqrt(size) if following else 0.0))
    return steps


def ancestral(sigmas: Sequence[float], variance: str, half_range: float) -> list[Step]:
    """DDPM's steps (arXiv:2006.11239), on its state divided by sqrt(alpha-bar).

    The "small" variance is the posterior's. The "large" one is beta, for data in [-1, 1].
    """
    steps = []
    for sigma, following in zip(sigmas, [*sigmas[1:], 0], strict=True):
        keep = (following / sigma) ** 2
        if variance == "large" and following:
            share = (half_range**2 + following**2) / (half_range**2 + sigma**2)
        else:
            share = keep
        noise = math.sqrt(share * (sigma**2 - following**2))
        steps.append(Step(sigma, noise=noise, keep=keep, denoised=(1 - keep,)))
    return steps
