"""A sampling method is a table with one row a step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    """x += step_size * score(x, level) + noise * z + carry * (the last step's z)."""

    level: int
    step_size: float
    noise: float = 0.0
    carry: float = 0.0


@dataclass(frozen=True)
class Schedule:
    sigmas: Sequence[float]
    steps: Sequence[Step]

    def levels(self) -> Iterator[range]:
        """The runs of steps that share a level."""
        for _, run in groupby(range(len(self.steps)), lambda number: self.steps[number].level):
            numbers = list(run)
            yield range(numbers[0], numbers[-1] + 1)

    def rows(self, divisors: Tensor | None) -> Tensor:
        """[steps, 6], as `ChainState.row`. Each level's drift is divided by its divisor."""
        level, drift, noise, carry = torch.tensor(self.steps, dtype=torch.float64, device="cpu").T
        sigma = drift.new_tensor(self.sigmas)[level.long()]
        if divisors is not None:
            drift = drift / divisors[level.long()]
        next_sigma = torch.cat([sigma[1:], sigma[-1:]])
        draw = torch.ones_like(level).cumsum(0)
        return torch.stack([level, draw, drift, noise, carry, next_sigma], dim=1).float()


def annealed_langevin(
    sigmas: Sequence[float], steps_per_level: int, step_size: float
) -> list[Step]:
    """Song & Ermon's chain, with the released code's step: twice that printed in the 2019 paper."""
    steps = []
    for level, sigma in enumerate(sigmas):
        size = step_size * (sigma / sigmas[-1]) ** 2
        steps += [Step(level, size, math.sqrt(2 * size))] * steps_per_level
    return steps


def denoising(sigmas: Sequence[float]) -> Step:
    """Tweedie's formula at the lowest level."""
    return Step(len(sigmas) - 1, sigmas[-1] ** 2)
