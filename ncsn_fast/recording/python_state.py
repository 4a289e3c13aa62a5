"""The Python objects that a `forward` can read, so that a change to any of them is noticed.

Code reaches an attribute or a global only by a name that it holds. So, from the module and from
each running function's globals, this follows just the names in the code that runs. Code that
computes names, as with `getattr`, may read every attribute of the objects that it is given.
"""

import builtins
import copy
import dis
import functools
import gc
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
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
FROZEN_DICTS = (MappingProxyType, getattr(builtins, "frozendict", None))  # new in Python 3.15
WRAPPERS = (functools.partial, property, staticmethod, classmethod, *FROZEN_DICTS)
HIDDEN_STATE = (Iterator, threading.local, type(threading.RLock()), torch.jit.ScriptModule)
IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def keeps_own_tables(module_name: object) -> bool:
    """Whether the module is in the standard library, torch or NumPy, but not under `torch.nn`.

    Such a library's globals, as with `sys.modules`, change at any time. Those under `torch.nn` are
    watched like a user's, since they hold the global hooks and caches.
    """
    name = str(module_name)
    return name.partition(".")[0] in LIBRARIES and not name.startswith("torch.nn.")


@dataclass
class Namespace:
    """The attributes of an object or a class, or the globals of a Python module."""

    live: dict[str, Any]  # the owner's own dict
    before: dict[str, Any]  # a copy from when it was first reached
    owner_class: type | None = None  # a class's attributes can be written only through it
    is_globals: bool = False  # globals come and go, so only those that the code names matter
    is_open: bool = False  # whether all of its names are followed


