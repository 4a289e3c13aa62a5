"""Launches a Triton kernel, or only compiles it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_compiling_only = ContextVar("compiling_only", default=False)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    kernel.run(*arguments, grid=grid, warmup=_compiling_only.get(), **named)


@contextmanager
def compiling_only() -> Iterator[None]:
    """Inside this block, and in this thread, `launch` compiles its kernel and does not run it."""
    token = _compiling_only.set(True)
    try:
        yield
    finally:
        _compiling_only.reset(token)
