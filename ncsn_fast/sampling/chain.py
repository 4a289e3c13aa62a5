"""Run a batch of chains through a schedule, a level at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.backends.interface import Row, UpdateKind
from ncsn_fast.runtime.compiled import running_on
from ncsn_fast.runtime.precision import read
from ncsn_fast.sampling.schedule import Schedule
from ncsn_fast.sampling.steppers import Stepper, Steppers

# A chain has diverged once its state is this many times its expected size. Our networks end in a
# norm, so a diverging chain may never reach infinity.
RUNAWAY_FACTOR = 1000


@dataclass(frozen=True)
class StepInfo:
    """What a callback is told about the step just taken.

    Attributes:
        step: The step's number, from 0.
        steps: The number of steps in the chain.
        level: The index of the noise level that is nearest to `sigma`.
        sigma: The noise level at which the score was evaluated.
        step_size: What the score was multiplied by. It is `[N, 1, 1, 1]` if the step adapts.
        indices: The index of each of the batch's images, as `first` counts them.
        score: The score of the state before the step.
        denoised: The estimate of the clean image from that state, unclamped.
    """

    step: int
    steps: int
    level: int
    sigma: float
    step_size: float | Tensor
    indices: Tensor
    score: Tensor
    denoised: Tensor


Callback = Callable[[Tensor, StepInfo], Tensor | np.ndarray | None]


class State(NamedTuple):
    """What a batch of chains takes from one step to the next."""

    x: Tensor
    history: Tensor | None  # as in `ChainState`


class Chain:
    def __init__(
        self,
        steppers: Steppers,
        schedule: Schedule,
        levels: Tensor,
        rows: Tensor,
        unit: float | None,
        seed: Tensor,
        callback: Callback | None,
    ) -> None:
        """Prepare to run `schedule`, whose `levels` and `rows` were computed for this network.

        `unit` is the width of the data's range, for a network that is known to end in a norm. With
        None, only a state that is not finite counts as diverged.
        """
        self.steppers, self.schedule, self.seed, self.callback = steppers, schedule, seed, callback
        self.levels, self.rows, self.unit = levels, rows.to(steppers.choice.device), unit
        self.is_extended = not all(step.is_langevins for step in schedule.steps)
        one_by_one = (range(number, number + 1) for number in range(len(schedule.steps)))
        self.segments = list(one_by_one if callback else schedule.runs())

    def run(
        self, x: Tensor, indices: Tensor, known: Tensor | None, advance: Callable[[int], None]
    ) -> Tensor:
        """Run the chains from x, and return their last state.

        `advance` is called with the number of steps done so far.
        """
        choice, callers_grad = self.steppers.choice, torch.is_grad_enabled()
        bound = torch.finfo(torch.float32).max
        if self.unit is not None:
            top = max(step.sigma for step in self.schedule.steps)
            bound = RUNAWAY_FACTOR * (self.unit + top + x.abs().max().item())
        policy, leased = self.steppers.new_policy(), dict[str, Stepper]()
        kind = UpdateKind(masked=known is not None, extended=self.is_extended)

        def is_in_range(state: State) -> Tensor:
            return state.x.abs().max() <= bound  # false for NaN

        def attempt(before: State, segment: range, precision: str) -> State:
            """Take the segment's steps in this precision.

            A repeat in a wider precision starts from the same state, and gets the same noise.
            """
            if precision not in leased:
                lease = self.steppers.stepper(len(x), kind, precision)
                leased[precision] = self._ready(leases.enter_context(lease), indices, known)
            return self._take_steps(leased[precision], before, segment, advance)

        with running_on(choice), ExitStack() as leases:
            state = State(x.to(choice.device), None)
            for segment in self.segments:
                before = state
                state, precision = policy.run(
                    before.x, self.steppers.origin, partial(attempt, before, segment), is_in_range
                )
                if read(is_in_range(state)) != [True]:
                    raise FloatingPointError(self._divergence(segment[0]))
                self.steppers.count_fallback(precision, len(x) * len(segment))
                if self.callback:
                    info = self._info(segment[0], before.x, leased[precision], indices)
                    with torch.set_grad_enabled(callers_grad):
                        changed = _call_back(self.callback, state.x.clone(), info)
                    state.x.copy_(changed)
            return state.x

    def _ready(self, stepper: Stepper, indices: Tensor, known: Tensor | None) -> Stepper:
        stepper.state.seed.copy_(self.seed)
        stepper.state.indices.copy_(indices)
        if stepper.state.known is not None and known is not None:
            stepper.state.known.copy_(known)
        return stepper

    def _take_steps(
        self, stepper: Stepper, before: State, segment: range, advance: Callable[[int], None]
    ) -> State:
        x, history = stepper.state.x.copy_(before.x), stepper.state.history
        if history is not None:
            history.zero_() if before.history is None else history.copy_(before.history)
        for number in segment:
            stepper.state.row.copy_(self.rows[number])
            stepper.replay()
            advance(number + 1)
        return State(x.clone(), None if history is None else history.clone())

    def _info(self, number: int, before: Tensor, stepper: Stepper, indices: Tensor) -> StepInfo:
        step, step_size = self.schedule.steps[number], None
        to_score = Row._make(self.rows[number]).to_denoised / step.sigma**2
        if step.adapts and (ratios := stepper.state.ratios) is not None:
            step_size = step.step_size * (ratios.view(-1, *[1] * (before.ndim - 1)) / to_score) ** 2
        score = to_score * stepper.output
        return StepInfo(
            step=number,
            steps=len(self.schedule.steps),
            level=int(self.levels[number]),
            sigma=step.sigma,
            step_size=step.step_size if step_size is None else step_size,
            indices=indices,
            score=score,
            denoised=before + step.sigma**2 * score,
        )

    def _divergence(self, number: int) -> str:
        step = self.schedule.steps[number]
        advice = ": try a smaller step_size" * (not self.is_extended)
        return f"the chain diverged at level {self.levels[number]} (sigma {step.sigma:.4g}){advice}"


def _call_back(callback: Callback, x: Tensor, info: StepInfo) -> Tensor:
    changed = callback(x, info)
    if not getattr(changed, "ndim", 0):  # None, or whatever a logging call happened to return
        return x
    if not isinstance(changed, Tensor):
        changed = torch.from_numpy(np.array(changed, order="C"))
    if changed.shape != x.shape:
        raise ValueError(f"the callback returned {list(changed.shape)} for x of {list(x.shape)}")
    return changed
