"""One step of a batch of chains: evaluate the score, then update."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import or_on_torch
from ncsn_fast.backends.interface import ChainState
from ncsn_fast.backends.program import Action
from ncsn_fast.backends.self_test import check_update_alone
from ncsn_fast.compiler.operations import Plan
from ncsn_fast.models.model import Score
from ncsn_fast.runtime.captured import Work
from ncsn_fast.runtime.compiled import running_on
from ncsn_fast.runtime.precision import PrecisionPolicy, origin_of
from ncsn_fast.runtime.registry import known_module
from ncsn_fast.sampling.module_score import ModuleScore

FUNCTION_CHUNK_ELEMENTS = 2**18


@dataclass
class Stepper:
    """`replay` advances `state.x` by the step that `state.row` describes."""

    state: ChainState
    replay: Action


class Steppers(ABC):
    """Lends steppers for one score on one device."""

    choice: Choice  # the back end in use, which becomes torch if the default one fails
    chunk_size: int
    origin: float = 0  # the low end of the data's range

    @abstractmethod
    def stepper(self, batch: int, masked: bool, precision: str) -> AbstractContextManager[Stepper]:
        """`masked` steppers impose known pixels."""

    def new_policy(self) -> PrecisionPolicy:
        return PrecisionPolicy("fp32")

    def free_memory(self) -> None:  # noqa: B027
        """Drop whatever is cached."""

    def count_fallback(self, precision: str, evaluations: int) -> None:  # noqa: B027
        """Count evaluations that ran in this precision, if it is not the chosen one."""


class FusedSteppers(Steppers):
    """A compiled module, with the network and the update in one program."""

    def __init__(self, score: ModuleScore, plan: Plan, choice: Choice, levels: int) -> None:
        self.score, self.origin, self.levels = score, origin_of(plan), levels
        self.compiled = compiled = known_module(score.module).compiled_for(choice)
        with running_on(choice):
            compiled.follow(plan)
            compiled.refresh()
            self.chunk_size = compiled.chunk_size(plan)

    @property
    def choice(self) -> Choice:  # type: ignore[override]
        return self.compiled.choice

    @contextmanager
    def stepper(self, batch: int, masked: bool, precision: str) -> Iterator[Stepper]:
        plan = self.score.plan(batch)
        work = Work(plan, precision, plan.images, updates=True, masked=masked)
        examples = [torch.zeros((), device="cpu"), torch.tensor(self.levels - 1, device="cpu")]
        with self.compiled.lease(work, examples) as captured:
            assert captured.state is not None
            yield Stepper(captured.state, captured.replay)

    def new_policy(self) -> PrecisionPolicy:
        return PrecisionPolicy(self.choice.precision)

    def free_memory(self) -> None:
        self.compiled.pool.clear()

    def count_fallback(self, precision: str, evaluations: int) -> None:
        self.compiled.count_fallback(precision, evaluations)


class FunctionSteppers(Steppers):
    """Any `score(x, labels)`, called as it is. Only the update is fused."""

    def __init__(self, score: Score, choice: Choice, shape: tuple[int, ...]) -> None:
        self.score, self.choice, self.shape = score, choice, shape
        self.chunk_size = max(1, FUNCTION_CHUNK_ELEMENTS // torch.Size(shape).numel())

    @contextmanager
    def stepper(self, batch: int, masked: bool, precision: str) -> Iterator[Stepper]:
        x = torch.zeros(batch, *self.shape, dtype=torch.float32, device=self.choice.device)
        state = ChainState.blank(x, masked)
        if self.choice.backend_class.needs_self_test:
            or_on_torch(self, lambda: check_update_alone(self.choice.backend_class, state))
        langevin = self.choice.backend_class.langevin

        def step() -> None:
            score = self.score(x.clone(), state.row[0].long().repeat(batch))
            if score.shape != x.shape:
                raise ValueError(
                    f"the score has shape {list(score.shape)} for x of {list(x.shape)}"
                )
            langevin(state, score.detach().to(x).contiguous())

        yield Stepper(state, step)
