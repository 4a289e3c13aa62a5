"""A module that no recording could stand for runs as it is."""

import functools
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ncsn_fast
from ncsn_fast import FallbackWarning
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.recording.small_module import TOLERANCE, Small, is_compiled

pytestmark = pytest.mark.usefixtures("_no_gradients")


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
