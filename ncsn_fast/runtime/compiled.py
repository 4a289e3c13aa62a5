"""A module compiled for one back end. It is kept ready for as long as the module lives."""

import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import explaining_lost_context, or_on_torch
from ncsn_fast.backends.interface import Backend
from ncsn_fast.backends.self_test import build_and_test
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.models.weight_checks import check_finite
from ncsn_fast.recording.graph import Weight
from ncsn_fast.runtime.captured import CapturedProgram, Work
from ncsn_fast.runtime.changes import ValueWatch
from ncsn_fast.runtime.pool import Pool
from ncsn_fast.runtime.precision import PrecisionPolicy


@contextmanager
def running_on(choice: Choice) -> Iterator[None]:
    """Make the chosen device current, and turn off autograd, autocast and inference mode."""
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

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.plans: set[Plan] = set()
        self.pool = Pool()
        self.policy = PrecisionPolicy(choice.precision)  # for single calls; each chain has its own
        self.fallback_counts: Counter[str] = Counter()  # image-evaluations, by wider precision
        self.generation = 0  # counts the packings of the weights
        self._pinned: dict[Work, CapturedProgram] = {}  # programs that users' CUDA graphs replay
        # The weights that such a graph packs, each with the memory that the graph reads it from.
        self.packed_in_graphs: dict[Weight, Tensor] = {}
        self._watch: ValueWatch | None = None
        self._digests: dict[Weight, bytes] = {}
        self._unpacked: set[Weight] = set()  # changed weights, kept until their packing finishes
        self._backends: dict[tuple[str, str], Backend] = {}  # by name and precision
        self._lock = threading.RLock()

    def follow(self, plan: Plan) -> None:
        """Watch this plan's weights from the next `refresh` on."""
        if plan not in self.plans:
            with self._lock:
                self.plans, self._watch = self.plans | {plan}, None

    def keep_only(self, plans: Collection[Plan]) -> None:
        """Free the programs and packed weights that only other plans need.

        The watch on the weights is rebuilt too, since their memory may have moved.
        """
        with self._lock:
            kept = {*plans, *(work.plan for work in self._pinned)}
            self.plans, self._watch = kept & self.plans, None
            self.pool.keep_only(kept)
            for backend in self._backends.values():
                backend.keep_only(kept)

    def refresh(self) -> int:
        """Repack the weights whose values have changed, and return the current generation.

        Weights that a user's CUDA graph packs are always repacked, since a replay may have packed
        other values.
        """
        with self._lock:
            if self._watch is None:
                weights = frozenset().union(*(plan.weights for plan in self.plans))
                self._watch = or_on_torch(self, lambda: ValueWatch(weights, self.choice))
            watch, self._watch = self._watch, None  # an interruption must not lose a change
            if (digests := watch.digests_if_changed()) is not None:
                self._unpacked |= {w for w, new in digests.items() if self._digests.get(w) != new}
                self._digests = digests
            self._watch = watch
            if changed := self._unpacked | self.packed_in_graphs.keys():
                check_finite({w.name: w.tensor for w in changed if _is_trained(w.tensor)})
                for backend in self._backends.values():
                    backend.reload(changed)
                self._wait()
                if self._unpacked:
                    self.policy.retry_below.clear()
                self._unpacked, self.generation = set(), self.generation + 1
            return self.generation

    def chunk_size(self, plan: Plan) -> int:
        return self._backend(self.choice.precision).chunk_size(plan)

    @contextmanager
    def lease(self, work: Work, examples: list[Tensor]) -> Iterator[CapturedProgram]:
        """Lend a program that no other caller is using, ready for the current stream.

        A new program first runs on `examples`, which are real inputs. Made-up labels might index
        past a table's end, and on a GPU that would make CUDA unusable for the whole process.
        """
        with self.pool.lease(work, partial(self._build, work, examples)) as captured:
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

    def pack_in_users_graph(self, plan: Plan, precision: str) -> None:
        """Record the packing in the capture that is under way, so that replays see new weights."""
        self.packed_in_graphs |= {weight: weight.tensor.detach() for weight in plan.weights}
        self._backend(precision).reload(plan.weights)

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

    def _backend(self, precision: str) -> Backend:
        with self._lock:
            key = self.choice.backend, precision
            if key not in self._backends:
                self._backends[key] = self.choice.backend_class(self.choice.device, precision)
            return self._backends[key]

    def _wait(self) -> None:
        """Wait for the GPU to finish packing, since the next reader may be on another stream."""
        if self.choice.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _build(self, work: Work, examples: list[Tensor]) -> CapturedProgram:
        make = partial(CapturedProgram, work=work, examples=examples)

        def build() -> CapturedProgram:
            backend = self._backend(work.precision)
            return (
                build_and_test(make, backend, work.plan)
                if backend.needs_self_test
                else make(backend)
            )

        # A warm-up may run autograd, whose tensors a caller's checkpoint must not count as its own.
        with self._lock, saved_tensors_hooks(Tensor.detach, Tensor.detach):
            self._backend(work.precision).check_plan(work.plan)
            self.follow(work.plan)
            self.refresh()  # so that older packed weights are as current as those packed now
            built = or_on_torch(self, build)
            self._wait()
            return built


def _is_trained(tensor: Tensor) -> bool:
    """Whether the tensor is a trainable floating-point weight, which has to be finite.

    Other tensors, such as an attention mask, may hold infinities on purpose.
    """
    return tensor.requires_grad and tensor.is_floating_point()
