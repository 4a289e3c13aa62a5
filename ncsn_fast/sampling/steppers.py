"""One step of a batch of chains: evaluate the score, then update."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import after_failure
from ncsn_fast.backends.interface import Action, Backend, ChainState
from ncsn_fast.backends.self_test import check_update_alone
from ncsn_fast.compiler.operations import Plan
from ncsn_fast.models.model import Score
from ncsn_fast.runtime.engine import adopt, plain_mode

FUNCTION_CHUNK_ELEMENTS = 2**18


@dataclass
class Stepper:
    """`replay` advances `state.x` by the step that `state.row` describes."""

    state: ChainState
    replay: Action


class Steppers(ABC):
    """Lends steppers for one score on one device."""

    chunk_size: int
    divide_by_sigma = False  # whether the output has still to be divided

    @property
    @abstractmethod
    def choice(self) -> Choice:
        """The back end in use, which becomes torch if the default one fails."""

    @abstractmethod
    def stepper(self, batch: int, masked: bool, precision: str) -> AbstractContextManager[Stepper]:
        """`masked` steppers impose known pixels."""

    def free_memory(self) -> None:  # noqa: B027
        """Drop whatever is cached."""

    def count_fallback(self, precision: str, images: int) -> None:  # noqa: B027
        """Note evaluations that ran in a wider precision than the chosen one."""


class FusedStepper(Stepper):
    """Owns a program, the chain's state and the graph that replays both."""

    def __init__(self, backend: Backend, plan: Plan, batch: int, masked: bool) -> None:
        self.program = program = backend.program(plan, batch)
        state = ChainState.blank(program.x, masked)
        label = state.row[0]

        def step() -> None:
            program.labels.copy_(label)
            program.run()
            backend.langevin(state, program.output)

        super().__init__(state, backend.capture(step))


class FusedSteppers(Steppers):
    """NCSN or NCSNv2 on the fused engine."""

    def __init__(
        self, module: nn.Module, choice: Choice, shape: tuple[int, ...], divide_by_sigma: bool
    ) -> None:
        self.module = module  # the engine holds its module weakly
        self.engine = engine = adopt(module).engine(module, choice)
        self.plan = engine.plan(shape)
        self.divide_by_sigma = divide_by_sigma
        with plain_mode(choice.device):
            engine.refresh(thorough=True)
            self.chunk_size = engine.backend(self.plan, choice.precision).chunk_size(self.plan)

    @property
    def choice(self) -> Choice:
        return self.engine.choice

    def stepper(self, batch: int, masked: bool, precision: str) -> AbstractContextManager[Stepper]:
        make = partial(FusedStepper, plan=self.plan, batch=batch, masked=masked)
        key = (FusedStepper, batch, *self.plan.input, masked, precision)
        return self.engine.pool.lease(key, lambda: self.engine.build(self.plan, precision, make))

    def free_memory(self) -> None:
        self.engine.pool.clear()

    def count_fallback(self, precision: str, images: int) -> None:
        self.engine.count_fallback(precision, images)


class FunctionSteppers(Steppers):
    """Any `score(x, labels)`, called as it is. Only the update is fused."""

    def __init__(self, score: Score, choice: Choice, shape: tuple[int, ...]) -> None:
        self.score, self._choice, self.shape = score, choice, shape
        self.chunk_size = max(1, FUNCTION_CHUNK_ELEMENTS // torch.Size(shape).numel())

    @property
    def choice(self) -> Choice:
        return self._choice

    @contextmanager
    def stepper(self, batch: int, masked: bool, precision: str) -> Iterator[Stepper]:
        x = torch.zeros(batch, *self.shape, dtype=torch.float32, device=self.choice.device)
        state = ChainState.blank(x, masked)
        if self.choice.backend_class.needs_self_test:
            try:
                check_update_alone(self.choice.backend_class, state)
            except Exception as error:
                self._choice = after_failure(self.choice, error)
        langevin = self.choice.backend_class.langevin

        def step() -> None:
            score = self.score(x.clone(), state.row[0].long().repeat(batch))
            if score.shape != x.shape:
                raise ValueError(
                    f"the score has shape {list(score.shape)} for x of {list(x.shape)}"
                )
            langevin(state, score.detach().to(x).contiguous())

        yield Stepper(state, step)
