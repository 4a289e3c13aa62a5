"""Read the .pth layouts of the official releases and their forks, running no code from them."""

import argparse
import collections
import re
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

Weights = dict[str, Tensor]

WEIGHT_KEYS = ("model_state", "state_dict", "model_state_dict", "model")
EMA_KEYS = ("ema_state", "ema")

# torch's allow-list is one global set, which `safe_globals` edits on entry and exit.
_allow_list_lock = threading.Lock()


@dataclass(frozen=True)
class Contents:
    weights: Weights
    ema_weights: Weights | None = None
    config: object = None


def read_torch_file(path: Path) -> Contents:
    stored = unpickle(path)
    weights, ema, config = stored, None, None
    if isinstance(stored, list | tuple) and stored:
        weights, ema = stored[0], stored[4] if len(stored) > 4 else None
    elif isinstance(stored, Mapping):
        weights = next((stored[key] for key in WEIGHT_KEYS if key in stored), stored)
        ema = next((stored[key] for key in EMA_KEYS if key in stored), None)
        config = stored.get("config")
    if not _is_state_dict(weights):
        raise ValueError(f"{path} holds no state dict in a known layout")
    return Contents(
        without_prefixes(weights), without_prefixes(ema) if _is_state_dict(ema) else None, config
    )


def without_prefixes(weights: Mapping[str, Tensor]) -> Weights:
    """Drop what DataParallel, DDP and `torch.compile` put before each key."""
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in weights.items()}


def unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise ValueError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if head.startswith(b"<"):
        raise ValueError(f"{path} is an HTML page, not a checkpoint: download the file again")
    try:
        with _allow_list_lock, warnings.catch_warnings(action="ignore"):
            allowed = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([c for c in _plain_data() if c not in allowed]):
                return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # torch raises a dozen types on damaged files
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} names the Python object {named[1]}, and loading that could run code: "
                "save the state dict alone"
            ) from None
        raise ValueError(f"{path} is truncated, damaged or not a PyTorch checkpoint") from error


def _is_state_dict(value: object) -> TypeGuard[Weights]:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items())
    )


def _plain_data() -> list[Any]:
    """The containers that pickled configs are made of."""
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
