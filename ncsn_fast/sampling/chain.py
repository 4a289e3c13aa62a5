"""Run a batch of chains through a schedule, a level at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.runtime.compiled import running_on
from ncsn_fast.runtime.precision import read
from ncsn_fast.sampling.schedule import Schedule
from ncsn_fast.sampling.steppers import Stepper, Steppers

# These networks end in a norm, so a chain that runs away need never reach infinity.
RUNAWAY_FACTOR = 1000


@dataclass(frozen=True)
class StepInfo:
    """What a callback is told about the step just taken."""

    step: int  # from 0
    steps: int
    level: int
    sigma: float
    step_size: float  # what the score was multiplied by
    indices: Tensor  # which images these chains are, counted from `first`'s origin


Callback = Callable[[Tensor, StepInfo], Tensor | np.ndarray | None]


class Chain:
    def __init__(
        self,
        steppers: Steppers,
        schedule: Schedule,
        divisors: Tensor | None,
        unit: float | None,
        seed: Tensor,
        callback: Callback | None,
    ) -> None:
        """`unit` is the width of the data's range, for a network that is known to end in a norm."""
        self.steppers, self.schedule, self.seed, self.callback = steppers, schedule, seed, callback
        self.rows, self.unit = schedule.rows(divisors).to(steppers.choice.device), unit
        one_by_one = (range(number, number + 1) for number in range(len(schedule.steps)))
        self.segments = list(one_by_one if callback else schedule.levels())

    def run(
        self, x: Tensor, indices: Tensor, known: Tensor | None, advance: Callable[[int], None]
    ) -> Tensor:
        """The last state of the chains that start at x. `advance` hears how many steps are done."""
        choice, callers_grad = self.steppers.choice, torch.is_grad_enabled()
        bound = torch.finfo(torch.float32).max
        if self.unit is not None:
            bound = RUNAWAY_FACTOR * (self.unit + self.schedule.sigmas[0] + x.abs().max().item())
        policy, leased = self.steppers.new_policy(), dict[str, Stepper]()

        def is_in_range(state: Tensor) -> Tensor:
            return state.abs().max() <= bound  # false for NaN

        def attempt(x: Tensor, segment: range, precision: str) -> Tensor:
            """A repeat in a wider precision starts from the same state, and gets the same noise."""
            if precision not in leased:
                lease = self.steppers.stepper(len(x), known is not None, precision)
                leased[precision] = self._ready(leases.enter_context(lease), indices, known)
            return self._take_steps(leased[precision], x, segment, advance)

        with running_on(choice), ExitStack() as leases:
            x = x.to(choice.device)
            for segment in self.segments:
                x, precision = policy.run(
                    x, self.steppers.origin, partial(attempt, x, segment), is_in_range
                )
                if read(is_in_range(x)) != [True]:
                    raise FloatingPointError(self._divergence(segment))
                self.steppers.count_fallback(precision, len(x) * len(segment))
                if self.callback:
                    with torch.set_grad_enabled(callers_grad):
                        changed = self._call_back(self.callback, x.clone(), segment[0], indices)
                    x.copy_(changed)
            return x

    def _ready(self, stepper: Stepper, indices: Tensor, known: Tensor | None) -> Stepper:
        stepper.state.seed.copy_(self.seed)
        stepper.state.indices.copy_(indices)
        if stepper.state.known is not None and known is not None:
            stepper.state.known.copy_(known)
        return stepper

    def _take_steps(
        self, stepper: Stepper, x: Tensor, segment: range, advance: Callable[[int], None]
    ) -> Tensor:
        stepper.state.x.copy_(x)
        for number in segment:
            stepper.state.row.copy_(self.rows[number])
            stepper.replay()
            advance(number + 1)
        return stepper.state.x.clone()

    def _call_back(self, callback: Callback, x: Tensor, number: int, indices: Tensor) -> Tensor:
        schedule, step = self.schedule, self.schedule.steps[number]
        sigma = schedule.sigmas[step.level]
        info = StepInfo(number, len(schedule.steps), step.level, sigma, step.step_size, indices)
        changed = callback(x, info)
        if not getattr(changed, "ndim", 0):  # None, or whatever a logging call happened to return
            return x
        if not isinstance(changed, Tensor):
            changed = torch.from_numpy(np.array(changed, order="C"))
        if changed.shape != x.shape:
            raise ValueError(
                f"the callback returned {list(changed.shape)} for x of {list(x.shape)}"
            )
        return changed

    def _divergence(self, segment: range) -> str:
        level = self.schedule.steps[segment[0]].level
        return (
            f"the chain diverged at level {level} (sigma {self.schedule.sigmas[level]:.4g}): "
            "try a smaller step_size"
        )
