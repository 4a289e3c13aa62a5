"""Graphs, streams and full chunks on a GPU. Other tests also move to the GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.interface import UpdateKind
from ncsn_fast.sampling.sampler import Sampler
from testbed.accuracy import error
from tests.goldens import golden
from tests.helpers import tiny

pytestmark = pytest.mark.gpu


def test_the_graph_is_the_eager_chain(monkeypatch):
    replayed = ncsn_fast.sample(tiny(width=64, side=16), 40, seed=0)
    monkeypatch.setattr(TritonBackend, "capture", lambda self, action: action)
    assert torch.equal(ncsn_fast.sample(tiny(width=64, side=16), 40, seed=0), replayed)


def test_a_step_neither_allocates_nor_waits():
    with Sampler(tiny(width=32)).steppers.stepper(4, UpdateKind(), "fp16") as stepper:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            stepper.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@torch.no_grad()
def test_a_full_chunk_is_right_and_repeats_exactly():
    model, case = golden("ncsn_cifar")
    score, x = ncsn_fast.accelerate(model), case["x"].repeat(125, 1, 1, 1).cuda()
    first = score(x, case["labels"].repeat(125))
    assert error(first, case["score"].repeat(125, 1, 1, 1)) < 5e-3
    assert all(torch.equal(score(x, case["labels"].repeat(125)), first) for _ in range(50))


@torch.no_grad()
def test_fp32_is_fp32():
    model, case = golden("ncsnv2_deeper")
    assert (
        error(
            ncsn_fast.accelerate(model, precision="fp32")(case["x"].cuda(), case["labels"]),
            case["score"],
        )
        < 1e-4
    )


def test_threads_on_their_own_streams():
    model, inputs = tiny(width=32).cuda(), torch.rand(60, 2, 1, 8, 8).cuda()
    score = ncsn_fast.accelerate(model, precision="fp32")
    torch.cuda.synchronize()

    def call(x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return score(x, 1).cpu()

    with ThreadPoolExecutor(2) as workers:
        found = torch.cat(list(workers.map(call, inputs)))
    assert error(found, model(inputs.flatten(0, 1), 1)) < 5e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@torch.no_grad()
def test_the_second_gpu():
    model, x = tiny(width=32), torch.rand(2, 1, 8, 8)
    found = ncsn_fast.accelerate(model)(x.to("cuda:1"), 0)
    assert (found.device.index, torch.cuda.current_device()) == (1, 0)
    assert error(found, model(x, 0)) < 5e-3
    first, second = (ncsn_fast.sample(model, 2, seed=0, device=f"cuda:{k}") for k in (0, 1))
    assert error(first, second) < 5e-3
