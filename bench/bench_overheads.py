"""What surrounds the network: starting up, loading, writing files, and the per-call checks."""

import itertools
import shlex
import subprocess
import sys

import pytest
import torch

import ncsn_fast
from ncsn_fast.processes import find_place
from ncsn_fast.runtime.registry import compiled_forms, known_module
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.to_disk.sample_files import sampling_job
from testbed.workloads import DEVICE, WORKLOADS

COMMANDS = {
    "import torch": "-c 'import torch'",
    "--help": "-m ncsn_fast sample --help",
    "sample --n 1": "-m ncsn_fast sample fashion --n 1 --out {}",
}


@pytest.mark.parametrize("command", COMMANDS)
def bench_start_to_exit(command, timed, tmp_path):
    folders = (tmp_path / str(k) for k in itertools.count())

    def run():
        arguments = shlex.split(COMMANDS[command].format(next(folders)))
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    timed("start to exit", command, run)


@pytest.mark.parametrize("reader", ["load", "torch.load alone"])
def bench_load(reader, timed, tmp_path):
    path = tmp_path / "checkpoint.pth"
    ncsn_fast.save(WORKLOADS["v2-cifar10"].model(), path)
    timed(
        "loading 30 M weights",
        reader,
        lambda: (ncsn_fast.load if reader == "load" else torch.load)(path),
    )


@pytest.mark.parametrize("to", ["memory", "png"])
def bench_writing(to, timed, tmp_path):
    """With the cheapest chain, where writing weighs most."""
    sampler, indices = Sampler("fashion", seed=0, method="fast"), range(128)
    folders = (tmp_path / str(k) for k in itertools.count())
    actions = {
        "memory": lambda: sampler.collect(indices, progress=False),
        "png": lambda: sampling_job(sampler, next(folders), indices, to).run(
            find_place(None), False
        ),
    }
    timed("128 fast samples to", to, actions[to], len(indices))


@pytest.mark.parametrize("part", ["frozen call", "call", "network alone", "checks alone"])
@pytest.mark.parametrize("workload", ["cifar10", "cifar10-batch1", "bundled", "bundled-batch1"])
@torch.no_grad()
def bench_one_call(workload, part, timed):
    model, batch = WORKLOADS[workload].model(), WORKLOADS[workload].batch
    score, x = (
        ncsn_fast.accelerate(model),
        torch.rand(batch, *WORKLOADS[workload].shape, device=DEVICE),
    )
    score(x, 0)
    (compiled,), frozen = compiled_forms(model), ncsn_fast.accelerate(model, frozen=True)
    recording = known_module(model).calls[0][1].recording
    actions = {
        "call": lambda: score(x, 0),
        "network alone": compiled.pool.idle[-1][1].replay,
        "frozen call": lambda: frozen(x, 0),
        "checks alone": lambda: (recording.is_current(model), compiled.refresh()),
    }
    calls = 200 if workload == "bundled-batch1" or part == "checks alone" else 10
    timed(f"a call, {workload}", part, lambda: [actions[part]() for _ in range(calls)], calls)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="threads are the CPU's")
@pytest.mark.parametrize("threads", [2, 1])
@pytest.mark.parametrize("workload", ["cifar10", "cifar10-batch1"])
@torch.no_grad()
def bench_threads(workload, threads, timed):
    score, batch = ncsn_fast.accelerate(WORKLOADS[workload].model()), WORKLOADS[workload].batch
    x, before, calls = torch.rand(batch, 3, 32, 32), torch.get_num_threads(), 32 // batch
    torch.set_num_threads(threads)
    timed(
        f"threads, {workload}",
        str(threads),
        lambda: [score(x, 0) for _ in range(calls)],
        calls * batch,
    )
    torch.set_num_threads(before)
