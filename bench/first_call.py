"""Estimates how long a first call on an H100 compiles for, from CPU time. It needs no GPU.

    python -m bench.first_call [--cores 8]

It compiles what `sample(model, n=1000)` would for the CIFAR-10 network, one kernel after another,
with empty caches. Threads cannot share the part that holds Python's lock, so it measures that too.
"""

import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager

import click
import triton

from ncsn_fast.backends.gpu.compiling import needed_compilations
from ncsn_fast.backends.gpu.tuning import contenders
from testbed.offline import CARDS, compiling_for, meta_binding
from testbed.workloads import CIFAR

NAP = 1e-3  # seconds


@contextmanager
def lock_waits():
    """Yields a list that fills with each time that another thread had to wait for Python's lock."""
    waits, done = [], threading.Event()

    def watch():
        while not done.is_set():
            start = time.perf_counter()
            time.sleep(NAP)
            waits.append(time.perf_counter() - start - NAP)

    sys.setswitchinterval(60)  # so that the lock changes hands only when it is released
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield waits
    finally:
        done.set()
        watcher.join()


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--cores", default=8)
def main(cores):
    binding = meta_binding(CIFAR.plan(CIFAR.gpu_batch))
    with tempfile.TemporaryDirectory() as empty, compiling_for(CARDS[90]):
        os.environ.update(TRITON_CACHE_DIR=empty, XDG_CACHE_HOME=empty)
        launches, _ = contenders(binding, CARDS[90])
        compilations, listing = timed(lambda: needed_compilations(launches))
        with lock_waits() as waits:
            each = [timed(compilation)[1] for compilation in compilations]
    serial = sum(wait for wait in waits if wait > NAP / 4)
    ends = [0.0] * cores
    for seconds in each:  # each kernel goes to the thread that is free first
        ends[ends.index(min(ends))] += seconds * (1 - serial / sum(each))
    print(f"Triton {triton.__version__}: {len(each)} kernels")
    print(f"measured: {listing:.1f} s to list them, {sum(each):.1f} s to compile them on one core")
    print(f"measured: {serial:.1f} s of that holds Python's lock")
    print(f"estimated: {listing + serial + max(ends):.1f} s on {cores} cores")


if __name__ == "__main__":
    main()
