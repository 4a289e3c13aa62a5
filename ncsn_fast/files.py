"""Writing files and resuming folders, so that a kill at any moment loses nothing."""

import os
import re
import reprlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` in one step if the block succeeds.

    `durable` also waits for the disk, so that the file survives a power cut.
    """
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


def target_of_partial(path: str) -> str | None:
    """The final path of one of `atomic_write`'s temporary files, or None for any other file."""
    folder, name = os.path.split(path)
    match = re.fullmatch(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}", name)
    return os.path.join(folder, match[1]) if match else None


def remove_partials(folder: Path, is_mine: Callable[[str], bool] = bool) -> None:
    """Delete the temporary files that killed calls of `atomic_write` left in the folder.

    `is_mine` takes a final file name, and says whether no other process can be writing that file.
    """
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if (target := target_of_partial(partial.name)) and is_mine(target):
            partial.unlink(missing_ok=True)


@contextmanager
def reading_json(path: Path) -> Iterator[None]:
    """Turn errors in this block into a ValueError saying that the file's settings are damaged."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        ArithmeticError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ValueError(
            f"the settings in {path} are damaged ({type(error).__name__}: {error})"
        ) from error


def differences(stored: Mapping[str, object], asked: Mapping[str, object]) -> str:
    """In words, how the settings in a folder differ from those asked for; empty if they do not."""
    return "; ".join(
        f"{name} is {reprlib.repr(stored.get(name))} there, not {reprlib.repr(value)}"
        for name, value in asked.items()
        if stored.get(name) != value
    )
