"""Undoes a recorded call's changes to Python state, since it ran on tensors with no values."""

from operator import is_
from types import CellType
from typing import Any

import numpy as np
from torch import Tensor

from ncsn_fast.recording.python_state import ABSENT, Namespace, PythonState, contents_of, held_in

# Before each call, torch's hooks for pruning and for weight and spectral norm derive an attribute
# from the parameter of its name with one of these endings.
DERIVED_FROM = ("_orig", "_g")


def undo_changes(state: PythonState) -> str | None:
    """Restore every watched object, and return the name of one that had changed, or None."""
    changed = []
    for namespace, name, old in _changed_entries(state):
        _assign(namespace, name, old)
        if any(name + ending in namespace.before.get("_parameters", ()) for ending in DERIVED_FROM):
            state.entries.pop((id(namespace.live), name), None)
        else:
            changed.append(f"'{name}'")
    for owner, slot, old in state.slots:
        if held_in(owner, slot) is not old:
            slot.__delete__(owner) if old is ABSENT else slot.__set__(owner, old)
            changed.append(f"'{slot.__name__}'")
    for container, before in state.containers:
        if len(now := contents_of(container)) != len(before) or not all(map(is_, now, before)):
            _refill(container, before)
            changed.append(f"a {type(container).__name__}")
    for array, content in state.arrays:
        if array.tobytes() != content:
            array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
            changed.append("an array")
    for bits, before in state.generators:
        if repr(bits.state) != repr(before):
            bits.state = before
            changed.append("NumPy's random state")
    for function, misses in state.caches:
        if function.cache_info().misses != misses:
            function.cache_clear()
            changed.append(f"the cache of {function.__name__}")
    return changed[0] if changed else None


def _changed_entries(state: PythonState) -> list[tuple[Namespace, str, Any]]:
    """The namespace, name and old value of each attribute or global that has changed.

    Only entries that the recorded code could have written count. Other threads may change the rest.
    """
    places = dict(state.entries)
    for namespace in state.namespaces.values():
        for name, value in () if namespace.is_globals else list(namespace.live.items()):
            is_placeholder = type(value) is Tensor and value.is_meta
            if namespace.is_open or name in state.names or is_placeholder:
                places[id(namespace.live), name] = namespace, name
    olds = ((space, name, space.before.get(name, ABSENT)) for space, name in places.values())
    return [
        (space, name, old) for space, name, old in olds if space.live.get(name, ABSENT) is not old
    ]


def _refill(container: Any, contents: list[Any]) -> None:
    if type(container) is CellType:
        container.cell_contents = contents[0] if contents else None
        if not contents:
            del container.cell_contents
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
