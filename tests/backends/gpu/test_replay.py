"""A captured step, replayed with its arguments frozen, is the eager chain."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

import ncsn_fast
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.program import run_all
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU, tiny


def record(backend, action):
    """As a CUDA graph does: launches are noted and not run, and no value may reach the host."""
    launches, launch = [], InterpretedFunction.run

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.is_view:
                return operator(*args, **(kwargs or {}))
            assert operator is torch.ops.aten.copy_.default, f"{operator} allocates or synchronises"
            launches.append(partial(operator, *args))
            return args[0]

    def note(*args, **kwargs):
        launches.append(partial(launch, *args, **kwargs))

    with Recorder(), mock.patch.object(InterpretedFunction, "run", note):
        action()
    assert len(launches) > 75
    return partial(run_all, launches)


@pytest.mark.slow
def test_one_capture_serves_every_step_seed_and_method(monkeypatch):
    if GPU_OR_CPU.type == "cpu":
        monkeypatch.setattr(TritonBackend, "capture", record)
    draw = partial(ncsn_fast.sample, tiny(side=4, levels=2, conditional=True), 1, clamp=False)
    for options in (
        {"seed": 1, "steps_per_level": 1},
        {"seed": 2, "first": 9, "method": "fast", "evaluations": 3, "denoise": False},
    ):
        replayed = draw(backend="triton", precision="fp32", **options)
        assert error(replayed, draw(backend="torch", device="cpu", **options)) < 1e-4
