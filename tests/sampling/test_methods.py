"""The short chains. Their quality on trained models is measured in bench/quality.py."""

import pytest
import torch

import ncsn_fast
from ncsn_fast.checkpoint.published import RELEASES
from ncsn_fast.models import ladder
from ncsn_fast.models.settings import SamplingSettings
from ncsn_fast.sampling.methods import langevin_steps
from ncsn_fast.sampling.short_chains import starts_low
from tests.goldens import DATA
from tests.helpers import tiny


def schedule(release, method, evaluations=None):
    settings = SamplingSettings(
        None, release.steps_per_level, release.step_size, not release.conditional
    )
    unset = dict.fromkeys(["steps_per_level", "step_size", "denoise"])
    is_low = starts_low(release.sigmas, release.channels**0.5 * release.side)
    return langevin_steps(
        settings, release.sigmas.tolist(), is_low, method=method, evaluations=evaluations, **unset
    )


@pytest.mark.parametrize("name", RELEASES)
def test_budgets(name):
    release = RELEASES[name]
    full, fast = schedule(release, "langevin"), schedule(release, "fast")
    assert len(fast) <= len(full) / (5 if release.conditional else 10)
    assert (fast[0].level, fast[-1].level) == (0, release.levels - 1)
    for method in ("fast", "consistent"):
        assert [len(schedule(release, method, count)) for count in (3, 77, 5000)] == [3, 77, 5000]


@pytest.mark.parametrize("method", ["fast", "consistent"])
@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize("name", ["ncsn-cifar10", "ncsnv2-cifar10"])
def test_the_noise_ends_at_the_lowest_sigma(method, is_blind, name):
    """All data is 0. The blind score, like NCSNv2, predicts noise of unit size whatever it sees."""
    release = RELEASES[name]

    def score(x, labels):
        sigma = release.sigmas[labels, None]
        return -x / sigma / (x.square().mean(1, keepdim=True).sqrt() if is_blind else sigma)

    chain = {
        "sigmas": release.sigmas,
        "steps_per_level": release.steps_per_level,
        "step_size": release.step_size,
    }
    x = ncsn_fast.sample(score, 8, shape=[3072], method=method, evaluations=116, seed=0, **chain)
    assert x.std().item() == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize(("levels", "steps"), [(4, 20), (21, 50), (100, 50), (232, 116)])
def test_the_default_budget_is_a_tenth_but_no_fewer_than_fifty(levels, steps):
    schedule = ncsn_fast.make_schedule(tiny(levels=levels, top=8), method="fast", steps_per_level=5)
    assert len(schedule.steps) == steps


def test_fast_needs_no_step_settings():
    """It then shortens the chain that `train` would have chosen for these noise levels."""
    model = ncsn_fast.load(DATA / "checkpoints/bare_state_dict", shape=(8, 8))
    assert model.sampling.step_size is None
    steps = ladder.STEPS_PER_LEVEL
    chosen = {"steps_per_level": steps, "step_size": ladder.choose_step_size(model.sigmas, steps)}
    found, expected = (
        ncsn_fast.sample(model, 1, method="fast", seed=0, clamp=False, **options)
        for options in ({}, chosen)
    )
    torch.testing.assert_close(found, expected)
