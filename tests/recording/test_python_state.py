"""`accelerate` follows a change to anything that a module's Python code reads."""

import importlib
import os
import sys
from dataclasses import asdict, dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ncsn_fast
from ncsn_fast import FallbackWarning
from ncsn_fast.runtime import registry
from testbed import official_style
from testbed.accuracy import error
from tests.recording.small_module import TOLERANCE, Slotted, Small, is_compiled

pytestmark = pytest.mark.usefixtures("_no_gradients")
GAIN = 1.0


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
    from testbed.official_style import DEEPER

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
