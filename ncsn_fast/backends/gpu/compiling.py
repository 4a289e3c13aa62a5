"""Compiles kernels into Triton's disk cache before their first launch, on all cores."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from typing import Any

import triton

from ncsn_fast.backends.program import Action, run_all
from ncsn_fast.progress import setup_bar
from ncsn_kernels.launch import compiling_only

MOST_THREADS = 16

Compilation = Callable[[], Any]


class _Collector(triton.AsyncCompileMode):
    """Notes each compilation that Triton asks for, and leaves nothing in its in-memory cache.

    Triton's own mode would leave a failed or interrupted compilation there for good.
    """

    def __init__(self) -> None:
        super().__init__(executor=None)
        self.compilations: dict[str, Compilation] = {}

    def submit(self, key: str, compilation: Compilation, *callbacks: object) -> None:
        self.compilations[key] = compilation


def needed_compilations(launches: list[Action]) -> list[Compilation]:
    """List a compilation for each distinct kernel that is launched and not yet loaded."""
    with _Collector() as collector, compiling_only() as cuda_compilations:
        run_all(launches)
    return [*cuda_compilations.values(), *collector.compilations.values()]


def compile_in_parallel(compilations: list[Compilation]) -> None:
    """Run the compilations on a pool of threads, and ignore their errors.

    A kernel that fails here is compiled again at its launch, which raises the error.
    """
    with ExitStack() as cleanup:
        # Triton saves and restores the warning filters, which leaves them changed if threads do it.
        cleanup.enter_context(warnings.catch_warnings())
        threads = ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))))
        cleanup.callback(threads.shutdown, cancel_futures=True)
        futures = [threads.submit(compilation) for compilation in compilations]
        for future in setup_bar("compiling kernels", as_completed(futures), len(futures)):
            with suppress(Exception):
                # Triton 3.6 also builds a C launcher for each signature, and caches it.
                if not isinstance(kernel := future.result(), bytes):
                    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
