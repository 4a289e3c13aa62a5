"""What is known about each live module. It is kept on the module, so that the two die together."""

import threading
import weakref
from collections.abc import Sequence

from torch import nn

from ncsn_fast.backends.choice import Choice
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import check_odd_size, read_architecture
from ncsn_fast.runtime.changes import StructureWatch
from ncsn_fast.runtime.compiled import CompiledModule

ATTRIBUTE = "_ncsn_fast"
REMEMBERED_STRUCTURES = 2  # so that switching between train() and eval() needs no new probe

_lock = threading.RLock()


class KnownModule:
    """A module's architecture, and its compiled forms."""

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        self.architecture = architecture
        self.compiled: dict[Choice, CompiledModule] = {}
        self.weights: dict[str, nn.Parameter] = {}
        self.structures: list[StructureWatch] = []
        # The structures refer to the module's attributes, and so to this object. Without the
        # callback, device memory would wait for the garbage collector.
        self.owner = weakref.ref(module, lambda _: self.release())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle of the module gets an empty tuple instead."""
        return tuple, ()

    def release(self) -> None:
        self.compiled, self.weights, self.structures = {}, {}, []

    def accept(self, module: nn.Module) -> None:
        """Remember the module's structure, which has been found to have this architecture."""
        self.probed_leftovers = {(0, 0)}  # of an image's sides, after all of the halvings
        weights = dict(module.named_parameters())
        are_the_same = all(weight is self.weights.get(name) for name, weight in weights.items())
        if not (are_the_same and self.structures[0].weights_are_in_place()):
            self.weights, self.structures = weights, []
            for compiled in self.compiled.values():
                compiled.follow(weights)
        self.structures = [StructureWatch(module), *self.structures][:REMEMBERED_STRUCTURES]

    def compiled_for(self, choice: Choice, size: Sequence[int]) -> CompiledModule:
        """To run on images of this height and width."""
        with _lock:
            height, width = (side % self.architecture.shrinkage for side in size)
            if (height, width) not in self.probed_leftovers and (
                module := self.owner()
            ) is not None:
                check_odd_size(module, self.architecture, (height, width))
                self.probed_leftovers.add((height, width))
            if choice not in self.compiled:
                self.compiled[choice] = CompiledModule(self.architecture, choice)
                self.compiled[choice].follow(self.weights)
            return self.compiled[choice]


def inspect_module(module: nn.Module, *, may_run: bool = True) -> KnownModule:
    """Reads the module on first sight, and again after any change to what it is made of.

    Reading it runs it, which `may_run=False` forbids.
    """
    with _lock:
        known = _known_about(module)
        if known and any(structure.is_unchanged(module) for structure in known.structures):
            return known
        if not may_run:
            raise RuntimeError("the module has changed: call the score once before capturing")
        architecture = read_architecture(module)
        if known is None or known.architecture != architecture:
            if known:
                known.release()
            known = vars(module)[ATTRIBUTE] = KnownModule(module, architecture)
        known.accept(module)
        return known


def compiled_forms(module: nn.Module) -> list[CompiledModule]:
    known = _known_about(module)
    return list(known.compiled.values()) if known else []


def _known_about(module: nn.Module) -> KnownModule | None:
    """A shallow copy of a module starts with the original's attributes, this one included."""
    known = vars(module).get(ATTRIBUTE)
    return known if isinstance(known, KnownModule) and known.owner() is module else None
