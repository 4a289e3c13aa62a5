"""Keeps each module's recordings and compiled forms on the module, so they are freed with it."""

import threading
import warnings
import weakref
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property

from torch import nn

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.choice import Choice
from ncsn_fast.compiler.differentiate import GradientPlan, Request, differentiate
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.compiler.planner import make_plan, plan_graph
from ncsn_fast.models.equivalence import checked_architecture, network_on_weights_of
from ncsn_fast.models.live import looks_like_ncsn
from ncsn_fast.models.score_graph import ScoreGraph, read_score_graph
from ncsn_fast.recording.call import Call
from ncsn_fast.recording.graph import ordered
from ncsn_fast.recording.python_state import OWN_ATTRIBUTE
from ncsn_fast.recording.record import Recording, record
from ncsn_fast.runtime.compiled import CompiledModule

MOST_RECORDINGS = 32
# A module that is different on every call would spend its time being recorded. So each call adds
# one to a budget, up to MOST_SAVED_CALLS, and each repeated recording takes RECORDING_COST from it.
# While the budget is too low, the module runs as plain PyTorch.
RECORDING_COST, MOST_SAVED_CALLS = 32, 16 * 32
CHANGES_TOO_OFTEN = "it, or a number that its Python code reads, changes on nearly every call"


class CompiledCall:
    """One recording, and the plans that have been made of it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.plans: list[Plan] = []
        self.score: ScoreGraph | None = None
        self.last_request: Request | None = None  # of the last backward pass, if that was fused
        self._gradient_plans: dict[tuple[Request, bool], GradientPlan | None] = {}

    @cached_property
    def plan(self) -> Plan | None:
        """The whole call's plan, or None if it has no graph or no convolution that can be fused."""
        graph = self.recording.graph
        return self._kept(plan_graph(graph)) if graph else None

    def as_score(self, module: nn.Module) -> tuple[ScoreGraph, Plan | None] | None:
        """The call as a score for a sampling chain, with its plan, or None if it has no graph.

        The plan leaves out any final division by sigma, which the chain does itself.
        """
        if (graph := self.recording.graph) is None:
            return None
        self.score = self.score or read_score_graph(graph, module)
        return self.score, self._kept(make_plan(graph.inputs, [self.score.output], graph.device))

    def gradient_plan(self, request: Request, is_narrow: bool) -> GradientPlan | None:
        """The plan for these gradients, or None if there are none or a `detach` is in the way.

        Plans leave out `detach`, so they would let a gradient through it.
        """
        graph, key = self.recording.graph, (request, is_narrow)
        if key not in self._gradient_plans and graph and self.plan:
            found = differentiate(self.plan, request, graph.device, is_narrow)
            is_right = found.targets and request.leaves.isdisjoint(ordered(graph.detached))
            self._gradient_plans[key] = found if is_right and self._kept(found.plan) else None
        return self._gradient_plans[key]

    def _kept(self, plan: Plan) -> Plan | None:
        """Add the plan to `plans`. Return it if it has a fused convolution, and else None."""
        if plan not in self.plans:
            self.plans.append(plan)
        return plan if plan.convs else None


class KnownModule:
    """A module's recordings, and its compiled forms."""

    def __init__(self, module: nn.Module) -> None:
        self.calls: list[tuple[Hashable, CompiledCall]] = []  # the most recently used first
        self.compiled: dict[Choice, CompiledModule] = {}
        self.saved_calls = MOST_SAVED_CALLS
        self.warned: set[str] = set()
        self.lock = threading.RLock()
        # The recordings refer to the module's attributes, and so to this object. Without the
        # callback, device memory would wait for the garbage collector.
        self.owner = weakref.ref(module, lambda _: self.release())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Reduce to an empty tuple, so that a deep copy or a pickle of the module starts afresh."""
        return tuple, ()

    def release(self) -> None:
        self.calls, self.compiled = [], {}

    def current(self, module: nn.Module, call: Call) -> CompiledCall | None:
        """The recording that serves this call, or None if there is none or it is out of date."""
        signature = call.signature()
        with self.lock:
            self.saved_calls = min(self.saved_calls + 1, MOST_SAVED_CALLS)
            for position, (known, found) in enumerate(self.calls):
                if known == signature and found.recording.serves(call):
                    if not found.recording.is_current(module):
                        return None
                    self.calls.insert(0, self.calls.pop(position))
                    return found
        return None

    def can_afford(self, call: Call) -> bool:
        """Whether the budget allows recording this call. If so, the cost is taken from it.

        The first recording of a signature is free.
        """
        signature = call.signature()
        with self.lock:
            if any(known == signature for known, _ in self.calls):
                if self.saved_calls < RECORDING_COST:
                    return False
                self.saved_calls -= RECORDING_COST
            return True

    def record(self, module: nn.Module, call: Call, is_for_chain: bool) -> CompiledCall:
        """Record the call, drop the out-of-date recordings, and free what only those needed."""
        with self.lock:
            new = CompiledCall(_record_or_round_down(module, call))
            # The new plan comes first, so that it takes over what it shares with the old ones.
            _ = new.as_score(module) if is_for_chain else new.plan
            valid = [entry for entry in self.calls if entry[1].recording.is_current(module)]
            self.calls = [(call.signature(), new), *valid][:MOST_RECORDINGS]
            # After a refusal, as in training mode, the weights stay packed for later calls.
            if not new.recording.refusal:
                for compiled in self.compiled.values():
                    compiled.keep_only([plan for _, c in self.calls for plan in c.plans])
            return new

    def compiled_for(self, choice: Choice) -> CompiledModule:
        with self.lock:
            if choice not in self.compiled:
                self.compiled[choice] = CompiledModule(choice)
            return self.compiled[choice]

    def warn_of_plain_pytorch(self, reason: str) -> None:
        """Warn that the module runs as plain PyTorch, once for each reason."""
        if reason not in self.warned:
            self.warned.add(reason)
            message = f"ncsn_fast runs this module as plain PyTorch, because {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)


def _record_or_round_down(module: nn.Module, call: Call) -> Recording:
    """Record the call, on our equivalent network if an official one fails at this image size.

    The official networks fail at sizes that do not halve evenly. Ours round those down.
    """
    recording = record(module, call)
    if recording.error and looks_like_ncsn(module) and call.tensors and call.tensors[0].ndim == 4:
        with suppress(ValueError):
            architecture, at_even_size = checked_architecture(module, call.tensors[0].shape[2:])
            if any(side % architecture.shrinkage for side in call.tensors[0].shape[2:]):
                ours = record(network_on_weights_of(module, architecture), call)
                at_even_size.graph = ours.graph
                return at_even_size if ours.graph else recording
    return recording


_lock = threading.Lock()


def known_module(module: nn.Module) -> KnownModule:
    """The module's `KnownModule`, which is created on first use.

    A shallow copy of a module starts with the original's, so the owner is checked.
    """
    with _lock:
        known = vars(module).get(OWN_ATTRIBUTE)
        if not isinstance(known, KnownModule) or known.owner() is not module:
            known = vars(module)[OWN_ATTRIBUTE] = KnownModule(module)
        return known


def compiled_forms(module: nn.Module) -> list[CompiledModule]:
    return list(known_module(module).compiled.values())
