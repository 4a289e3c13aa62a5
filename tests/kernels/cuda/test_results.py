"""The CUDA kernel against PyTorch, on a Hopper card, or with no GPU on the host model."""

import math
import random
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

import ncsn_fast
from ncsn_fast.backends.gpu import backend
from ncsn_fast.backends.gpu.candidates import candidates_for
from ncsn_fast.backends.gpu.cuda import CudaBackend
from testbed.accuracy import error
from tests.goldens import reference
from tests.helpers import needs_hopper, quick_then_slow
from tests.kernels.cuda import host
from tests.kernels.cuda.layers import CUDA_TILES, random_layer
from tests.kernels.triton import rig
from tests.kernels.triton.rig import DEVICE, Layers, conv, evaluate, labels_for

pytestmark = [needs_hopper, pytest.mark.usefixtures("_no_gradients")]
ON_HOST = DEVICE.type == "cpu"
LARGEST = {"images": 3, "side": 20} if ON_HOST else {"images": 150, "side": 40}


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    if ON_HOST:
        host.install(monkeypatch)


def use_tile(monkeypatch, tile):
    def choose(bound, card):
        return tile if bound.own_prologue else candidates_for(bound, card)[0]

    monkeypatch.setattr(backend, "tune", lambda *_: choose)


@pytest.mark.parametrize("seed", quick_then_slow(range(60), 1))
def test_a_random_layer(seed):
    module, shape = random_layer(random.Random(seed), **LARGEST)
    plan = module.plan(shape)
    precision = "fp8" if seed % 4 == 3 else "fp16"
    trial = rig.trials(plan, precision, ["tested"], CudaBackend)["tested"]
    assert trial.bound.own_prologue
    assert trial.is_right(CUDA_TILES[seed % len(CUDA_TILES)])


@pytest.mark.slow
@pytest.mark.skipif(not ON_HOST, reason="a hang would hold the GPU")
@pytest.mark.parametrize(
    "edit",
    [
        ("products.cuh", "wgmma_wait<1>", "wgmma_wait<2>"),
        ("products.cuh", "if (row == 0) leave(halos_.freed[last_halo]);", ""),
        ("ring.cuh", "freed[place.slot].wait_for_end_of(place.lap ^ 1);", ""),
        ("ring.cuh", "filled[place.slot].wait_for_end_of(place.lap);", ""),
    ],
    ids=["freed too soon", "never freed", "filled too soon", "read too soon"],
)
def test_the_model_catches_a_planted_fault(edit, monkeypatch):
    def forward(m, x, labels):
        return m.tested(F.elu(m.first(x)))

    plan = Layers(forward, first=conv(3, 128), tested=conv(128, 128)).plan((3, 3, 8, 8))
    trial = rig.trials(plan, "fp16", ["tested"], CudaBackend)["tested"]
    assert trial.is_right(CUDA_TILES[2])
    host.install(monkeypatch, edit)
    with suppress(host.Faulted):
        assert not trial.is_right(CUDA_TILES[2])


@pytest.mark.slow
@pytest.mark.parametrize("tile", CUDA_TILES[:: 4 if ON_HOST else 1], ids=str)
@pytest.mark.parametrize("family", ["ncsn", "unet"])
def test_a_network_among_the_triton_kernels(family, tile, monkeypatch):
    use_tile(monkeypatch, tile)
    seed = CUDA_TILES.index(tile)
    module = rig.every_operation(seed, 72) if family == "ncsn" else rig.unet_operations(80, 24)
    x = torch.rand(3, 3, 18, 22)
    (found,) = evaluate(CudaBackend(DEVICE, "fp16"), module, x).outputs
    assert error(found, module(x, labels_for(x))) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "value"), [("fp16", math.nan), ("fp16", math.inf), ("fp8", 3e4)]
)
def test_a_value_out_of_range_reaches_the_output_of_its_image_alone(precision, value):
    def forward(m, x, labels):
        return m.b(torch.relu(F.avg_pool2d(m.a(x), 2)))

    module, x = Layers(forward, a=conv(3, 64), b=conv(64, 64)), torch.rand(3, 3, 16, 16)
    x[1, 0, 5, 5] = value
    (found,) = evaluate(CudaBackend(DEVICE, precision), module, x).outputs
    assert found.isfinite().flatten(1).all(1).tolist() == [True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ncsn_cifar", "ncsnv2_cifar", "ncsn_fashion"])
def test_a_published_network_is_right_and_repeats(name):
    model, case = reference(name)
    score = ncsn_fast.accelerate(model, backend="cuda")
    x, labels = case["x"].repeat(60, 1, 1, 1).cuda(), case["labels"].repeat(60)
    first = score(x, labels)
    assert error(first, case["score"].repeat(60, 1, 1, 1)) < 5e-3
    assert all(torch.equal(score(x, labels), first) for _ in range(50))
