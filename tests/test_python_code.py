"""Whatever a module's Python code reads or does, `accelerate` gives what the module would."""

import argparse
import functools
import importlib
import os
import random
import sys
import time
import weakref
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ncsn_fast
from bench import official_style
from bench.official_style import Network, conv, copy_of
from ncsn_fast import FallbackWarning
from ncsn_fast.runtime import registry
from ncsn_fast.runtime.registry import known_module
from tests.goldens import error
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny

pytestmark = pytest.mark.usefixtures("_no_gradients")

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 5e-3
GAIN = 1.0


class Small(nn.Module):
    """Two convolutions, with `middle(self, h, *rest)` between them."""

    factor = 1.0

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, conv(2, 8), conv(8, 2)
        self.config = argparse.Namespace(model=argparse.Namespace(gain=1.0, gain_1=1.0), step=0)
        self.table, self.array, self.log = {"gains": [1.0]}, np.ones(2, np.float32), []
        self.configs, self.parent = [self.config.model], weakref.ref(self.config.model)
        self.slotted = Slotted()
        self.register_buffer("gain", torch.ones(()))
        self.dropout, self.batch_norm = nn.Dropout(0.5), nn.BatchNorm2d(8)
        self.to(DEVICE).eval()

    def forward(self, x, *rest):
        return self.last(self.middle(self, self.first(x), *rest))


@pytest.fixture
def x():
    return torch.randn(3, 2, 6, 4).to(DEVICE)


def is_compiled(score):
    return "% of the arithmetic is fused" in str(score)


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def by_closure():
    gain = 1.0

    def change(module, patch):
        nonlocal gain
        gain += 1

    return lambda m, h: h * gain, change


def pick_gain(config, k):
    return getattr(config, f"gain_{k}")


@dataclass
class Fields:
    gain: float = 1.0


def imported(module, h):
    from bench.official_style import DEEPER

    return h * (1 + len(DEEPER))


SLOTTED, FIELDS = Slotted(), Fields()
STATE = {
    "a config's field": (
        lambda m, h: h * m.config.model.gain,
        lambda m, patch: setattr(m.config.model, "gain", 2.0),
    ),
    "a field with a computed name": (
        lambda m, h: h * pick_gain(m.config.model, 1),
        lambda m, patch: setattr(m.config.model, "gain_1", 2.0),
    ),
    "a list in a dict": (
        lambda m, h: h * sum(m.table["gains"]),
        lambda m, patch: m.table["gains"].append(1.0),
    ),
    "an array's values": (lambda m, h: h * float(m.array[1]), lambda m, patch: m.array.fill(2)),
    "a new attribute": (
        lambda m, h: h * getattr(m, "later", 1.0),
        lambda m, patch: setattr(m, "later", 2.0),
    ),
    "a class's attribute": (
        lambda m, h: h * m.factor,
        lambda m, patch: patch.setattr(Small, "factor", 2.0),
    ),
    "a global": (lambda m, h: h * GAIN, lambda m, patch: patch.setitem(globals(), "GAIN", 2.0)),
    "a slot": (lambda m, h: h * SLOTTED.gain, lambda m, patch: patch.setattr(SLOTTED, "gain", 2.0)),
    "a closure": by_closure(),
    "a patched function": (lambda m, h: F.elu(h), lambda m, patch: patch.setattr(F, "elu", F.relu)),
    "the environment": (
        lambda m, h: h * int(os.environ.get("GAIN_FOR_A_TEST", 1)),
        lambda m, patch: patch.setenv("GAIN_FOR_A_TEST", "2"),
    ),
    "a branch on a buffer": (
        lambda m, h: h.abs() if m.gain > 1 else h,
        lambda m, patch: m.gain.add_(1),
    ),
    "a dict's key": (
        lambda m, h: h * len(next(iter(m.table))),
        lambda m, patch: m.table.update(g=m.table.pop("gains")),
    ),
    "a dataclass as keywords": (
        lambda m, h: h * sum(asdict(FIELDS).values()),
        lambda m, patch: patch.setattr(FIELDS, "gain", 2.0),
    ),
    "a computed name in a loop": (
        lambda m, h: h * sum([getattr(c, "gain" + "_" * len(h[:1]) + "1") for c in m.configs]),
        lambda m, patch: setattr(m.config.model, "gain_1", 2.0),
    ),
    "a weak reference": (
        lambda m, h: h * m.parent().gain,
        lambda m, patch: setattr(m.config.model, "gain", 2.0),
    ),
    "a weight's attribute": (
        lambda m, h: h * getattr(m.first.weight, "times", 1.0),
        lambda m, patch: setattr(m.first.weight, "times", 2.0),
    ),
    "a tensor's shape alone": (
        lambda m, h: h * m.gain.numel(),
        lambda m, patch: setattr(m.gain, "data", m.gain.repeat(2)),
    ),
    "whether a weight is trained": (
        lambda m, h: h if m.first.bias.requires_grad else h.abs(),
        lambda m, patch: m.requires_grad_(False),
    ),
    "an import inside it": (imported, lambda m, patch: patch.setattr(official_style, "DEEPER", [])),
    "the mode": (lambda m, h: h.abs() if m.training else h, lambda m, patch: m.train()),
    "running statistics": (
        lambda m, h: m.batch_norm(h),
        lambda m, patch: m.batch_norm.running_var.mul_(4),
    ),
}


@pytest.mark.parametrize("kind", STATE)
def test_a_change_to_what_it_reads_is_followed(kind, x, monkeypatch):
    middle, change = STATE[kind]
    module = Small(middle)
    score = ncsn_fast.accelerate(module)
    assert error(before := score(x), module(x)) < TOLERANCE
    change(module, monkeypatch)
    assert error(before, module(x)) > 0.1
    assert error(score(x), module(x)) < TOLERANCE
    assert is_compiled(score)


