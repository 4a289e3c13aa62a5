import math
import signal
import sys
import weakref
from dataclasses import replace

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends import choice, philox
from ncsn_fast.backends.interface import Backend
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.models.settings import geometric_ladder
from ncsn_fast.sampling.sampler import Sampler
from tests.helpers import GPU_OR_CPU, kill_when, run, tiny


@pytest.mark.slow
def test_the_bundled_model_draws_pictures():
    images = ncsn_fast.sample("fashion", 4, seed=0)
    assert (images.shape, images.dtype, images.device.type) == (
        (4, 1, 28, 28),
        torch.float32,
        "cpu",
    )
    assert 0 <= images.min() < images.max() <= 1
    assert images[..., 0, [0, -1]].mean() < 0.1 < images[..., 8:20, 8:20].mean()


@pytest.mark.parametrize(
    ("transform", "inverse"), [("logit", torch.sigmoid), ("rescaled", lambda x: (x + 1) / 2)]
)
def test_input_transforms(transform, inverse):
    states = []
    options = {"steps_per_level": 1, "step_size": 1e-30, "denoise": False, "seed": 1}
    model = tiny(input_transform=transform)
    images = ncsn_fast.sample(model, 2, callback=lambda x, _: states.append(x.cpu()), **options)
    start = philox.uniform(torch.tensor([1]), torch.arange(2), philox.START_DRAW, 64).view(
        2, 1, 8, 8
    )
    torch.testing.assert_close(images, start, atol=1e-5, rtol=0)
    torch.testing.assert_close(inverse(states[0]), start, atol=1e-5, rtol=0)


def test_only_pictures_are_clamped():
    assert ncsn_fast.sample(tiny(channels=3), 2).min() == 0
    assert ncsn_fast.sample(tiny(channels=2), 2).min() < 0
    assert ncsn_fast.sample(tiny(channels=3), 2, clamp=False).min() < 0


def test_any_score_function():
    sigmas = torch.tensor([3.0, 1.0, 0.3])
    points = ncsn_fast.sample(
        lambda x, labels: (5 - x) / (1 + sigmas[labels, None] ** 2),
        4000,
        sigmas=sigmas,
        shape=[3],
        steps_per_level=200,
        step_size=1e-2,
        seed=0,
    )
    assert points.mean() == pytest.approx(5, abs=0.04)
    assert points.std() == pytest.approx(math.sqrt(1 + 0.3**2), abs=0.02)


def test_a_callback_watches_changes_and_differentiates():
    model, seen = tiny(), []
    plain = ncsn_fast.sample(model, 3, seed=0, first=5, batch_size=2)

    def watch(x, info):
        seen.append((info.indices.tolist(), info.step, info.level))
        ncsn_fast.sample(model, len(x), seed=99)  # must not disturb the chain that called it
        torch.autograd.grad(x.requires_grad_().square().sum(), x)

    assert torch.equal(
        ncsn_fast.sample(model, 3, seed=0, first=5, batch_size=2, callback=watch), plain
    )
    levels = [0, 0, 1, 1, 2, 2, 2]
    assert seen == [(at, step, level) for at in ([5, 6], [7]) for step, level in enumerate(levels)]
    assert (
        ncsn_fast.sample(model, 1, callback=lambda x, _: torch.full_like(x, 0.25)) == 0.25
    ).all()


def test_a_callback_may_return_a_numpy_array():
    def draw(callback):
        return ncsn_fast.sample(tiny(), 2, seed=0, callback=callback)

    assert torch.equal(draw(lambda x, _: x.cpu().numpy()[..., ::-1]), draw(lambda x, _: x.flip(-1)))
    assert torch.equal(draw(lambda x, _: x.cpu().numpy().mean()), draw(None))


def test_a_network_that_leaves_the_division_to_its_sampler():
    fork, stock = tiny(divide_by_sigma=False), tiny()
    assert torch.equal(ncsn_fast.sample(fork, 2, seed=0), ncsn_fast.sample(stock, 2, seed=0))
    start, ends = torch.rand(2, 1, 8, 8), []
    for model in (fork, stock):
        torch.manual_seed(0)
        ends += ncsn_fast.anneal_Langevin_dynamics(start, model, stock.sigmas, 1, final_only=True)
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize("through_load", [False, True])
@pytest.mark.slow
def test_another_ladder_gets_a_step_size_of_its_own(through_load, tmp_path):
    def lowest_step(model, sigmas):
        ncsn_fast.save(model, tmp_path / "model.safetensors")
        if through_load:
            return Sampler(ncsn_fast.load(tmp_path, sigmas=sigmas)).schedule.steps[-2].step_size
        return Sampler(tmp_path, sigmas=sigmas).schedule.steps[-2].step_size

    model = tiny()
    model.sampling = replace(model.sampling, steps_per_level=5)
    assert lowest_step(model, model.sigmas[1:]) == 2e-5  # the end of its own ladder
    cifar = geometric_ladder(50, 0.01, 232)
    assert lowest_step(model, cifar) == pytest.approx(6.2e-6, rel=0.01)  # as published
    assert lowest_step(model, cifar / 100) == pytest.approx(6.2e-10, rel=0.01)
    assert lowest_step(tiny(conditional=True), [2, 1, 0.1]) == pytest.approx(2e-3)


