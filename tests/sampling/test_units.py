"""Images, states, scores and sigmas are all in the data's own units."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import ncsn_fast
from ncsn_fast.checkpoint.native import read_safetensors
from testbed.accuracy import error
from tests.goldens import DATA, arrays
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny
from tests.training.test_train import BARS, SMALL

RANGES = [(-400.0, 600.0), (-3e-5, 1e-5)]


def twins(low, high, **traits):
    """A model of data in [0, 1], and the same model of that data mapped to [low, high]."""
    plain, mapped = tiny(**traits), tiny(**traits)
    mapped.sigmas *= high - low
    step_size = plain.sampling.step_size * (high - low) ** 2
    mapped.sampling = replace(plain.sampling, step_size=step_size, data_range=(low, high))
    return plain, mapped


@pytest.mark.parametrize(("low", "high"), RANGES)
@pytest.mark.parametrize("conditional", [False, True])
def test_the_score_follows_the_chain_rule(low, high, conditional):
    plain, mapped = twins(low, high, conditional=conditional)
    u = torch.rand(2, 1, 8, 8, requires_grad=True)
    expected = plain(u, 1) / (high - low)
    (gradient,) = torch.autograd.grad(expected.square().sum(), u)
    for score in (mapped, *(ncsn_fast.accelerate(mapped, backend=b) for b in ("cpu", "torch"))):
        found = score(low + (high - low) * u, 1)
        assert error(found, expected) < 1e-4
        assert error(torch.autograd.grad(found.square().sum(), u)[0], gradient) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), RANGES)
@torch.no_grad()
def test_the_gpu_kernels_map_the_range(low, high):
    mapped, x = twins(low, high, width=8)[1], low + (high - low) * torch.rand(1, 1, 8, 8)
    score = ncsn_fast.accelerate(mapped, backend="triton", precision="fp16")
    assert error(score(x.to(DEVICE), 1), mapped(x, 1)) < 5e-3


@pytest.mark.parametrize(("low", "high"), RANGES)
@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("method", ["fast", pytest.param("langevin", marks=pytest.mark.slow)])
def test_the_chain_and_its_callback(low, high, conditional, method):
    def draw(model):
        seen = []
        options = {"method": method, "precision": "fp32", "clamp": False, "seed": 0}
        images = ncsn_fast.sample(model, 2, callback=lambda *step: seen.append(step), **options)
        return images, *seen[1]

    # The usual top sigma of 2 lies just on the line at which `fast` spreads its steps otherwise.
    models = twins(low, high, conditional=conditional, top=3.0)
    (plain, u, plain_info), (mapped, x, info) = map(draw, models)
    assert error((mapped - low) / (high - low), plain) < 1e-4
    assert error((x - low) / (high - low), u) < 1e-4
    assert info.sigma == pytest.approx((high - low) * plain_info.sigma)
    assert info.step_size == pytest.approx((high - low) ** 2 * plain_info.step_size)


@pytest.mark.parametrize(
    ("options", "top", "step_size"),
    [
        ({"sigmas": [700, 5], "step_size": 3}, 700, 3),
        ({"preset": "ncsnv2-cifar10", "image_size": 8, "width": 4}, 50_000, 6.2),
        ({"init": tiny(), "width": None}, 2000, 20),
    ],
    ids=["the user's", "a preset's", "a picture model's"],
)
def test_training_puts_the_noise_levels_in_the_datas_units(tmp_path, options, top, step_size):
    model = ncsn_fast.train(1000 * BARS - 400, tmp_path, steps=1, **SMALL | options)
    assert (model.sigmas[0].item(), model.sampling.step_size) == pytest.approx((top, step_size))


@pytest.mark.parametrize("method", ["langevin", "fast"])
def test_version_1_gives_the_same_samples_and_its_outputs_extend(shell, method):
    shutil.copytree(DATA / "signed_v1", "old")
    line = f"sample old --device cpu --method {method} --out old/{method}.npy --n 3"
    assert "step_size is" in shell(f"{line} --step-size 1e-3", fails=True)
    assert shell(line).startswith("1 new")
    expected = arrays(DATA / "signed_v1/expected.npz")[method]
    assert error(torch.tensor(np.load(f"old/{method}.npy")), expected) < 1e-4


def test_an_output_of_version_1_is_not_extended_by_another_method(shell):
    shutil.copytree(DATA / "signed_v1", "old")
    line = "sample old --device cpu --method fast --out old/langevin.npy --n 3"
    assert "records another run" in shell(line, fails=True)


def test_a_run_of_version_1_resumes_in_the_datas_units(tmp_path):
    folder = shutil.copytree(DATA / "signed_v1", tmp_path / "run")
    options = SMALL | {"width": 2, "sigmas": [2, 0.3, 0.01]}  # the command that began it
    for steps in (2, 3):
        model = ncsn_fast.train(1000 * BARS - 400, folder, steps=steps, **options)
        assert model.sigmas.tolist() == pytest.approx([2000, 300, 10])
    assert read_safetensors(folder / "model.safetensors")[1]["format_version"] == 2


@torch.no_grad()
def test_narrow_data_far_from_zero():
    mapped, x = twins(300.0, 300.03)[1], 300 + 0.03 * torch.rand(2, 1, 8, 8)
    for backend in ("cpu", "torch"):
        assert error(ncsn_fast.accelerate(mapped, backend=backend)(x, 1), mapped(x, 1)) < 1e-4


@torch.no_grad()
def test_a_range_that_half_precision_cannot_hold_is_computed_in_float32():
    half, x = twins(0.0, 4095.0)[1].half(), 4095 * (1 + 30 * torch.randn(2, 1, 8, 8))
    found = ncsn_fast.accelerate(half, backend="cpu")(x, 0)
    assert error(found, half.float()(x, 0)) < 1e-4
