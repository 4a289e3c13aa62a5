"""Reads the format that `torch.save` wrote before PyTorch 1.6, as in the official checkpoints.

`torch.load` now reads it only by running the file's code. A file is five pickles: a magic number, a
version, a description of the machine, the saved object, and the keys of its storages. The storages
follow in the order of those keys, each as an 8-byte count of elements and then its bytes.
"""

import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._weights_only_unpickler import Unpickler  # what `weights_only=True` reads with
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

COUNT = struct.Struct("<q")


class _Storages:
    """Allocates the storages that a pickle refers to. `load_legacy` fills them afterwards."""

    def __init__(self, file_bytes: int) -> None:
        self.bytes_left = file_bytes
        self.by_key: dict[str, Tensor] = {}

    def named(self, name: tuple[Any, ...]) -> torch.TypedStorage:
        """Return the storage for a pickle's persistent ID, and allocate it on first use."""
        _, kind, key, _device, count, view = name
        if key not in self.by_key:
            self.bytes_left -= count * kind.dtype.itemsize
            if count < 0 or self.bytes_left < 0:
                raise EOFError("the file is shorter than the tensors that it names")
            self.by_key[key] = torch.zeros(count, dtype=kind.dtype, device="cpu")
        storage, size = self.by_key[key].untyped_storage(), kind.dtype.itemsize
        if view is not None:
            _, start, length = view
            storage = storage[start * size : (start + length) * size]
        return torch.TypedStorage(wrap_storage=storage, dtype=kind.dtype, _internal=True)


def load_legacy(path: Path) -> Any:
    with path.open("rb") as file:

        def next_pickle(storages: _Storages | None = None) -> Any:
            unpickler: Any = Unpickler(file, encoding="utf-8")
            if storages:
                unpickler.persistent_load = storages.named
            return unpickler.load()

        if next_pickle() != MAGIC_NUMBER or next_pickle() != PROTOCOL_VERSION:
            raise ValueError("the file does not begin as torch.save's do")
        next_pickle()  # the description of the machine
        storages = _Storages(path.stat().st_size)
        stored, keys = next_pickle(storages), next_pickle()
        if sorted(keys) != sorted(storages.by_key):
            raise ValueError("the file's storages are not those that it names")
        for values in map(storages.by_key.__getitem__, keys):
            (count,) = COUNT.unpack(file.read(COUNT.size))
            room = memoryview(values.view(torch.uint8).numpy())
            if count != len(values) or file.readinto(room) != values.nbytes:
                raise EOFError("a storage is not as long as the file says")
    torch._utils._validate_loaded_sparse_tensors()
    return stored
