"""Launches a Triton kernel, or only compiles it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Compilations = dict[Hashable, Callable[[], Any]]

_deferred: ContextVar[Compilations | None] = ContextVar("deferred", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    only_compiles = _deferred.get() is not None
    kernel.run(*arguments, grid=grid, warmup=only_compiles, enable_fp_fusion=True, **named)


def deferred_compilations() -> Compilations | None:
    """The dict that collects the CUDA kernel's compilations in `compiling_only`, or else None."""
    return _deferred.get()


@contextmanager
def compiling_only() -> Iterator[Compilations]:
    """Inside this block, and in this thread, `launch` compiles its kernel and does not run it."""
    compilations: Compilations = {}
    token = _deferred.set(compilations)
    try:
        yield compilations
    finally:
        _deferred.reset(token)