def test_a_global_hook_is_followed(x):
    module = Small(lambda m, h: h)
    score = ncsn_fast.accelerate(module)
    score(x)
    with nn.modules.module.register_module_forward_hook(
        lambda layer, _, y: y.abs() if isinstance(layer, nn.Conv2d) else y
    ):
        assert error(score(x), module(x)) < TOLERANCE


def test_a_change_to_what_it_does_not_read_costs_nothing(x, monkeypatch):
    module = Small(STATE["a config's field"][0])
    score = ncsn_fast.accelerate(module)
    first = score(x)
    monkeypatch.delattr(registry, "record")
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    module.config.step += 1
    module.log.append(1)
    assert torch.equal(score(x), first)


def counting(module, h):
    module.config.step += 1
    return h * module.config.step


def logging(module, h):
    module.log.append(h)
    return h * len(module.log)


def swallowing(module, h):
    try:
        return h * h.abs().max().item()
    except Exception:
        return h


PLAIN = {
    "changes 'step'": counting,
    "changes a list": logging,
    "changes 'gain'": lambda m, h: (
        setattr(m.slotted, "gain", m.slotted.gain + 1) or h * m.slotted.gain
    ),
    "changes 'penalty'": lambda m, h: setattr(m, "penalty", m.first.weight.sum()) or h,
    "reads a value that depends": swallowing,
    "by tolist": lambda m, h: h * m.first.bias.tolist()[0],
    "random numbers in dropout": lambda m, h: m.dropout(h),
    "random numbers in randn_like": lambda m, h: h + torch.randn_like(h),
    "statistics of a batch_norm": lambda m, h: F.batch_norm(
        h, *list(m.batch_norm.buffers())[:2], training=True
    ),
    "writes to an argument, a weight or a buffer": lambda m, h: m.batch_norm(h),
    "_random.random": lambda m, h: h * random.random(),
    "NumPy's random state": lambda m, h: h * np.random.rand(),
    "time.time": lambda m, h: h * (time.time() > 0),
    "fails on tensors with no values": lambda m, h: h * h[h > 0].mean(),
}


@pytest.mark.parametrize("reason", PLAIN)
def test_what_no_graph_can_hold_runs_as_it_is(reason, x):
    def three_calls(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        module = Small(PLAIN[reason]).train()
        score = wrap(module)
        return score, torch.cat([score(x) for _ in range(3)]), module.state_dict()

    with pytest.warns(FallbackWarning, match=reason) as warned:
        score, found, state = three_calls(ncsn_fast.accelerate)
    _, expected, expected_state = three_calls(lambda module: module)
    assert len(warned) == 1
    assert torch.equal(found, expected)
    assert all(map(torch.equal, state.values(), expected_state.values()))
    assert not any(h.is_meta for h in score.log)
    assert reason in str(score)


def test_leaving_training_mode_compiles_it(x):
    score = ncsn_fast.accelerate(module := Small(PLAIN["random numbers in dropout"]).train())
    with pytest.warns(FallbackWarning):
        score(x)
    assert error(score.eval()(x), module(x)) < TOLERANCE
    assert is_compiled(score)


def test_a_cache_may_fill(x):
    @functools.cache
    def ramp(width):
        return torch.linspace(0, 1, width, device=DEVICE) * module.gain

    def middle(module, h):
        if "doubled" not in module.table:
            module.table["doubled"] = 2 * module.gain
        return h * module.table["doubled"] + ramp(h.shape[3])

    score = ncsn_fast.accelerate(module := Small(middle))
    for _ in range(2):
        assert error(score(x), module(x)) < TOLERANCE
    assert is_compiled(score)


def test_a_module_that_changes_on_every_call_is_seldom_recorded(x, monkeypatch):
    monkeypatch.setattr(registry, "MOST_SAVED_CALLS", 2 * registry.RECORDING_COST)
    score, calls = ncsn_fast.accelerate(module := Small(STATE["a config's field"][0])), 12
    compiled = []
    with pytest.warns(FallbackWarning, match="changes on nearly every call"):  # noqa: PT031
        for module.config.model.gain in range(1, calls):
            assert error(score(x), module(x)) < TOLERANCE
            compiled.append(is_compiled(score))
    assert sum(compiled) == 3
    for _ in range(registry.RECORDING_COST):
        score(x)
    assert is_compiled(score)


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


NEWEST_PYTHON = {
    "a frozendict": """
table = frozendict(gains=[1.0])
def middle(module, h): return h * sum(table["gains"])
def change(): table["gains"].append(1.0)
""",
    "a lazy import of a name": """
lazy from gain_settings import gains
def middle(module, h): return h * sum(gains)
def change(): gains.append(1.0)
""",
    "a lazy import of a module": """
lazy import gain_settings
def middle(module, h): return h * sum(gain_settings.gains)
def change(): gain_settings.gains = [2.0]
""",
}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="they are new in Python 3.15")
@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("feature", NEWEST_PYTHON)
def test_a_change_is_seen_through_what_python_3_15_added(
    feature, is_imported, x, tmp_path, monkeypatch
):
    (tmp_path / "gain_settings.py").write_text("gains = [1.0]")
    (tmp_path / "fork.py").write_text(
        "import gain_settings as _" * is_imported + NEWEST_PYTHON[feature]
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        fork = importlib.import_module("fork")
        module = Small(fork.middle)
        score = ncsn_fast.accelerate(module)
        before = score(x)
        fork.change()
        assert error(score(x), module(x)) < TOLERANCE < error(before, module(x))
        assert is_compiled(score)