def test_a_second_call_builds_nothing_and_sees_any_edit(monkeypatch):
    model = tiny()
    before = ncsn_fast.sample(model, 2, seed=0)
    monkeypatch.delattr(Backend, "program")
    assert torch.equal(ncsn_fast.sample(model, 2, seed=0), before)
    model.end_conv.weight.data[0, 3] = 0
    assert not torch.equal(ncsn_fast.sample(model, 2, seed=0), before)
    gone = weakref.ref(model)
    del model
    assert gone() is None


def test_running_out_of_memory_shrinks_the_chunk(monkeypatch):
    expected, build, room = (
        ncsn_fast.sample(tiny(), 11, seed=0, precision="fp32"),
        Backend.program,
        3,
    )

    def scarce(self, plan, batch):
        if batch > room:
            raise torch.OutOfMemoryError
        return build(self, plan, batch)

    monkeypatch.setattr(Backend, "program", scarce)
    torch.testing.assert_close(
        ncsn_fast.sample(tiny(), 11, seed=0, precision="fp32"), expected, atol=1e-4, rtol=0
    )
    room = 0
    with pytest.raises(MemoryError, match="one image"):
        ncsn_fast.sample(tiny(), 11)


def test_chunks_do_not_grow_with_n():
    sampler = Sampler(tiny(), seed=0, device="cpu")
    _, images = next(sampler.chunks(range(10**12)))
    assert len(images) <= sampler.steppers.chunk_size < 10**4


@pytest.mark.parametrize(
    ("options", "failure", "message"),
    [
        ({"n": -1}, ValueError, "n must be at least 0"),
        ({"n": 2.5}, TypeError, "whole number"),
        ({"n": 10**13}, MemoryError, "draw them in parts"),
        ({"denoise": "False"}, TypeError, "True or False"),
        ({"seed": -1}, ValueError, "seed"),
        ({"shape": (3, 8, 8)}, ValueError, "takes 1-channel"),
        ({"shape": (1, 1, 8)}, ValueError, "too small"),
        ({"step_size": -1}, ValueError, "step_size"),
        ({"steps_per_level": 0}, ValueError, "steps_per_level"),
        ({"steps_per_level": 10**9}, ValueError, "steps_per_level must be under"),
        ({"step_size": 1e6}, FloatingPointError, "diverged at level 0"),
        ({"sigmas": range(10**12, 0, -1)}, ValueError, "limit of 100,000"),
        ({"method": "fast", "evaluations": 10**9}, ValueError, "evaluations must be under"),
        ({"sigmas": [0.1, 1]}, ValueError, "descend"),
        ({"init": torch.zeros(3, 1, 8, 8)}, ValueError, "init has shape"),
        ({"method": "ddim"}, ValueError, "choose from"),
        ({"evaluations": 5}, ValueError, "budget"),
        ({"backend": "jax"}, ValueError, "choose from"),
        ({"precision": "int4"}, ValueError, "choose from"),
        ({"backend": "cpu", "precision": "fp16"}, ValueError, "cannot run"),
        ({"device": "cuda:99"}, ValueError, "not present"),
        ({"steps": 3}, TypeError, "steps"),
    ],
)
def test_bad_arguments(options, failure, message):
    with pytest.raises(failure, match=message):
        ncsn_fast.sample(tiny(), **{"n": 2} | options)


def test_no_images():
    assert ncsn_fast.sample(tiny(), 0).shape == (0, 1, 8, 8)


def test_a_missing_back_end_is_named(monkeypatch):
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match=r"C\+\+ compiler"):
        assert Sampler(tiny(), device="cpu").choice.backend_class is TorchBackend
    with pytest.raises(ValueError, match="Triton is not installed"):
        ncsn_fast.sample(tiny(), 1, backend="triton", device=GPU_OR_CPU)


@pytest.mark.slow
def test_ctrl_c_stops_it_and_the_next_call_works(tmp_path):
    script = f"""
import pathlib, signal, sys, threading, torch, ncsn_fast
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
model = ncsn_fast.load("fashion")
draw = lambda steps: ncsn_fast.sample(model, 2, seed=0, sigmas=[1, 0.01], steps_per_level=steps)
before = draw(1)
try:
    threading.Timer(0.5, pathlib.Path({str(tmp_path)!r}, "running").touch).start()
    draw(30_000)
except KeyboardInterrupt:
    sys.exit(0 if torch.equal(draw(1), before) else 1)
sys.exit(2)
"""
    status, message = kill_when(
        (tmp_path / "running").exists, sys.executable, "-c", script, signal=signal.SIGINT
    )
    assert status == 0, message


def test_importing_changes_nothing():
    script = """
import os, sys, ncsn_fast
assert "torch" not in sys.modules
import torch
state = lambda: (
    dict(os.environ), torch.get_num_threads(), torch.is_grad_enabled(),
    torch.get_rng_state().tolist(), torch.get_float32_matmul_precision(),
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32,
)
before = state()
from ncsn_fast import *
assert state() == before and not torch.cuda.is_initialized()
print("unchanged")
"""
    assert run(sys.executable, "-c", script).stdout == "unchanged\n"