class PythonState:
    """Collects the Python objects that the running code can reach, with their earlier contents.

    Call `enter` with each frame as it starts, so that each object is copied before any code can
    change it. To follow a name is to watch that entry of a namespace, and the object that it holds.
    """

    def __init__(self, module: nn.Module) -> None:
        self.names = {"__call__"}
        self.codes: dict[CodeType, bool] = {}  # whether each computes names
        self.namespaces: dict[int, Namespace] = {}  # by their owner's id
        # For each name that no code has used yet, the namespaces that have it.
        self.holders: defaultdict[str, list[Namespace]] = defaultdict(list)
        self.entries: dict[tuple[int, str], tuple[Namespace, str]] = {}
        # The module's entry is None, so that it does not keep the module alive.
        self.visited: dict[int, object] = {id(module): None}
        self.opened: set[int] = set()
        self.structures: list[object] = []  # objects whose class or parts could be replaced
        # These five lists pair each object with what it held before the call.
        self.containers: list[tuple[Any, list[Any]]] = []
        self.slots: list[tuple[object, MemberDescriptorType, Any]] = []
        self.arrays: list[tuple[np.ndarray, bytes]] = []
        self.generators: list[tuple[Any, Any]] = []  # NumPy's bit generators
        self.caches: list[tuple[Any, int]] = []  # `functools` caches, with their miss counts
        self.hidden: str | None = None  # the type of an object whose state cannot be seen
        self.module_class = type(module)
        self._add_namespace(module, vars(module))
        self._visit(self.module_class)

    def enter(self, frame: FrameType) -> list[tuple[Namespace, str]]:
        """Follow the names of a function that is about to run. Returns the entries that are new."""
        count = len(self.entries)
        if frame.f_code not in self.codes:
            self._read_code(frame.f_code, frame.f_globals)
        self.hand_to(frame)
        return list(self.entries.values())[count:] if len(self.entries) > count else []

    def hand_to(self, frame: FrameType, values: Sequence[Any] | None = None) -> None:
        """If the frame's code computes names, follow every attribute of `values`.

        By default the values are the frame's local variables.
        """
        if self.codes.get(frame.f_code):
            for value in frame.f_locals.values() if values is None else values:
                self._open(value)

    def _read_code(self, code: CodeType, globals_: dict[str, Any]) -> None:
        """Follow every name that this code holds, and note whether it also computes names."""
        home = str(globals_.get("__name__"))
        # torch computes only the names of layers and weights, which are all watched anyway.
        is_torchs = home.partition(".")[0] == "torch"
        self.codes[code] = not is_torchs and not COMPUTE_NAMES.isdisjoint(code.co_names)
        texts = (constant for constant in code.co_consts if isinstance(constant, str))
        new_names = {code.co_name, *code.co_names, *texts} - self.names
        self.names |= new_names
        for name in new_names:
            for namespace in self.holders.pop(name, ()):
                self._follow(namespace, name)
        if not keeps_own_tables(home):
            named = {name: globals_[name] for name in globals_.keys() & code.co_names}
            own = Namespace(globals_, named, is_globals=True)
            for name in code.co_names:
                self._follow(own, name)
            for name in code.co_names if IMPORT_NAME in code.co_code[::2] else ():
                package = globals_.get("__package__")
                for spelling in (name, f"{package}.{name}".rstrip(".")):
                    self._visit(sys.modules.get(spelling))
        for namespace, name in list(self.entries.values()) if self.codes[code] else ():
            if name in code.co_names:
                self._open(namespace.before.get(name))

    def _follow(self, namespace: Namespace, name: str) -> None:
        if (id(namespace.live), name) in self.entries or name == OWN_ATTRIBUTE:
            return
        self.entries[id(namespace.live), name] = namespace, name
        value = namespace.before.get(name)
        is_librarys = namespace.is_globals and keeps_own_tables(namespace.live.get("__name__"))
        if not (is_librarys and isinstance(value, CONTAINERS)):
            self._visit(value)

    def _open(self, owner: Any) -> None:
        """Follow all of an object's names, or those of the objects in a container."""
        if id(owner) in self.opened or id(owner) not in self.visited:
            return
        self.opened.add(id(owner))
        if isinstance(owner, Tensor) and id(owner) not in self.namespaces:
            self._add_namespace(owner, vars(owner))
        if type(owner) in (list, tuple, dict):
            for item in owner.values() if type(owner) is dict else owner:
                self._open(item)
        namespace = self.namespaces.get(id(owner))
        if namespace and not keeps_own_tables(namespace.live.get("__name__")):
            namespace.is_open = True
            for name in namespace.before:
                self._follow(namespace, name)

    def _add_namespace(self, owner: object, live: dict[str, Any], **traits: Any) -> None:
        self.namespaces[id(owner)] = namespace = Namespace(live, dict(live), **traits)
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
        kind = type(value)
        if kind in weakref.ProxyTypes:
            return [value.__repr__.__self__]
        if isinstance(value, ModuleType):
            self._add_namespace(value, vars(value), is_globals=True)
            return []
        if isinstance(value, type):
            (live,) = gc.get_referents(vars(value))  # the dict behind the read-only view
            self._add_namespace(value, live, owner_class=value)
            return list(value.__bases__)
        parts = self._contents(value)
        is_plain = isinstance(value, Tensor) or kind.__module__ in ("builtins", "collections")
        attributes = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
        if attributes or not is_plain:
            self._add_namespace(value, attributes)
        if kind is FunctionType or not is_plain:
            self.structures.append(value)
        return parts if is_plain else [*parts, kind]

    def _contents(self, value: Any) -> list[Any]:
        """The objects that `value` holds apart from its attributes. Copies what can change."""
        kind = type(value)
        if isinstance(value, CONTAINERS) or kind is CellType:
            self.containers.append((value, held := contents_of(value)))
            return held
        if isinstance(value, tuple | frozenset):
            return list(value)
        if kind is FunctionType:
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if kind in WRAPPERS:
            return gc.get_referents(value)
        if isinstance(value, weakref.ref):
            return [value()]
        if hasattr(kind, "__self__") and callable(value):
            return [value.__self__, getattr(value, "__func__", None)]
        if hasattr(kind, "cache_info") and not keeps_own_tables(value.__module__):
            self.caches.append((value, value.cache_info().misses))
        elif isinstance(value, np.ndarray):
            self.arrays.append((value, value.tobytes()))
        elif isinstance(value, np.random.RandomState | np.random.Generator):
            bits = getattr(value, "bit_generator", None) or value._bit_generator  # type: ignore[union-attr]
            self.generators.append((bits, copy.deepcopy(bits.state)))
        elif isinstance(value, HIDDEN_STATE) and not hasattr(kind, "write"):  # a file iterates too
            self.hidden = kind.__name__
        elif hasattr(kind, "__slots__"):
            slots = [(value, slot, held_in(value, slot)) for slot in _slots_of(kind)]
            self.slots += slots
            return [held for _, _, held in slots]
        return []


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [s for table in tables for s in table.values() if type(s) is MemberDescriptorType]


def held_in(owner: object, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def contents_of(container: Any) -> list[Any]:
    """A container's items as a list. A dict gives all its keys, and then all its values."""
    if type(container) is CellType:
        return gc.get_referents(container)
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)
