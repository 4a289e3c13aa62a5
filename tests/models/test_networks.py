from dataclasses import replace

import pytest
import torch

import ncsn_fast
from ncsn_fast.compiler.operations import Export
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import ScoreNetwork
from testbed.accuracy import error
from testbed.official_style import copy_of
from testbed.workloads import plan_of
from tests.goldens import REFERENCES, reference
from tests.helpers import quick_then_slow, random_case


@pytest.mark.parametrize("name", REFERENCES)
@torch.no_grad()
def test_module_plan_and_baseline_match_the_official_code(name):
    model, case = reference(name)
    scores = [model, ncsn_fast.accelerate(model, backend="torch")]
    if "plain_norm" not in name:
        scores.append(copy_of(model))
    for score in scores:
        assert error(score(case["x"], case["labels"]), case["score"]) < 1e-4
    if "shapes" in case:
        shapes = [(key, list(value.shape)) for key, value in model.state_dict().items()]
        assert shapes == list(case["shapes"].items())


@pytest.mark.parametrize(
    ("architecture", "side", "convolutions", "norms", "gigaflops"),
    [
        (Architecture(1, 64, norm_levels=10), 28, 75, 71, 3.79),
        (Architecture(3, 128, norm_levels=10), 32, 75, 71, 19.79),
        (Architecture(3, 128), 64, 75, 17, 79.14),
        (Architecture(3, 128, "deeper"), 128, 94, 21, 302.0),
        (Architecture(3, 128, "deepest"), 256, 113, 25, 839.0),
    ],
)
@pytest.mark.slow
def test_plans_of_the_published_networks(architecture, side, convolutions, norms, gigaflops):
    plan = plan_of(architecture, 2, side, side)
    assert len(plan.convs) == convolutions
    assert sum(conv.norm is not None for conv in plan.convs) == norms
    assert plan.flops / 1e9 == pytest.approx(gigaflops, rel=2e-3)
    assert len(set(plan.buffers.values())) < convolutions / 4
    assert len(plan.stages) == 1
    holds = {}
    for op in plan.operations:
        assert all(holds[plan.buffers[value]] == value for value in op.reads)
        if isinstance(op, Export):
            continue
        assert plan.buffers[op.target] not in [plan.buffers[value] for value in op.reads]
        holds[plan.buffers[op.target]] = op.target


def test_a_plan_is_strict():
    plan = plan_of(Architecture(1, 4), 1, 8, 8)
    ingest, first, *_ = plan.operations
    for operations in ((ingest, ingest), (ingest, replace(first, residuals=(first.target,)))):
        with pytest.raises(ValueError, match="writes a value again, or reads one"):
            replace(plan, stages=(operations,))


@pytest.mark.parametrize("seed", quick_then_slow(range(8), 3))
@torch.no_grad()
def test_the_plan_computes_any_network(seed):
    model, x, labels = random_case(seed)
    assert error(ncsn_fast.accelerate(model, backend="torch")(x, labels), model(x, labels)) < 1e-4


def test_initial_norms():
    gains = ScoreNetwork(Architecture(1, 64, norm_levels=10)).normalizer.embed.weight.detach()
    assert gains[:, :128].mean() == pytest.approx(1, abs=0.005)
    assert gains[:, :128].std() == pytest.approx(0.02, abs=0.003)
    assert not gains[:, 128:].any()
