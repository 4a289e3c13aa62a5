"""A module compiled for one back end. It lives, and stays warm, as long as the module does."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import after_failure, explaining_lost_context
from ncsn_fast.backends.interface import Backend
from ncsn_fast.backends.self_test import build_and_test
from ncsn_fast.compiler.fuse import make_plan
from ncsn_fast.compiler.operations import Plan
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.recognise import check_finite
from ncsn_fast.runtime.captured import CapturedProgram, Work
from ncsn_fast.runtime.changes import ValueWatch
from ncsn_fast.runtime.pool import Pool
from ncsn_fast.runtime.precision import PrecisionPolicy

Result = TypeVar("Result")


@contextmanager
def running_on(choice: Choice) -> Iterator[None]:
    """On the chosen device, with no autograd, autocast or inference mode of the caller's."""
    device = choice.device
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    no_autocast = torch.autocast(device.type, enabled=False)
    with (
        explaining_lost_context(choice),
        current,
        torch.inference_mode(False),
        torch.no_grad(),
        no_autocast,
    ):
        yield


class CompiledModule:
    """Owns the packed weights and the programs. Both `sample` and `accelerate` work through it."""

    def __init__(self, architecture: Architecture, choice: Choice) -> None:
        self.architecture, self.choice = architecture, choice
        self.weights: dict[str, nn.Parameter] = {}
        self.pool = Pool()
        self.policy = self.new_policy()  # for single calls; each chain has its own
        self.fallback_counts: Counter[str] = Counter()  # image-evaluations, by wider precision
        self.generation = 0  # counts the packings of the weights, twice each
        self._pinned: dict[Work, CapturedProgram] = {}  # which a user's CUDA graph points into
        self.packed_in_graphs: dict[int, Tensor] = {}  # weights that such a graph packs, by address
        self._watch: ValueWatch | None = None
        self._backends: dict[tuple[str, str], tuple[Backend, Plan]] = {}  # by name and precision
        self._lock = threading.RLock()

    def new_policy(self) -> PrecisionPolicy:
        return PrecisionPolicy(self.choice.precision, self.architecture.input_range[0])

    def follow(self, weights: dict[str, nn.Parameter]) -> None:
        """Use these tensors from the next `refresh` on."""
        with self._lock:
            self.weights, self._watch = weights, None

    def refresh(self) -> int:
        """Pack the weights again if their values have changed. Returns their generation.

        A user's graph may have packed other values since, so with one they are always packed.
        """
        with self._lock:
            if self._watch is None:
                self._watch = self._or_on_torch(
                    lambda: ValueWatch(list(self.weights.values()), self.choice)
                )
            if self._watch.has_changed() or self.packed_in_graphs or self.generation % 2:
                self.generation |= 1  # stays odd if the packing fails or is interrupted
                check_finite(self.weights)
                for backend, plan in self._backends.values():
                    self._pack(backend, plan)
                if not self.packed_in_graphs:
                    self.policy.retry_below.clear()
                self.generation += 1
            return self.generation

    def plan(self, shape: tuple[int, ...]) -> Plan:
        """For images of shape (C, H, W)."""
        self.architecture.check_shape(shape)
        return make_plan(self.architecture, *shape[1:])

    def chunk_size(self, plan: Plan) -> int:
        return self._backend(plan, self.choice.precision).chunk_size(plan)

    @contextmanager
    def lease(self, work: Work) -> Iterator[CapturedProgram]:
        """A program that no other caller is using, ready for the current stream."""
        with self.pool.lease(work, partial(self._build, work)) as captured:
            if captured.done:
                captured.done.wait()
            yield captured
            if captured.done:
                captured.done.record()

    def pin(self, work: Work) -> CapturedProgram:
        """Take a program out of the pool for good, since the user's graph will point into it."""
        captured = self._pinned.get(work) or self.pool.take(work)
        if captured is None:
            raise RuntimeError("call the score once with this shape before capturing a CUDA graph")
        self._pinned[work] = captured
        return captured

    def pack_in_users_graph(self, precision: str) -> None:
        """Record the packing in the capture that is under way, so that replays see new weights."""
        self.packed_in_graphs |= {w.data_ptr(): w.detach() for w in self.weights.values()}
        for backend, plan in self._backends.values():
            if backend.precision == precision:
                backend.load(plan, self.weights)

    def count_fallback(self, precision: str, evaluations: int) -> None:
        """Count work that ran in this precision, if it is not the chosen one, and warn once."""
        if precision == self.choice.precision or not evaluations:
            return
        with self._lock:
            is_first = precision not in self.fallback_counts
            self.fallback_counts[precision] += evaluations
        if is_first:
            warnings.warn(
                f"ncsn_fast runs some evaluations in {precision}, which is slower, because "
                f"{self.choice.precision} cannot hold their values",
                FallbackWarning,
                stacklevel=1,
            )

    def _backend(self, plan: Plan, precision: str) -> Backend:
        with self._lock:
            key = self.choice.backend, precision
            if key not in self._backends:
                backend = self.choice.backend_class(self.choice.device, precision)
                self._pack(backend, plan)
                self._backends[key] = backend, plan
            return self._backends[key][0]

    def _pack(self, backend: Backend, plan: Plan) -> None:
        backend.load(plan, self.weights)
        if backend.device.type == "cuda":  # the next reader may be on another stream
            torch.cuda.current_stream().synchronize()

    def _build(self, work: Work) -> CapturedProgram:
        plan = self.plan(work.shape[1:])
        make = partial(CapturedProgram, plan=plan, work=work)

        def build() -> CapturedProgram:
            backend = self._backend(plan, work.precision)
            if not backend.needs_self_test:
                return make(backend)
            return build_and_test(make, backend, plan, self.weights)

        with self._lock:
            self._backend(plan, work.precision).check_plan(plan)
            if self.choice.backend_class.needs_self_test:
                self.refresh()  # the test's reference reads the module's own weights
            return self._or_on_torch(build)

    def _or_on_torch(self, attempt: Callable[[], Result]) -> Result:
        """If GPU kernels fail in `attempt`, the torch back end may take over from then on."""
        if self.choice.backend_class.needs_self_test:
            try:
                return attempt()
            except Exception as error:
                self.choice = after_failure(self.choice, error)
        return attempt()
