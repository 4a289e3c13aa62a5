"""The share of a chain outside the network, and how time and memory grow with the job."""

import random
import time

import pytest
import torch

import ncsn_fast
from bench.machine import PeakMemory
from testbed.workloads import DEVICE, WORKLOADS


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's step is one graph")
@pytest.mark.parametrize(
    ("workload", "steps_per_level"),
    [("cifar10", 1), ("cifar10-batch1", 10), ("bundled", 1), ("bundled-batch1", 5)],
)
def bench_outside_the_network(workload, steps_per_level, timed, monkeypatch):
    """All else in a warm call of `sample`: set-up, noise, update, checks and copies."""
    from ncsn_kernels._cpu import Network

    model, run, inside, shares = WORKLOADS[workload].model(), Network.run, [], []

    def run_and_time(*arguments):
        start = time.perf_counter()
        run(*arguments)
        inside.append(time.perf_counter() - start)

    def chain():
        inside.clear()
        start, n = time.perf_counter(), WORKLOADS[workload].batch
        ncsn_fast.sample(model, n, seed=0, steps_per_level=steps_per_level, progress=False)
        shares.append(100 * (1 - sum(inside) / (time.perf_counter() - start)))

    monkeypatch.setattr(Network, "run", run_and_time)
    timed("outside the network", workload, chain, percent=lambda _: max(shares[1:]))


@pytest.mark.parametrize(("n", "size"), [(64, (28, 28)), (640, (28, 28)), (64, (56, 140))], ids=str)
def bench_growth(n, size, timed):
    memory, model = PeakMemory(), WORKLOADS["bundled"].model()
    options = {"shape": (1, *size), "method": "fast", "evaluations": 3, "progress": False}
    title = f"n = {n}, {size[0]}x{size[1]}"
    timed("growth", title, lambda: ncsn_fast.sample(model, n, seed=0, **options), memory=memory)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU tunes for each new shape")
@torch.no_grad()
def bench_changing_shapes(timed):
    """Each round has 200 new shapes, and ends on the same eight, which the engine keeps."""
    memory, model, held = PeakMemory(), WORKLOADS["bundled"].model(), []
    score, pick = ncsn_fast.accelerate(model), random.Random(0)

    def calls():
        for _ in range(200):
            score(torch.rand(pick.randint(1, 4), 1, pick.randint(8, 48), pick.randint(8, 48)), 0)
        for side in range(8, 16):
            score(torch.rand(1, 1, side, side), 0)
        memory.reset()
        held.append(memory.megabytes)

    timed("changing shapes", "200 calls", calls, **{"MB held after each round": held})
