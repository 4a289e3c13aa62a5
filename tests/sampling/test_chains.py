"""`sample` against the official sampler's chains."""

import math

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends import philox
from ncsn_fast.backends.cpu import CpuBackend
from ncsn_kernels import _cpu
from testbed.accuracy import error
from tests.goldens import CHAINS, DATA, arrays, golden

pytestmark = pytest.mark.parametrize("name", CHAINS)


def chain_error(name, images=2, **options):
    """After each step, the update's own noise is swapped for the golden's."""
    model, chain, states = golden(name)[0], arrays(DATA / "chains" / f"{name}.npz"), []

    def swap_noise(x, info):
        if info.step < len(chain["noise"]):
            ours = philox.normal(torch.tensor([4]), info.indices, info.step + 1, x[0].numel())
            swap = chain["noise"][info.step, :images] - ours.view_as(x)
            x += math.sqrt(2 * info.step_size) * swap.to(x)
        states.append(x)

    options |= {key: chain[key] for key in ("steps_per_level", "step_size")}
    options |= {"init": chain["x0"][:images], "denoise": True, "clamp": False}
    denoised = ncsn_fast.sample(model, images, seed=4, callback=swap_noise, **options)
    assert ncsn_fast.fallback_counts(model) == {}
    return max(
        error(states[-2], chain["last_state"][:images]), error(denoised, chain["denoised"][:images])
    )


def test_torch(name):
    assert chain_error(name, backend="torch", precision="fp32") < 1e-5


@pytest.mark.parametrize("isa", _cpu.instruction_sets(), ids=lambda isa: isa.name)
def test_cpu(name, isa, monkeypatch):
    monkeypatch.setattr(CpuBackend, "isa", isa)
    assert chain_error(name, backend="cpu") < 1e-5


@pytest.mark.slow
@pytest.mark.exhaustive
def test_triton_in_fp16(name):
    assert chain_error(name, images=1, backend="triton", precision="fp16") < 5e-3
