"""Writing files and resuming folders, so that a kill at any moment loses nothing."""

import os
import reprlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """`durable` also waits for the disk, so that the file survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("w+b") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, is_mine: Callable[[str], bool] = bool) -> None:
    """What killed writers left of the files, by name, that no other process can be writing."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if is_mine(partial.name[1:].rsplit(".", 2)[0]):
            partial.unlink(missing_ok=True)


def differences(stored: Mapping[str, object], asked: Mapping[str, object]) -> str:
    """In words, how the settings in a folder differ from those asked for; empty if they do not."""
    return "; ".join(
        f"{name} is {reprlib.repr(stored.get(name))} there, not {reprlib.repr(value)}"
        for name, value in asked.items()
        if stored.get(name) != value
    )
