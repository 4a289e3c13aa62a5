"""The Python objects that a `forward` can read, so that a change to any of them is noticed.

Code reaches an attribute or a global only by a name that it holds. So, from the module and from
each running function's globals, this follows just the names in the code that runs. Code that
computes names, as with `getattr`, may read every attribute of the objects that it is given.
"""

import copy
import gc
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import is_
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

OWN_ATTRIBUTE = "_ncsn_fast"  # where the runtime keeps what it knows about a module
ABSENT = object()
COMPUTE_NAMES = {"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "globals"}
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
CONTAINERS = (dict, list, set, deque)
IMMUTABLE = (int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device)
HIDDEN_STATE = (Iterator, threading.local, type(threading.RLock()), torch.jit.ScriptModule)


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


@dataclass
class Namespace:
    """The attributes of an object or a class, or the globals of a Python module."""

    live: dict[str, Any]
    before: dict[str, Any]
    owner_class: type | None = None  # a class's attributes can be written only through it
    is_globals: bool = False  # these come and go freely, and only named ones matter
    is_open: bool = False  # all of its names are followed


class PythonState:
    """Give `enter` each frame as it starts, then call `finish`."""

    def __init__(self, module: nn.Module) -> None:
        self.names = {"__call__"}
        self.codes: dict[CodeType, bool] = {}  # whether each computes names
        self.namespaces: dict[int, Namespace] = {}  # by their owner's id
        self.holders: defaultdict[str, list[Namespace]] = defaultdict(list)
        self.entries: dict[tuple[int, str], tuple[Namespace, str]] = {}
        self.visited: dict[int, object] = {id(module): None}  # the module must be free to go
        self.containers: list[tuple[Any, Any]] = []  # with a copy of each one's contents
        self.structures: list[object] = []  # objects whose class or parts could be replaced
        self.arrays: list[tuple[np.ndarray, bytes]] = []
        self.generators: list[tuple[Any, Any]] = []  # NumPy's, with their states
        self.hidden: str | None = None  # the type of an object whose state cannot be seen
        self.module_class = type(module)
        self._add_namespace(module, Namespace(vars(module), dict(vars(module))))
        self._visit(self.module_class)

    def enter(self, frame: FrameType) -> list[tuple[Namespace, str]]:
        """Follow the names of a function that is about to run. Returns the entries that are new."""
        code, count = frame.f_code, len(self.entries)
        if code not in self.codes:
            self._read_code(code, frame.f_globals)
        if self.codes[code]:
            for value in frame.f_locals.values():
                self._open(value)
        return list(self.entries.values())[count:] if len(self.entries) > count else []

    def _read_code(self, code: CodeType, globals_: dict[str, Any]) -> None:
        home = globals_.get("__name__")
        computes_names = not is_library(home) and not COMPUTE_NAMES.isdisjoint(code.co_names)
        self.codes[code] = computes_names
        texts = (constant for constant in code.co_consts if isinstance(constant, str))
        names = {code.co_name, *code.co_names, *texts}
        new_names, self.names = names - self.names, self.names | names
        for name in new_names:
            for namespace in list(self.holders.get(name, ())):
                self._follow(namespace, name)
        if not is_library(home) or home == nn.Module.__module__:  # which has the global hooks
            own = Namespace(globals_, {n: globals_[n] for n in globals_.keys() & code.co_names})
            own.is_globals = True
            for name in code.co_names:
                self._follow(own, name)
        if computes_names:
            for namespace, name in list(self.entries.values()):
                if name in code.co_names:
                    self._open(namespace.before.get(name))

    def _follow(self, namespace: Namespace, name: str) -> None:
        if (id(namespace.live), name) in self.entries or name == OWN_ATTRIBUTE:
            return
        self.entries[id(namespace.live), name] = namespace, name
        value, home = namespace.before.get(name), namespace.live.get("__name__")
        # Libraries keep tables of their own, such as `sys.modules`, which change at any time.
        is_librarys = namespace.is_globals and is_library(home) and home != nn.Module.__module__
        if not (is_librarys and isinstance(value, CONTAINERS)):
            self._visit(value)

    def _open(self, owner: object) -> None:
        namespace = self.namespaces.get(id(owner))
        if namespace and not namespace.is_open and not is_library(namespace.live.get("__name__")):
            namespace.is_open = True
            for name in namespace.before:
                self._follow(namespace, name)

    def _add_namespace(self, owner: object, namespace: Namespace) -> None:
        self.namespaces[id(owner)] = namespace
        for name in namespace.before:
            if name in self.names:
                self._follow(namespace, name)
            else:
                self.holders[name].append(namespace)

    def _visit(self, value: Any) -> None:
        if type(value) in IMMUTABLE or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        for part in self._parts(value):
            self._visit(part)

    def _parts(self, value: Any) -> list[Any]:
        """Start to watch an object, and return the objects that need no name to be reached."""
        kind, parts = type(value), []
        if isinstance(value, ModuleType):
            self._add_namespace(value, Namespace(vars(value), dict(vars(value)), is_globals=True))
            return []
        if isinstance(value, type):
            (live,) = gc.get_referents(vars(value))  # the dict behind the read-only view
            self._add_namespace(value, Namespace(live, dict(live), owner_class=value))
            return list(value.__bases__)
        if isinstance(value, CONTAINERS):
            parts = list(dict.values(value) if isinstance(value, dict) else value)
            self.containers.append((value, _contents(value)))
        elif isinstance(value, tuple | frozenset):
            parts = list(value)
        elif kind is CellType:
            self.containers.append((value, parts := gc.get_referents(value)))
        elif kind is FunctionType:
            parts = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif kind in (partial, property, staticmethod, classmethod):
            parts = gc.get_referents(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append((value, value.tobytes()))
        elif isinstance(value, np.random.RandomState | np.random.Generator):
            bits = getattr(value, "bit_generator", None) or value._bit_generator  # type: ignore[union-attr]
            self.generators.append((bits, copy.deepcopy(bits.state)))
        elif isinstance(value, HIDDEN_STATE) and not hasattr(kind, "write"):  # a file iterates too
            self.hidden = kind.__name__
        elif hasattr(kind, "__self__") and callable(value):
            return [value.__self__, getattr(value, "__func__", None)]
        elif hasattr(kind, "__slots__"):
            parts = [part for part in gc.get_referents(value) if type(part) is not dict]

        is_plain = isinstance(value, Tensor) or kind.__module__ in ("builtins", "collections")
        attributes = vars(value) if kind.__dictoffset__ else {}
        if attributes or not is_plain:
            self._add_namespace(value, Namespace(attributes, dict(attributes)))
        if kind is FunctionType or not is_plain:
            self.structures.append(value)
        return parts if is_plain else [*parts, kind]

    def finish(self, is_harmless: Callable[[Any, Any], bool]) -> str | None:
        """Undo whatever the recorded call changed, and name one such thing if there is any.

        `is_harmless(old, new)` says whether an attribute is only a temporary of every call.
        """
        changed = None
        for namespace, name, old, new in self._changed_entries():
            _assign(namespace, name, old)
            if is_harmless(old, new):
                self.entries.pop((id(namespace.live), name), None)
            else:
                changed = f"'{name}'"
        for container, before in self.containers:
            now = _contents(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                changed = changed or f"a {type(container).__name__}"
                _refill(container, before)
        for array, content in self.arrays:
            if array.tobytes() != content:
                changed, array[...] = (
                    "an array",
                    np.frombuffer(content, array.dtype).reshape(array.shape),
                )
        for bits, state in self.generators:
            if repr(bits.state) != repr(state):
                changed, bits.state = "NumPy's random state", state
        return changed

    def _changed_entries(self) -> list[tuple[Namespace, str, Any, Any]]:
        """Only those that the code could have written, since other threads may change the rest."""
        places = dict(self.entries)
        for namespace in self.namespaces.values():
            for name, value in () if namespace.is_globals else list(namespace.live.items()):
                is_placeholder = type(value) is Tensor and value.is_meta
                if namespace.is_open or name in self.names or is_placeholder:
                    places[id(namespace.live), name] = namespace, name
        found = (
            (space, name, space.before.get(name, ABSENT), space.live.get(name, ABSENT))
            for space, name in places.values()
        )
        return [entry for entry in found if entry[2] is not entry[3]]


class Snapshot:
    """A finished `PythonState`, laid out so that a check runs no Python code for each object."""

    def __init__(self, state: PythonState) -> None:
        self.module_class, self.arrays = state.module_class, state.arrays
        self.tables = [namespace.live for namespace, _ in state.entries.values()]
        self.names = [name for _, name in state.entries.values()]
        containers = [container for container, _ in state.containers]
        # Most are tables of hooks that are empty, and it is quicker to see that than to walk them.
        self.empty = [whole for whole in containers if type(whole) is OrderedDict and not whole]
        containers = [whole for whole in containers if type(whole) is not OrderedDict or whole]
        self.wholes = [*containers, *state.structures]
        self.sized = [container for container in containers if type(container) is not CellType]
        # A new attribute may hide a method, or answer a `hasattr`.
        self.sized += [space.live for space in state.namespaces.values() if not space.is_globals]
        self.sizes, self.objects = list(map(len, self.sized)), self._objects()

    def _objects(self) -> list[object]:
        objects = gc.get_referents(*self.wholes)  # all that each holds, and its class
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


def _contents(container: Any) -> list[Any]:
    if type(container) is CellType:
        return gc.get_referents(container)
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if type(container) is CellType:
        container.cell_contents = contents[0] if contents else None
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        container.update(dict(zip(contents[:half], contents[half:], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _assign(namespace: Namespace, name: str, value: Any) -> None:
    if namespace.owner_class is None:
        namespace.live.pop(name, None) if value is ABSENT else namespace.live.update({name: value})
    elif value is ABSENT:
        delattr(namespace.owner_class, name)
    else:
        setattr(namespace.owner_class, name, value)
