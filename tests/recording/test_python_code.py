"""Whatever a module's Python code computes, `accelerate` gives what the module would."""

from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ncsn_fast
from ncsn_fast import FallbackWarning
from ncsn_fast.runtime.registry import known_module
from testbed.accuracy import error
from testbed.official_style import Network, conv, copy_of
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny
from tests.recording.small_module import TOLERANCE, Small, is_compiled

pytestmark = pytest.mark.usefixtures("_no_gradients")


NUMBERS = {
    "tensor": (lambda m, h, t: h * torch.tensor([t], device=h.device), 1),
    "arithmetic": (lambda m, h, t: t * h - t + h / t, 1),
    "isinstance": (lambda m, h, t: h + torch.as_tensor(t) * isinstance(t, float), 1),
    "its type": (lambda m, h, t: h * t if type(t) is float else h, 3),
    "a branch": (lambda m, h, t: h if t > 1 else -h, 3),
    "Python's arithmetic": (lambda m, h, t: h * (t**2 + 1), 3),
    "NumPy": (lambda m, h, t: h * np.sqrt(t), 3),
}


@pytest.mark.parametrize("use", NUMBERS)
def test_a_number_as_an_argument(use, x):
    middle, recordings = NUMBERS[use]
    score = ncsn_fast.accelerate(module := Small(middle))
    for t in (0.5, 2.0, 3.5, 0.5):
        assert error(score(x, t), module(x, t)) < TOLERANCE
    assert len(known_module(module).calls) == recordings


def writes_through_views(module, h):
    alias, whole = h[:, :4], torch.zeros(h.shape, device=h.device)
    corner = whole[..., :2]
    h[:, 2:6] *= 2
    alias += 1
    h[0, 0, 0] = 3.0
    whole[..., 1:3] = h[..., :2]
    h.transpose(2, 3).relu_()
    return h + whole + alias.repeat(1, 2, 1, 1) + corner.sum(3, keepdim=True)


SPELLINGS = {
    "writes through views": writes_through_views,
    "a list as an index": lambda m, h: h[:, [7, 6, 5, 4, 3, 2, 1, 0]] * h.new_tensor([2.0]),
    "a write to a transposed map": lambda m, h: (g := h.mT * 2)[..., :2].neg_().sum() + g.mT,
    "a checkpoint": lambda m, h: checkpoint(F.elu, h, use_reentrant=False),
    "a mean over the batch": lambda m, h: h - h.mean(0),
    "the batch's size": lambda m, h: h / len(h),
    "the device": lambda m, h: h if h.device.type == DEVICE.type and not h.is_meta else -h,
    "no gradients": lambda m, h: h * torch.no_grad()(torch.sigmoid)(h),
    "a Fourier transform": lambda m, h: torch.fft.ifft2(torch.fft.fft2(h) * 1j).imag,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_anything_else_runs_between_the_fused_layers(spelling, x):
    score = ncsn_fast.accelerate(module := Small(SPELLINGS[spelling]))
    assert error(score(x), module(x)) < TOLERANCE
    assert is_compiled(score)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h)
    backward = staticmethod(lambda ctx, upstream: -upstream)


OWN_GRADIENTS = {
    "no_grad": SPELLINGS["no gradients"],
    "straight through": lambda m, h: (h.data.round_(), h)[1],
    "an autograd function": lambda m, h: Reversed.apply(h),
    "a hook on a map": lambda m, h: (h.requires_grad and h.register_hook(torch.neg), h)[1],
}


@pytest.mark.parametrize("kind", OWN_GRADIENTS)
def test_gradients_that_a_graph_would_lose_come_from_the_module(kind, x):
    score = ncsn_fast.accelerate(module := Small(OWN_GRADIENTS[kind]))
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="gradients"):
        (found,), (expected,) = (
            torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (score, module)
        )
    assert error(found, expected) < TOLERANCE


def test_an_overflow_that_pytorchs_part_would_hide(x):
    module = Small(lambda m, h: m.inner(1e6 * h).nan_to_num(0, 0, 0).tanh())
    module.inner = conv(8, 8).to(DEVICE)
    score = ncsn_fast.accelerate(module, precision="fp16", backend="torch" if x.is_cpu else None)
    with pytest.warns(FallbackWarning, match="in fp32"):
        assert error(score(x), module(x)) < TOLERANCE


Pair = namedtuple("Pair", "score features")


@dataclass
class Result:
    pair: Pair
    given: torch.Tensor


def test_nested_arguments_and_results(x):
    module = Small(lambda m, h: h)
    module.forward = lambda batch: Result(Pair(module.first(batch["x"][0]), None), batch["x"][1])
    found = ncsn_fast.accelerate(module)({"x": [x, 2 * x]})
    assert error(found.pair.score, module.first(x)) < TOLERANCE
    assert found.pair.features is None
    assert torch.equal(found.given, 2 * x)


def test_its_own_errors_reach_the_caller(x):
    with pytest.raises(ZeroDivisionError):
        ncsn_fast.accelerate(Small(lambda m, h: h * (1 / 0)))(x)


def test_an_accelerated_part_of_an_accelerated_module(x):
    inner = Small(lambda m, h: h.relu())
    outer = nn.Sequential(ncsn_fast.accelerate(inner), nn.Tanh())
    assert error((score := ncsn_fast.accelerate(outer))(x), inner(x).tanh()) < TOLERANCE
    assert is_compiled(score)


class WithCoordinates(Network):
    """LiDARGen's two more input channels."""

    def __init__(self, *layout):
        super().__init__(*layout)
        self.begin_conv = conv(layout[0] + 2, layout[1])

    def forward(self, x, y):
        images, _, height, width = x.shape
        axes = torch.meshgrid(
            torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij"
        )
        grid = torch.stack(axes)[None].expand(images, -1, -1, -1).to(x.device)
        return super().forward(torch.cat([x, grid], dim=1), y)


