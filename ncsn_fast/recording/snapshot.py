"""The check, on every call, that the Python objects behind a recording are still the same."""

import gc
from collections import OrderedDict
from itertools import chain, repeat
from operator import is_
from types import CellType

from torch import nn

from ncsn_fast.recording.python_state import ABSENT, PythonState


class Snapshot:
    """A finished `PythonState`, laid out for a fast check that none of its objects has changed.

    The check compares flat lists, so that it runs no Python code for each object.
    """

    def __init__(self, state: PythonState) -> None:
        self.module_class, self.arrays = state.module_class, state.arrays
        self.tables = [namespace.live for namespace, _ in state.entries.values()]
        self.names = [name for _, name in state.entries.values()]
        containers = [container for container, _ in state.containers]
        # Most containers are empty tables of hooks, which are quicker to test than to walk.
        self.empty = [whole for whole in containers if type(whole) is OrderedDict and not whole]
        containers = [whole for whole in containers if type(whole) is not OrderedDict or whole]
        self.wholes = [*containers, *state.structures]
        self.keyed = [whole for whole in containers if isinstance(whole, dict)]
        self.sized = [container for container in containers if type(container) is not CellType]
        # A new attribute may hide a method, or answer a `hasattr`.
        self.sized += [space.live for space in state.namespaces.values() if not space.is_globals]
        self.sizes, self.objects = list(map(len, self.sized)), self._objects()

    def _objects(self) -> list[object]:
        objects = gc.get_referents(*self.wholes)  # all that each holds, and its class
        objects += chain.from_iterable(self.keyed)
        objects += map(dict.get, self.tables, self.names, repeat(ABSENT))
        return objects

    def is_unchanged(self, module: nn.Module) -> bool:
        objects = self._objects()
        return (
            len(objects) == len(self.objects)
            and all(map(is_, objects, self.objects))
            and not any(self.empty)
            and list(map(len, self.sized)) == self.sizes
            and type(module) is self.module_class
            and all(array.tobytes() == content for array, content in self.arrays)
        )
