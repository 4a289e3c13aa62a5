"""An engine is one module on one back end. It lives, and stays warm, as long as the module does."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.failures import after_failure
from ncsn_fast.backends.interface import Backend
from ncsn_fast.backends.self_test import Tested, build_and_test
from ncsn_fast.compiler.fuse import make_plan
from ncsn_fast.compiler.operations import Plan
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import read_architecture, visible_traits
from ncsn_fast.models.recognise import check_finite
from ncsn_fast.runtime.pool import Pool
from ncsn_fast.runtime.watch import WeightWatch


@contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """No autograd, autocast or inference mode, whatever the caller is in; on `device`."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    no_autocast = torch.autocast(device.type, enabled=False)
    with current, torch.inference_mode(False), torch.no_grad(), no_autocast:
        yield


class Engine:
    def __init__(self, module: nn.Module, architecture: Architecture, choice: Choice) -> None:
        self._module = weakref.ref(module)
        self.architecture, self.choice = architecture, choice
        self.pool = Pool()
        self.generation = 0  # counts the reloads of the weights
        self.precision = choice.precision  # or its fallback, for `fallback_calls` more calls
        self.fallback_calls = 0
        self.fallback_counts: Counter[str] = Counter()  # image-evaluations, by wider precision
        self.pinned: dict[Hashable, Any] = {}  # buffers that a user's own CUDA graph points into
        self._watch = WeightWatch(module)
        self._backends: dict[tuple[str, str], tuple[Backend, Plan]] = {}  # by name and precision
        self._lock, self._build_lock = threading.Lock(), threading.Lock()

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None, "whoever uses an engine holds its module"
        return module

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """As of the last `refresh`, without the walk through the module."""
        return self._watch.parameters

    def current_parameters(self) -> list[Any]:
        """In the order of `parameters`, including any that has been replaced since."""
        return [owner[name] for owner, name in self._watch.slots]

    def plan(self, shape: tuple[int, ...]) -> Plan:
        """For images of shape (C, H, W)."""
        self.architecture.check_shape(shape)
        return make_plan(self.architecture, *shape[1:])

    def backend(self, plan: Plan, precision: str) -> Backend:
        with self._lock:
            choice = self.choice
            key = choice.backend, precision
            if key not in self._backends:
                backend = choice.backend_class(choice.device, precision)
                backend.load(plan, self.parameters)
                self._finish_loading()
                self._backends[key] = backend, plan
            return self._backends[key][0]

    def build(self, plan: Plan, precision: str, make: Callable[[Backend], Tested]) -> Tested:
        """What `make` builds on the chosen back end or, if that fails its self-test, on torch."""
        with self._build_lock:
            backend = self.backend(plan, precision)
            backend.check_plan(plan)
            if backend.needs_self_test:
                self.refresh(thorough=True)  # the test's reference reads the module's own weights
                try:
                    return build_and_test(make, backend, plan, self.parameters)
                except Exception as error:
                    self.choice = after_failure(self.choice, error)
            return make(self.backend(plan, precision))

    def count_fallback(self, precision: str, images: int) -> None:
        """Count evaluations that ran in a wider precision than the chosen one, and warn once."""
        with self._lock:
            is_first = precision not in self.fallback_counts
            self.fallback_counts[precision] += images
        if is_first:
            warnings.warn(
                f"ncsn_fast runs some evaluations in {precision}, which is slower, because "
                f"{self.choice.precision} cannot hold their values",
                FallbackWarning,
                stacklevel=1,
            )

    def _finish_loading(self) -> None:
        if self.choice.device.type == "cuda":  # the next reader may be on another stream
            torch.cuda.current_stream().synchronize()

    def refresh(self, *, thorough: bool = False) -> int:
        """Reload the weights if they have changed, and return their generation."""
        with self._lock:
            stale = self._watch.changed(self.module, thorough=thorough)
            if stale or self.generation % 2:
                self.generation |= 1  # stays odd if the reload fails or is interrupted
                check_finite(self.parameters)
                for backend, plan in self._backends.values():
                    backend.load(plan, self.parameters)
                self._finish_loading()
                self.generation += 1
            return self.generation


@dataclass
class Adopted:
    """A module that the probe has passed, and its engines."""

    traits: tuple[object, ...]
    architecture: Architecture
    engines: dict[Choice, Engine] = field(default_factory=dict)

    def engine(self, module: nn.Module, choice: Choice) -> Engine:
        with _adoption_lock:
            if choice not in self.engines:
                with plain_mode(choice.device):
                    self.engines[choice] = Engine(module, self.architecture, choice)
            return self.engines[choice]


_adopted: weakref.WeakKeyDictionary[nn.Module, Adopted] = weakref.WeakKeyDictionary()
_adoption_lock = threading.Lock()


def adopt(module: nn.Module) -> Adopted:
    """Probes a module on first sight, and again if its layers, hooks or flags have changed."""
    traits = visible_traits(module)
    with _adoption_lock:
        if module not in _adopted or _adopted[module].traits != traits:
            _adopted[module] = Adopted(traits, read_architecture(module))
        return _adopted[module]


def engines_of(module: nn.Module) -> list[Engine]:
    with _adoption_lock:
        return list(_adopted[module].engines.values()) if module in _adopted else []
