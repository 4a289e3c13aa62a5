"""Activations past 65504 give the right result, with no option set."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import ncsn_fast
from testbed.accuracy import error
from tests.goldens import golden
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny

BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.slow)]


def in_fp32(model, x, backend):
    """The score asked for in fp16, which must be seen to have fallen back."""
    score = ncsn_fast.accelerate(model, precision="fp16", backend=backend)
    with pytest.warns(ncsn_fast.FallbackWarning, match="in fp32"):
        found = score(x.to(DEVICE), 0)
    assert ncsn_fast.fallback_counts(score) == {"fp32": len(x)}
    return found


def loud(**traits):
    """Its refine blocks, which have no norms, carry values near 1e6."""
    model = tiny(**traits)
    model.refine3.msf.convs[0].weight.data *= 1.2e6
    return model


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_activations_near_a_million(backend):
    model, x, peaks = loud(), torch.rand(1, 1, 8, 8), []
    hook = model.refine4.register_forward_hook(lambda _, __, y: peaks.append(y.abs().max()))
    expected = model(x, 0)
    hook.remove()
    assert 3e5 < peaks[0] < 3e7
    assert error(in_fp32(model, x, backend), expected) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_an_overflow_that_an_activation_would_hide(backend):
    model, x = tiny(activation="relu"), torch.rand(1, 1, 8, 8)
    model.res4[1].conv2.bias.data[0] = -1e5  # stored as -inf, and the ReLUs read it as 0
    model.res4[1].conv2.bias.data[1] = 1e4
    model.refine1.adapt_convs[0].get_submodule("2_2_conv").weight.data[0].abs_().mul_(100)
    assert error(in_fp32(model, x, backend), model(x, 0)) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_planes_too_flat_for_fp16(backend):
    """With circular padding no border stands out, and fp16's step at 200 is most of the signal."""
    model, x = tiny(circular_convs=frozenset({"begin_conv"})), 100 + 0.1 * torch.randn(1, 1, 8, 8)
    assert error(in_fp32(model, x, backend), model(x, 0)) < 1e-3


def test_a_chain_repeats_in_fp32_what_overflows():
    options = {"seed": 0, "clamp": False, "backend": "torch" if DEVICE.type == "cpu" else None}
    model = loud()
    with pytest.warns(ncsn_fast.FallbackWarning, match="in fp32") as warned:
        half, full = (
            ncsn_fast.sample(model, 2, precision=name, **options) for name in ("fp16", "fp32")
        )
    assert len(warned) == 1
    assert ncsn_fast.fallback_counts(model) == {"fp32": 2 * 7}
    assert error(half, full) < 1e-4


@torch.no_grad()
def test_a_nan_input_is_no_overflow():
    score = ncsn_fast.accelerate(tiny(), precision="fp16", backend="torch")
    assert score(torch.full((1, 1, 8, 8), torch.nan), 0).isnan().all()
    assert ncsn_fast.fallback_counts(score) == {}


FLAT, LOUD = (100, 0.1, (640, 320)), (0.5, 348, (64, 48))
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "precision", "tolerance", "mean", "deviation", "size"),
    [
        ("cpu", "fp32", 1e-4, *LOUD),
        ("torch", "fp16", 5e-3, *LOUD),
        slow("triton", "fp16", 5e-3, *LOUD),
        slow("cpu", "fp32", 1e-4, *FLAT),
        slow("torch", "fp16", 5e-3, *FLAT),
        # The interpreter is far too slow for this size.
        pytest.param("triton", "fp16", 5e-3, *FLAT, marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_large_inputs(backend, precision, tolerance, mean, deviation, size):
    model, x = golden("ncsnv2_deepest_odd")[0], mean + deviation * torch.randn(1, 2, *size)
    score = ncsn_fast.accelerate(model, precision=precision, backend=backend)
    too_flat = precision == "fp16" and mean > 256 * deviation
    with pytest.warns(ncsn_fast.FallbackWarning) if too_flat else nullcontext():
        found = score(x.to("cpu" if backend == "cpu" else DEVICE), 0)
    assert error(found, model.double()(x.double(), 0)) < tolerance
