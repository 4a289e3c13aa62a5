"""fp8 on whole networks: by the kernels on a card that has it, and else as torch simulates it."""

from unittest import mock

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends import choice
from ncsn_fast.backends.fp8 import takes_fp8
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.sampling.chain import Chain
from testbed.accuracy import error
from testbed.workloads import plan_of
from tests.goldens import TRAINED, reference
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny

HAS_FP8 = DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
BACKEND = {"backend": None if HAS_FP8 else "torch"}


@pytest.mark.parametrize("levels", [10, None])
def test_it_covers_half_of_the_arithmetic(levels):
    plan = plan_of(Architecture(3, 128, norm_levels=levels), 1, 32, 32)
    assert sum(conv.flops for conv in plan.convs if takes_fp8(conv, plan)) > plan.flops / 2


@pytest.mark.parametrize("name", TRAINED)
@torch.no_grad()
def test_trained_models(name):
    model, case = reference(name)
    scores = [ncsn_fast.accelerate(model, precision=p, **BACKEND) for p in ("fp16", "fp8")]
    half, quarter = (error(s(case["x"].to(DEVICE), case["labels"]), case["score"]) for s in scores)
    assert half < quarter < 2e-2


def past_fp8s_range(factor):
    model = tiny(levels=5, top=0.05)
    model.res4[1].conv2.bias.data += factor * 448
    return model


@pytest.mark.parametrize(("factor", "fallback"), [(4, "fp16"), (400, "fp32")])
@torch.no_grad()
def test_a_call_past_its_range_is_repeated(factor, fallback):
    model, x = past_fp8s_range(factor), torch.rand(1, 1, 8, 8)
    with pytest.warns(ncsn_fast.FallbackWarning, match=f"in {fallback}"):
        found = ncsn_fast.accelerate(model, precision="fp8", **BACKEND)(x.to(DEVICE), 0)
    assert error(found, model(x, 0)) < 5e-3
    assert ncsn_fast.fallback_counts(model) == {fallback: 1}


def test_a_chain_past_its_range_tries_again_when_its_state_has_halved():
    model, options = past_fp8s_range(4), {"seed": 0, "clamp": False, **BACKEND}
    peaks = [8, 6, 3, 2, 1, 1, 1, 1, 1, 1, 1]  # before each step but the first, which starts at 10
    options |= {
        "init": 10 * torch.eye(8)[None],
        "callback": lambda x, info: x * peaks[info.step] / x.abs().max(),
    }
    spying = mock.patch.object(Chain, "_take_steps", autospec=True, side_effect=Chain._take_steps)
    with spying as spy, pytest.warns(ncsn_fast.FallbackWarning, match="in fp16"):
        found = ncsn_fast.sample(model, 2, precision="fp8", **options)
    assert torch.equal(found, ncsn_fast.sample(model, 2, precision="fp16", **options))
    steppers = [call.args[1] for call in spy.call_args_list]
    in_fp8 = [call.args[3].start for call in spy.call_args_list if call.args[1] is steppers[0]]
    assert in_fp8 == [0, 3, 5]


@pytest.mark.parametrize(
    ("device", "capability", "backend", "cause"),
    [
        ("cpu", None, None, "simulates"),
        ("cpu", None, "cpu", "fp32"),
        ("cpu", None, "triton", "interpreter|NVIDIA"),
        ("cuda", (8, 6), None, "Ada or Hopper"),
        ("cuda", (8, 0), "triton", "Ada or Hopper"),
        ("cuda", (8, 9), "cuda", "Hopper cards"),
    ],
)
def test_it_is_refused_where_it_cannot_run(device, capability, backend, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.raises(ValueError, match=cause):
        choice.choose(torch.device(device), backend, "fp8")


def test_ada_takes_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert choice.choose(torch.device("cuda"), None, "fp8").backend == "triton"
