"""What is known about each live module, for as long as it lives."""

import threading
import weakref

from torch import nn

from ncsn_fast.backends.choice import Choice
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import read_architecture
from ncsn_fast.runtime.changes import StructureWatch
from ncsn_fast.runtime.compiled import CompiledModule


class KnownModule:
    """A module's architecture, and its compiled forms. It does not keep the module alive."""

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        self.architecture = architecture
        self.compiled: dict[Choice, CompiledModule] = {}
        self.structure, self.weights = StructureWatch(module), dict(module.named_parameters())

    def look_again(self, module: nn.Module) -> None:
        """After a change that has left the architecture as it was."""
        weights = dict(module.named_parameters())
        are_the_same = all(weight is self.weights.get(name) for name, weight in weights.items())
        if not (are_the_same and self.structure.weights_are_in_place()):
            self.weights = weights
            for compiled in self.compiled.values():
                compiled.follow(weights)
        self.structure = StructureWatch(module)

    def compiled_for(self, choice: Choice) -> CompiledModule:
        with _lock:
            if choice not in self.compiled:
                self.compiled[choice] = CompiledModule(self.architecture, choice)
                self.compiled[choice].follow(self.weights)
            return self.compiled[choice]


_known: weakref.WeakKeyDictionary[nn.Module, KnownModule] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def inspect_module(module: nn.Module, *, may_run: bool = True) -> KnownModule:
    """Reads the module on first sight, and again after any change to what it is made of.

    Reading it runs it, which `may_run=False` forbids.
    """
    with _lock:
        known = _known.get(module)
        if known is not None and known.structure.is_unchanged(module):
            return known
        if not may_run:
            raise RuntimeError("the module has changed: call the score once before capturing")
        architecture = read_architecture(module)
        if known is None or known.architecture != architecture:
            known = _known[module] = KnownModule(module, architecture)
        else:
            known.look_again(module)
        return known


def compiled_forms(module: nn.Module) -> list[CompiledModule]:
    with _lock:
        return list(_known[module].compiled.values()) if module in _known else []
