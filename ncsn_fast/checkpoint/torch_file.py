"""Reads a file that `torch.save` wrote, and runs no code from it."""

import argparse
import collections
import re
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.checkpoint.legacy_format import load_legacy
from ncsn_fast.limits import MOST_PICKLED_CLASSES

MOST_NESTING = 64
MODULE_SLOTS = ("_modules", "_parameters", "_buffers")  # where an nn.Module keeps its contents

# torch's allow-list is one global set, which `safe_globals` edits on entry and exit.
_allow_list_lock = threading.Lock()


class Inert:
    """A harmless stand-in for any class or function that a file names. It only keeps attributes."""

    container: type | None = None  # what to build instead, for a subclass of dict or list

    def __new__(cls, *arguments: object) -> Any:
        return super().__new__(cls) if cls.container is None else cls.container()

    def __setstate__(self, state: object) -> None:
        for part in state if isinstance(state, tuple) else [state]:
            vars(self).update(part if isinstance(part, dict) else {})


def read_torch_file(path: Path) -> Any:
    """Load a file's tensors and plain data. Any other object becomes an `Inert` stand-in."""
    with path.open("rb") as file:
        head = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise ValueError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if head.startswith(b"<"):
        raise ValueError(f"{path} is an HTML page, not a checkpoint: download the file again")
    # torch's restricted reader fails at the first class that it does not know, and names it. So
    # each failure adds a stand-in for that class, and the file is read again.
    stand_ins: dict[str, type[Inert]] = {}
    for _ in range(MOST_PICKLED_CLASSES):
        try:
            return _load(path, stand_ins, is_zip=head.startswith(b"PK"))
        except MemoryError:
            raise
        except Exception as error:  # torch raises a dozen types on damaged files
            if "Unsupported operand 149" in str(error):  # the frame that protocol 4 begins with
                raise ValueError(
                    f"{path} is in pickle protocol 4 or 5, which torch reads only by running its "
                    "code: save it again with torch.save's default protocol"
                ) from None
            if not _add_stand_in(stand_ins, str(error), path):
                raise ValueError(
                    f"{path} is truncated, damaged or not a PyTorch checkpoint"
                ) from error
    raise ValueError(f"{path} names over {MOST_PICKLED_CLASSES} classes: save the state dict alone")


def named_tensors(stored: object) -> dict[str, Tensor]:
    """Collect every tensor and NumPy array in nested containers, by path, as in "ema.shadow.0"."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def visit(value: object, path: tuple[str, ...]) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "buifc":
            value = torch.tensor(value.astype(value.dtype.newbyteorder("=")))
        if isinstance(value, Tensor):
            found[".".join(part for part in path if part not in MODULE_SLOTS)] = value
        elif id(value) not in seen and len(path) < MOST_NESTING:
            seen.add(id(value))
            for key, item in entries(value).items():
                visit(item, (*path, key if isinstance(key, str) else _key_text(key)))

    visit(stored, ())
    return found


def entries(value: object) -> Mapping[Any, object]:
    """A container's items, or a pickled object's attributes."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Inert | argparse.Namespace):
        return vars(value)
    return value if isinstance(value, Mapping) else {}


def _key_text(key: object) -> str:
    return str(key) if isinstance(key, int) else type(key).__name__


def _load(path: Path, stand_ins: dict[str, type[Inert]], is_zip: bool) -> Any:
    wanted = [*_plain_data(), *((kind, name) for name, kind in stand_ins.items())]
    with _allow_list_lock, warnings.catch_warnings(action="ignore"):
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([item for item in wanted if item not in allowed]):
            if is_zip:
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return load_legacy(path)


def _add_stand_in(stand_ins: dict[str, type[Inert]], complaint: str, path: Path) -> bool:
    """Add or adjust the stand-in that an error of torch's reader calls for.

    Returns False if no stand-in would help.
    """
    if named := re.search(r"GLOBAL (\S+)", complaint):
        name = named[1] if "." in named[1] else f"builtins.{named[1]}"
        if name in stand_ins:  # torch blocks modules such as os, whatever stands in for them
            raise ValueError(
                f"{path} names the Python object {name}, and loading that could run code: "
                "save the state dict alone"
            ) from None
        stand_ins[name] = type(name, (Inert,), {"__module__": "inert"})
        return True
    filled = re.search(r"Can only (SETITEM|append|extend).*<class 'inert\.(\S+)'>", complaint)
    if filled:
        stand_ins[filled[2]].container = collections.OrderedDict if filled[1].isupper() else list
    return bool(filled)


def _plain_data() -> list[Any]:
    """List the containers and NumPy types that pickled configs hold, for torch's allow-list."""
    scalar, reconstruct = np.float32(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    return [
        (collections.OrderedDict, "dotmap.DotMap"),
        argparse.Namespace,
        bytes,
        np.ndarray,
        np.dtype,
        *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((reconstruct, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]
