"""One step of a batch of chains: evaluate the score, then update."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import or_on_torch
from ncsn_fast.backends.interface import ChainState, UpdateKind
from ncsn_fast.backends.program import Action
from ncsn_fast.backends.self_test import check_update_alone
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.models.model import Score
from ncsn_fast.models.score_graph import label_type
from ncsn_fast.runtime.captured import Work
from ncsn_fast.runtime.compiled import running_on
from ncsn_fast.runtime.precision import PrecisionPolicy, origin_of
from ncsn_fast.runtime.registry import known_module
from ncsn_fast.sampling.module_score import ModuleScore

FUNCTION_CHUNK_ELEMENTS = 2**18


@dataclass
class Stepper:
    """A batch's state with its step. `replay` advances `state.x` as `state.row` describes."""

    state: ChainState
    output: Tensor  # the network's output in the last step
    replay: Action


class Steppers(ABC):
    """Lends steppers for one score on one device."""

    choice: Choice  # the back end in use, which becomes torch if the default one fails
    chunk_size: int
    origin: float = 0  # the low end of the data's range

    @abstractmethod
    def stepper(
        self, batch: int, kind: UpdateKind, precision: str
    ) -> AbstractContextManager[Stepper]:
        """Lend a stepper that no other chain is using."""

    def new_policy(self) -> PrecisionPolicy:
        return PrecisionPolicy("fp32")

    def free_memory(self) -> None:  # noqa: B027
        """Drop whatever is cached."""

    def count_fallback(self, precision: str, evaluations: int) -> None:  # noqa: B027
        """Count evaluations that ran in this precision, if it is not the chosen one."""


class FusedSteppers(Steppers):
    """Steppers for a compiled module, with the network and the update in one program."""

    def __init__(self, score: ModuleScore, plan: Plan, choice: Choice, label: float) -> None:
        """Pack the weights. `label` is any valid label, for the run that precedes a capture."""
        self.score, self.origin, self.label = score, origin_of(plan), label
        self.compiled = compiled = known_module(score.module).compiled_for(choice)
        with running_on(choice):
            compiled.follow(plan)
            compiled.refresh()
            self.chunk_size = compiled.chunk_size(plan)

    @property
    def choice(self) -> Choice:  # type: ignore[override]
        return self.compiled.choice

    @contextmanager
    def stepper(self, batch: int, kind: UpdateKind, precision: str) -> Iterator[Stepper]:
        plan = self.score.plan(batch)
        work = Work(plan, precision, plan.images, kind)
        examples = [torch.zeros((), device="cpu"), torch.tensor(self.label, device="cpu")]
        with self.compiled.lease(work, examples) as captured:
            assert captured.state is not None
            yield Stepper(captured.state, captured.program.outputs[0], captured.replay)

    def new_policy(self) -> PrecisionPolicy:
        return PrecisionPolicy(self.choice.precision)

    def free_memory(self) -> None:
        self.compiled.pool.clear()

    def count_fallback(self, precision: str, evaluations: int) -> None:
        self.compiled.count_fallback(precision, evaluations)


class FunctionSteppers(Steppers):
    """Steppers for any `score(x, labels)`, which is called as it is. Only the update is fused."""

    def __init__(self, score: Score, choice: Choice, shape: tuple[int, ...]) -> None:
        self.score, self.choice, self.shape = score, choice, shape
        self.chunk_size = max(1, FUNCTION_CHUNK_ELEMENTS // torch.Size(shape).numel())

    @contextmanager
    def stepper(self, batch: int, kind: UpdateKind, precision: str) -> Iterator[Stepper]:
        x = torch.zeros(batch, *self.shape, dtype=torch.float32, device=self.choice.device)
        state, output = ChainState.blank(x, kind), torch.zeros_like(x)
        if self.choice.backend_class.needs_self_test:
            or_on_torch(self, lambda: check_update_alone(self.choice.backend_class, state))
        langevin = self.choice.backend_class.langevin

        def step() -> None:
            score = self.score(x.clone(), state.row[0].to(label_type(self.score)).repeat(batch))
            if score.shape != x.shape:
                raise ValueError(
                    f"the score has shape {list(score.shape)} for x of {list(x.shape)}"
                )
            langevin(state, output.copy_(score.detach()))

        yield Stepper(state, output, step)
