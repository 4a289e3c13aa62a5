"""U-Nets that users bring as their own modules: one call through `accelerate`, and by each peer."""

import time
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import ncsn_fast
from bench.contenders import compiled, on_openvino
from ncsn_fast.compiler.summary import unfused_flops
from testbed.accuracy import error
from testbed.workloads import DEVICE, UNETS

CONTENDERS = ["accelerate", "accelerate, frozen", "its own code", "compile", "openvino"]
CALLS = 3 if DEVICE.type == "cpu" else 20


class OnRealTensors(nn.Module):
    """The peers' compilers convert neither complex tensors nor diffusers' result."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, level):
        return as_real(getattr(self.module, "on_parts", self.module)(x, level))


def as_real(result):
    """With the real and imaginary parts of each complex channel as two channels."""
    result = result if isinstance(result, torch.Tensor) else result.sample
    return (
        torch.view_as_real(result).movedim(-1, 2).flatten(1, 2) if result.is_complex() else result
    )


@pytest.fixture(scope="module")
@torch.no_grad()
def case(unet):
    workload = UNETS[unet]
    model, arguments = workload.model(), workload.arguments(workload.batch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return workload, model, arguments, as_real(model(*arguments))


def make_call(contender, model, x, level):
    if contender.startswith("accelerate"):
        return partial(ncsn_fast.accelerate(model, frozen="frozen" in contender), x, level)
    if contender == "its own code":
        return partial(model, x, level)
    model, x = OnRealTensors(model), as_real(x).contiguous()
    if contender == "compile":
        dtype = torch.float32 if DEVICE.type == "cpu" else torch.float16
        return partial(compiled(model, x, dtype), x, level)
    if DEVICE.type != "cpu" or find_spec("openvino") is None:
        pytest.skip("OpenVINO is for the CPU, and comes with the [bench] extra")
    return partial(on_openvino(model, (x, level), "f32"), x, level)


@pytest.mark.parametrize("contender", CONTENDERS)
@torch.no_grad()
def bench_unet(unet, case, contender, timed):
    workload, model, arguments, expected = case
    start = time.perf_counter()
    call = make_call(contender, model, *arguments)
    figures = {"batch": workload.batch, "error": error(as_real(call()), expected)}
    if contender != "accelerate, frozen":  # which finds the work done
        figures["first call s"] = time.perf_counter() - start
    if contender == "accelerate":
        plan = workload.plan(workload.batch)
        fused = plan.flops * plan.images
        figures["convolutions fused"] = fused / (fused + unfused_flops(plan)["conv2d"])
    timed(
        unet, contender, lambda: [call() for _ in range(CALLS)], CALLS * workload.batch, **figures
    )
