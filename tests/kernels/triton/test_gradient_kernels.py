"""Backward passes on the Triton kernels: on the GPU if there is one, else interpreted."""

import pytest
import torch
import torch.nn.functional as F

from ncsn_fast.backends.gpu import candidates
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.portable import TorchBackend
from ncsn_kernels.max_pool_gradient import max_pool_gradient
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.kernels.triton.rig import (
    GUARD,
    every_operation,
    force,
    gradient_plan,
    labels_for,
    unet_operations,
)

NETWORKS = {
    "ncsn, circular": lambda: (every_operation(1, 24), (9, 5)),
    "ncsn": lambda: (every_operation(2, 20), (6, 10)),
    "ncsn, in several spans": lambda: (every_operation(4, 64), (17, 19)),
    "unet": lambda: (unet_operations(16, 8), (6, 10)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "fp32") for name in NETWORKS), ("unet", "fp16")]
)
@torch.no_grad()
def test_they_are_as_the_torch_back_end_defines_them(name, precision, guard_bands, monkeypatch):
    force(monkeypatch, candidates.CUDNN if precision == "fp32" else candidates.SMALL)
    module, size = NETWORKS[name]()
    x = torch.rand(3, 3, *size)
    plan, upstream = gradient_plan(module.plan(x.shape), DEVICE), torch.randn_like(x)
    found = []
    for backend in TritonBackend(DEVICE, precision), TorchBackend(DEVICE, "fp32"):
        program = backend.program(plan, 2)
        for target, value in zip(program.inputs, (x, labels_for(x), upstream), strict=True):
            target.copy_(value)
        program.run()
        found.append(program.outputs[1])
    assert error(*found) < (1e-4 if precision == "fp32" else 5e-3)
    assert all(t[:GUARD].isnan().all() and t[-GUARD:].isnan().all() for t in guard_bands)


def test_the_max_pools_ties_go_to_the_first():
    x = torch.randint(4, (2, 7, 6, 16), device=DEVICE).half()
    upstream, found = torch.randint_like(x, -9, 9), torch.empty_like(x)
    max_pool_gradient(x, upstream, torch.empty_like(x, dtype=torch.int8), found)
    planes = x.float().permute(0, 3, 1, 2).requires_grad_()
    F.max_pool2d(planes, 5, 1, 2).backward(upstream.float().permute(0, 3, 1, 2))
    assert torch.equal(found.float(), planes.grad.permute(0, 2, 3, 1))
