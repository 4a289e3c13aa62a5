"""A sampling method as a value: a table with one row for each evaluation of the network."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import whole_number
from ncsn_fast.backends.interface import HISTORY, Row
from ncsn_fast.limits import MOST_EVALUATIONS
from ncsn_fast.models.settings import SIGMA_TOLERANCE


class Step(NamedTuple):
    """One evaluation of the score, and the update that follows it.

    With z as new standard normal noise, and `D = x + sigma^2 * score` as the denoised image:

        x = keep * x + step_size * score + noise * z + carry * (the last step's z)
            + denoised[0] * D + denoised[1] * (the last step's D) + ...

    Attributes:
        sigma: The noise level at which the score is evaluated.
        step_size: The weight of the score.
        noise: The weight of this step's noise.
        carry: The weight of the last step's noise.
        keep: The weight of the state.
        denoised: The weights of up to three denoised images, the latest first.
        adapts: Whether each image's `noise` is multiplied by `|z| / |score|`, and its `step_size`
            by the square of that, as in the predictor-corrector sampler.
        level: The index of `sigma` among the noise levels, in case two of them are equal.
    """

    sigma: float
    step_size: float = 0.0
    noise: float = 0.0
    carry: float = 0.0
    keep: float = 1.0
    denoised: tuple[float, ...] = ()
    adapts: bool = False
    level: int | None = None

    @property
    def is_langevins(self) -> bool:
        """Whether it is a plain Langevin step, which does not need the extended update."""
        return self.keep == 1 and not self.denoised and not self.adapts


class Start(NamedTuple):
    """A chain's first state, `mean + deviation * z`, with z as standard normal noise.

    Attributes:
        mean: A number, or None for the images in `sample`'s `init`.
        deviation: The noise's standard deviation.
    """

    mean: float | None
    deviation: float


@dataclass(frozen=True)
class Schedule:
    """The steps of a chain, for `sample(schedule=)`. `make_schedule` gives the built-in ones.

    It is immutable, so change it with `dataclasses.replace`.

    Attributes:
        steps: One for each evaluation of the network.
        start: The first state. None stands for uniform noise in the data's range.
        clip: The range `(low, high)` that each denoised image is clamped to.
        sigmas: The noise levels that the steps' levels index, if they are not the model's.
    """

    steps: Sequence[Step]
    start: Start | None = None
    clip: tuple[float, float] | None = None
    sigmas: Sequence[float] | None = None

    def __post_init__(self) -> None:
        steps = tuple(self.steps)
        whole_number("the number of steps", len(steps), 1, MOST_EVALUATIONS + 1)
        checked = {key: _checked(step) for key, step in {id(s): s for s in steps}.items()}
        vars(self).update(
            steps=tuple(checked[id(step)] for step in steps),
            start=None if self.start is None else Start(*self.start),
            clip=None if self.clip is None else tuple(map(float, self.clip)),
        )
        if self.clip and not self.clip[0] < self.clip[1]:
            raise ValueError(f"clip is a range (low, high), not {self.clip}")
        if self.clip and not any(step.denoised for step in checked.values()):
            raise ValueError("clip applies to denoised images, which none of these steps weighs")

    def __repr__(self) -> str:
        span = f"sigma {self.steps[0].sigma:.4g} to {self.steps[-1].sigma:.4g}"
        return (
            f"Schedule({len(self.steps)} steps from {span}, start={self.start}, clip={self.clip})"
        )

    def runs(self) -> Iterator[range]:
        """The runs of steps that share a sigma."""
        for _, run in groupby(range(len(self.steps)), lambda number: self.steps[number].sigma):
            numbers = list(run)
            yield range(numbers[0], numbers[-1] + 1)

    def levels(self, ladder: Tensor, must_match: bool) -> Tensor:
        """Each step's index among the noise levels, which is that of the nearest sigma."""
        sigmas, logs = self._column("sigma").log(), ladder.double().log()
        nearest = nearest_levels(sigmas, logs)
        own = nearest.new_tensor([step.level or 0 for step in self.steps]).clamp(0, len(logs) - 1)
        # A step's own level only tells apart levels of the same sigma.
        levels = own.where((logs[own] - logs[nearest]).abs() < 1e-9, nearest)
        if must_match and (apart := (logs[levels] - sigmas).abs() > SIGMA_TOLERANCE).any():
            raise ValueError(
                f"the schedule has sigma {sigmas[apart][0].exp():.4g}, which is none of the "
                "model's noise levels: this network takes a level's index, so pass sigmas= too"
            )
        return levels

    def rows(self, labels: Tensor | None, divisors: Tensor | float) -> Tensor:
        """Build the update's table, float32 [steps, the fields of `Row`].

        The score is the network's output divided by `divisors`. The network's second argument is
        each step's label, or its sigma if `labels` is None.
        """
        names = "sigma", "step_size", "noise", "carry", "keep", "adapts"
        sigma, step_size, noise, carry, keep, adapts = map(self._column, names)
        scale = divisors**adapts  # |z| / |score| over |z| / |output|
        weights = sigma.new_tensor(
            [(*s.denoised, *[0] * (1 + HISTORY))[: 1 + HISTORY] for s in self.steps]
        )
        columns = (
            sigma if labels is None else labels,
            torch.ones_like(sigma).cumsum(0),
            *(step_size / divisors * scale**2, noise * scale, carry),
            torch.cat([sigma[1:], sigma[-1:]]),
            *(keep, adapts, sigma**2 / divisors),
            *(torch.full_like(sigma, end) for end in self.clip or (-math.inf, math.inf)),
            *weights.T,
        )
        return torch.stack(Row(*columns), dim=1).float()  # type: ignore[arg-type]

    def _column(self, name: str) -> Tensor:
        values = [getattr(step, name) for step in self.steps]
        return torch.tensor(values, dtype=torch.float64, device="cpu")


def nearest_levels(log_sigmas: Tensor, log_ladder: Tensor) -> Tensor:
    """For each log(sigma), the index of the nearest noise level. The levels must descend."""
    return torch.bucketize(-log_sigmas, -(log_ladder[1:] + log_ladder[:-1]) / 2)


def _checked(step: Step) -> Step:
    if not isinstance(step, Step):
        raise TypeError(f"a schedule's steps are Step values, not {type(step).__name__}")
    step = step._replace(denoised=tuple(np.ravel(step.denoised).tolist()))
    if not (step.sigma > 0 and all(map(math.isfinite, (*step[:5], *step.denoised)))):
        raise ValueError(f"a step needs a positive sigma and finite numbers, not {step}")
    if len(step.denoised) > 1 + HISTORY:
        raise ValueError(f"a step can weigh {1 + HISTORY} denoised images at most")
    return step