class WithoutLabels(Network):
    """The adversarial fork, which returns sigma times the score."""

    def forward(self, x, y=None):
        return self.undivided(x, y)


def test_coordinate_channels():
    module = WithCoordinates(2, 8, "base", None, torch.tensor([2.0, 0.1])).to(DEVICE)
    x, labels = torch.rand(2, 2, 8, 12, device=DEVICE), torch.tensor([1, 0], device=DEVICE)
    assert error((score := ncsn_fast.accelerate(module))(x, labels), module(x, labels)) < TOLERANCE
    assert "100.0% of the arithmetic is fused" in str(score)
    options = {"shape": x.shape[1:], "steps_per_level": 1, "step_size": 1e-5, "seed": 0}
    options["denoise"] = False
    expected = ncsn_fast.sample(module.__call__, 2, sigmas=module.sigmas, **options)
    assert error(ncsn_fast.sample(module, 2, **options), expected) < TOLERANCE


@pytest.mark.parametrize("is_recordable", [True, False])
def test_a_network_that_takes_no_labels(is_recordable):
    ours, x = tiny().to(DEVICE), torch.rand(2, 1, 8, 8, device=DEVICE)
    module, calls = copy_of(ours, WithoutLabels), []
    assert error(ncsn_fast.accelerate(module)(x), module(x)) < TOLERANCE
    if not is_recordable:
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    options = {"shape": (8, 8), "steps_per_level": 2, "step_size": 2e-5, "denoise": True, "seed": 0}
    with nullcontext() if is_recordable else pytest.warns(FallbackWarning, match="changes a list"):
        found = ncsn_fast.sample(module, 2, **options)
    assert error(found, ncsn_fast.sample(ours, 2, **options)) < TOLERANCE


def test_labels_are_never_made_up_nor_clamped(x):
    def middle(module, h, t):
        return h + (module.steps(t - 1) + module.steps.weight[t + 1])[..., None, None]

    module, labels = Small(middle), torch.tensor([1, 3, 2], device=DEVICE)
    module.steps = nn.Embedding(5, 8).to(DEVICE)
    assert error(ncsn_fast.accelerate(module)(x, labels), module(x, labels)) < TOLERANCE
    module.middle = lambda m, h, t: F.instance_norm(h) * m.steps(t - 1)[..., None, None]
    with pytest.raises(IndexError):
        ncsn_fast.accelerate(module.cpu())(x.cpu(), labels.cpu() - 1)


def test_nan_passes_through_a_maximum(x):
    score = ncsn_fast.accelerate(Small(lambda m, h: F.max_pool2d(h, 5, 1, 2)))
    x = x.repeat(1, 1, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    assert score(x)[0, :, 3, 3].isnan().all()


def test_a_list_among_the_arguments_may_be_changed(x):
    score, skips = ncsn_fast.accelerate(Small(lambda m, h, kept: h + kept.pop())), [1.0, 2.0]
    with pytest.warns(FallbackWarning, match="among its arguments"):
        score(x, skips)
    assert skips == [1.0]


def test_writes_follow_the_real_layout(x):
    module = Small(lambda m, h: h.contiguous().mul_(2) + h)  # a copy only if h is channels-last
    score = ncsn_fast.accelerate(module)
    for images in (x, x.contiguous(memory_format=torch.channels_last)):
        assert error(score(images), module(images)) < TOLERANCE


def test_equal_and_detached_outputs(x):
    module = Small(None)
    module.forward = lambda x: (module.first(x), module.first(x), module.first(x).detach())
    with torch.enable_grad():
        first, second, detached = ncsn_fast.accelerate(module)(x)
    assert first.data_ptr() != second.data_ptr()
    assert [y.requires_grad for y in (first, second, detached)] == [True, True, False]


def test_cached_parametrizations_keep_their_values(x):
    module = Small(lambda m, h: h)
    nn.utils.parametrizations.weight_norm(module.last)
    expected, score = module(x), ncsn_fast.accelerate(module)
    with nn.utils.parametrize.cached():
        assert all(error(f(x), expected) < TOLERANCE for f in (score, module, score))
    assert is_compiled(score)


def test_python_may_branch_on_its_arguments(x):
    def middle(module, h, t):
        assert (t >= 0).all()
        return h * module.first.bias[t[0]] if t.max() > 2 else h

    score = ncsn_fast.accelerate(module := Small(middle))
    for labels in ([0, 1, 2], [3, 1, 0], [1, 1, 1], [5, 0, 0]):
        t = torch.tensor(labels, device=DEVICE)
        assert error(score(x, t), module(x, t)) < TOLERANCE
        assert is_compiled(score)
    assert len(known_module(module).calls) == 2
    with pytest.raises(AssertionError):
        score(x, -t)


def test_a_chain_uses_no_graph_that_holds_for_some_values_only():
    module = copy_of(tiny()).to(DEVICE)
    module.register_forward_pre_hook(lambda _, a: (a[0] if a[1][0] == 0 else -a[0], a[1]))
    ncsn_fast.accelerate(module)(torch.rand(2, 1, 8, 8, device=DEVICE), 0)
    options = {"shape": (1, 8, 8), "steps_per_level": 1, "step_size": 1e-5, "seed": 0}
    options |= {"sigmas": module.sigmas, "clamp": False, "denoise": False}
    with pytest.warns(FallbackWarning, match="reads a value"):
        found = ncsn_fast.sample(module, 2, **options)
    assert torch.equal(found, ncsn_fast.sample(module.__call__, 2, **options))
