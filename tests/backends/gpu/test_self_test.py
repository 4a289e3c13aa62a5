"""A new program is compared with the torch back end, here on the real kernels."""

from functools import partial

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.candidates import SMALL
from ncsn_fast.backends.interface import UpdateKind
from ncsn_fast.backends.self_test import WrongResult, build_and_test
from ncsn_fast.runtime.captured import CapturedProgram, Work
from tests.backends.gpu.faults import FAULTS, plant
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny
from tests.kernels.triton.rig import every_operation, force


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    """Tuning makes checks of its own, which a warm cache would skip."""
    force(monkeypatch, SMALL)


@torch.no_grad()
def build(first_bias=0.0):
    module = every_operation(0, 8)
    module.a.bias += first_bias
    work = Work(module.plan((1, 3, 5, 4)), "fp16", 1, UpdateKind(masked=True, extended=True))
    return build_and_test(
        partial(CapturedProgram, work=work, examples=[torch.tensor(0.0), torch.tensor(2)]),
        TritonBackend(DEVICE, "fp16"),
        work.plan,
    )


@pytest.mark.parametrize("fault", [name for name in FAULTS if name not in ("race", "compiler")])
@pytest.mark.slow
def test_a_planted_fault_is_caught(fault, monkeypatch):
    with pytest.raises(WrongResult, match=plant(monkeypatch, fault)):
        build()


@pytest.mark.slow
def test_weights_that_overflow_neither_fail_it_nor_hide_a_fault(monkeypatch):
    stepper = build(first_bias=1e6)
    stepper.replay()
    assert stepper.program.outputs[0].isnan().all()
    with pytest.raises(WrongResult, match=plant(monkeypatch, "resize")):
        build(first_bias=1e6)


def test_a_back_end_asked_for_by_name_raises_with_the_whole_cause(monkeypatch):
    with pytest.raises(RuntimeError, match=plant(monkeypatch, "compiler")):
        ncsn_fast.sample(tiny(side=4), 1, backend="triton")
