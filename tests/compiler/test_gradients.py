"""Backward passes through `accelerate`, against autograd in float64."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ncsn_fast
from ncsn_fast import FallbackWarning
from ncsn_fast.compiler.gradient_operations import WeightGradient
from ncsn_fast.runtime import gradients
from ncsn_fast.runtime.registry import compiled_forms
from testbed.accuracy import error
from tests.goldens import DATA
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny
from tests.kernels.triton.rig import Layers, conv

IN_FP16 = {"precision": "fp16", "backend": None if DEVICE.type == "cuda" else "torch"}


def small_network():
    def forward(m, x, labels):
        h = m.a(x)
        return m.c(F.elu(h + m.b(F.silu(m.norm(h)))))

    layers = {"a": conv(2, 12), "b": conv(12, 12), "c": conv(12, 2), "norm": nn.GroupNorm(3, 12)}
    return Layers(forward, **layers).to(DEVICE)


def arguments(images=3):
    return torch.rand(images, 2, 7, 6, device=DEVICE), torch.zeros(
        images, dtype=torch.int64, device=DEVICE
    )


def in_x(score, x, labels, upstream):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(score(x, labels), x, upstream)[0]


def in_float64(module, x, labels, upstream):
    x, labels, upstream = x.cpu().double(), labels.cpu(), upstream.cpu().double()
    return in_x(copy.deepcopy(module).cpu().double(), x, labels, upstream)


@pytest.fixture
def _all_fused(monkeypatch):
    """A gradient in x must not come from running the graph again in PyTorch."""
    monkeypatch.setattr(gradients, "_by_pytorch", None)


@pytest.mark.usefixtures("_all_fused")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("ncsn_fashion", (15, 9)), ("ncsnv2_fashion", (28, 28)), ("ncsnpp_fashion", (28, 28))],
)
def test_trained_weights_at_the_lowest_sigma(name, shape):
    model = ncsn_fast.load(DATA / "trained" / name)
    clean = ncsn_fast.sample("fashion", 5, method="fast", evaluations=10, seed=0, device="cpu")
    x = (clean + model.sigmas[-1] * torch.randn_like(clean))[..., : shape[0], : shape[1]]
    lowest = model.sigmas[-1] if name == "ncsnpp_fashion" else torch.tensor(len(model.sigmas) - 1)
    given = x.to(DEVICE), lowest.expand(5).to(DEVICE), torch.randn_like(x).to(DEVICE)
    exact, model = in_float64(model, *given), model.to(DEVICE)
    for options, tolerance in ({"precision": "fp32"}, 1e-4), (IN_FP16, 1e-2):
        found = in_x(ncsn_fast.accelerate(model, **options), *given)
        errors = torch.tensor([error(a[None], b[None]) for a, b in zip(found, exact, strict=True)])
        # Rounding can change which pixel a max pool takes, and in fp16 it does so in every image.
        if name == "ncsnv2_fashion":
            assert errors.median() < (0.1 if options is IN_FP16 else tolerance)
        else:
            assert errors.max() < tolerance


@pytest.mark.usefixtures("_all_fused")
def test_in_fp16_each_images_gradient_may_have_any_scale():
    module, (x, labels) = small_network(), arguments(5)
    scales = torch.tensor([1e-30, 1e-9, 1, 1e30, 0], device=DEVICE).view(-1, 1, 1, 1)
    upstream = scales * torch.randn_like(x)
    found = in_x(ncsn_fast.accelerate(module, **IN_FP16), x, labels, upstream)
    assert error(found[:4], in_float64(module, x, labels, upstream)[:4]) < 3e-3
    assert not found[4].any()


@pytest.mark.parametrize("gain", [1e-7, 1e5])
def test_a_jacobian_outside_fp16s_range_is_taken_in_fp32(gain):
    module, (x, labels) = small_network(), arguments()
    module.c.weight.data *= gain
    upstream = torch.randn_like(x)
    with pytest.warns(FallbackWarning, match="in fp32"):
        found = in_x(ncsn_fast.accelerate(module, **IN_FP16), x, labels, upstream)
    assert error(found, in_float64(module, x, labels, upstream)) < 1e-3


@pytest.mark.usefixtures("_all_fused")
def test_several_forward_passes_before_any_backward_one():
    module, (x, labels) = small_network(), arguments()
    score, upstream = ncsn_fast.accelerate(module, precision="fp32"), torch.randn_like(x)

    def chain(score):
        return lambda x, labels: score(x + score(x, labels), labels) * score(2 * x, labels)

    expected = in_x(chain(copy.deepcopy(module).double()), x.double(), labels, upstream.double())
    assert error(in_x(chain(score), x, labels, upstream), expected) < 1e-4
    y = score(x.requires_grad_(), labels)
    first, second = (torch.autograd.grad(y, x, k * upstream, retain_graph=True)[0] for k in (1, 2))
    assert torch.equal(2 * first, second)


def test_weights_cost_nothing_until_their_gradients_are_asked_for():
    module, (x, labels) = small_network(), arguments()
    score, upstream = ncsn_fast.accelerate(module, precision="fp32"), torch.randn_like(x)
    score(x, labels)
    (compiled,) = compiled_forms(module)
    assert [plan.forward for plan in compiled.plans] == [None]
    with mock.patch.object(gradients, "_by_pytorch", None):
        in_x(score, x, labels, upstream)
    operations = [op for plan in compiled.plans for op in plan.operations]
    assert not any(isinstance(op, WeightGradient) for op in operations)

    exact = copy.deepcopy(module).double()
    for _ in range(2):  # the second forward pass keeps what the first had to repeat
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            score(x, labels).backward(upstream)
        exact(x.double(), labels).backward(upstream.double())
        for found, right in zip(module.parameters(), exact.parameters(), strict=True):
            assert error(found.grad[None], right.grad[None]) < 1e-4


@pytest.mark.usefixtures("_all_fused")
@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("activation", [F.relu, nn.LeakyReLU(0.2)])
def test_kinks_and_ties_are_taken_as_pytorch_takes_them(activation, backend):
    def forward(m, x, labels):
        h = activation(m.a(x))
        return m.c(activation(h + m.b(F.max_pool2d(h, 5, 1, 2))))

    module = Layers(forward, a=conv(2, 9, 1), b=conv(9, 9, 1), c=conv(9, 2, 1)).to(DEVICE)
    for weight in module.parameters():  # on multiples of 5, every sum and slope is exact
        weight.data = 5 * torch.randint_like(weight, -1, 2)
    x, labels = arguments()
    x, upstream = (3 * x).round(), torch.randn_like(x)
    found = in_x(
        ncsn_fast.accelerate(module, precision="fp32", backend=backend), x, labels, upstream
    )
    assert error(found, in_float64(module, x, labels, upstream)) < 1e-5


def test_a_detached_statistic_is_no_norm():
    def forward(m, x, labels):
        h = m.a(x)
        variance, mean = torch.var_mean(h.detach(), (2, 3), correction=0, keepdim=True)
        return m.b((h - mean) / (variance + 1e-5).sqrt())

    module, (x, labels) = Layers(forward, a=conv(2, 8), b=conv(8, 2)).to(DEVICE), arguments()
    upstream = torch.randn_like(x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = in_x(ncsn_fast.accelerate(module, precision="fp32"), x, labels, upstream)
    assert error(found, in_float64(module, x, labels, upstream)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("traits", [{}, {"conditional": True, "activation": "swish"}])
def test_every_weight_of_a_whole_network_at_an_odd_size(traits):
    model = tiny(channels=3, width=10, **traits)
    x, labels, exact = torch.rand(2, 3, 13, 10), torch.tensor([0, 2]), copy.deepcopy(model).double()
    ncsn_fast.accelerate(model)(x, labels).square().sum().backward()
    exact(x.double(), labels).square().sum().backward()
    largest = max(weight.grad.norm() for weight in exact.parameters())
    for found, right in zip(model.parameters(), exact.parameters(), strict=True):
        # Some gradients, such as that of a bias before a norm, are all but zero.
        assert (found.grad - right.grad).norm() < 1e-3 * right.grad.norm() + 1e-6 * largest


@pytest.mark.gpu
def test_inside_a_users_cuda_graph():
    module, (x, labels) = small_network(), arguments()
    score, upstream = ncsn_fast.accelerate(module), torch.randn_like(x)
    in_x(score, x, labels, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = in_x(score, x, labels, upstream)
    x.uniform_()
    graph.replay()
    assert error(found, in_float64(module, x, labels, upstream)) < 3e-3


def test_a_call_on_other_weights_between_the_two_passes():
    module, (x, labels) = small_network(), arguments()
    score, upstream = ncsn_fast.accelerate(module, precision="fp32"), torch.randn_like(x)
    y = score(x.requires_grad_(), labels)
    module.b.weight.data.neg_()
    with torch.no_grad():
        score(x, labels)
    module.b.weight.data.neg_()
    assert (
        error(torch.autograd.grad(y, x, upstream)[0], in_float64(module, x, labels, upstream))
        < 1e-4
    )


def test_inside_a_checkpoint():
    module, (x, labels) = small_network(), arguments()
    score, upstream = ncsn_fast.accelerate(module, precision="fp32"), torch.randn_like(x)
    found = in_x(partial(checkpoint, score, use_reentrant=False), x, labels, upstream)
    assert error(found, in_float64(module, x, labels, upstream)) < 1e-4
