"""A forward pass and the gradient in x, as solvers of inverse problems take it."""

import copy

import pytest
import torch

import ncsn_fast
from bench.bench_unets import as_real
from bench.machine import PeakMemory
from testbed.accuracy import error
from testbed.official_style import copy_of
from testbed.workloads import DEVICE, UNETS, WORKLOADS

NETWORKS = [
    "cifar10",
    "v2-cifar10",
    "cifar10-batch1",
    "bundled",
    "width40",
    "ddpm-cifar10",
    "ncsnpp-cifar10",
]
LEAST_FLOPS_A_ROUND = 1e11


def compiled(model):
    """Channels-last, with the norm as one affine map and no gradients kept for the weights."""
    torch.compiler.reset()
    module = copy.deepcopy(model).to(memory_format=torch.channels_last).requires_grad_(False)
    fast = torch.compile(module, dynamic=False, fullgraph=True)

    def score(x, labels):
        with torch.autocast(DEVICE.type, torch.float16, enabled=DEVICE.type == "cuda"):
            return fast(x.contiguous(memory_format=torch.channels_last), labels)

    return score


def gradient(score, x, labels, upstream):
    return torch.autograd.grad(as_real(score(x, labels)), x, upstream)[0]


@pytest.mark.parametrize("contender", ["accelerate", "eager", "compile"])
@pytest.mark.parametrize("network", NETWORKS)
def bench_gradient(network, contender, timed):
    workload = (WORKLOADS | UNETS)[network]
    model, (x, labels) = workload.model(), workload.arguments(workload.batch)
    plain = copy_of(model) if network in WORKLOADS else model
    x, upstream = x.requires_grad_(), torch.randn_like(x)
    expected = gradient(plain, x[:1], labels[:1], upstream[:1])
    calls = max(1, round(LEAST_FLOPS_A_ROUND / workload.plan(1).flops / len(x)))
    if contender == "accelerate":
        score = ncsn_fast.accelerate(plain)
    else:  # frozen weights spare eager PyTorch some of the tensors that it would keep
        score = compiled(model) if contender == "compile" else plain.requires_grad_(False)
    memory = PeakMemory()
    found = gradient(score, x, labels, upstream)
    timed(
        f"gradient, {network}",
        contender,
        lambda: [gradient(score, x, labels, upstream) for _ in range(calls)],
        calls * len(x),
        memory,
        warm=True,
        batch=len(x),
        error=error(found[:1], expected),
    )
