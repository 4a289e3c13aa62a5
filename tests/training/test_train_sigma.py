"""Training networks that see sigma: NCSN++, and a user's own module."""

from functools import partial

import pytest
import torch
from torch import nn

import ncsn_fast
from ncsn_fast.checkpoint.score_sde import RELEASES
from ncsn_fast.training.learner import Learner
from ncsn_fast.training.new_ncsnpp import ncsnpp_for
from ncsn_fast.training.recipe import NCSNPP_PRESETS, make_recipe
from ncsn_fast.training.reports import held_out_losses
from tests.sigma_models import small_ncsnpp

STRIPES = torch.rand(64, 1, 1, 8, generator=torch.Generator().manual_seed(0)).expand(-1, -1, 8, -1)
SMALL = {"family": "ncsnpp", "width": 8, "depth": "shallow"}
train = partial(ncsn_fast.train, batch_size=8, report_every=0, progress=False)


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.Dropout(0.05)),
            nn.Conv2d(16, 1, 3, padding=1),
        )

    def forward(self, x, sigma):
        sigma = sigma.view(-1, 1, 1, 1)
        return self.layers((x - 0.5) / (sigma**2 + 0.1).sqrt()) / sigma


def options(kind):
    return SMALL if kind == "ncsnpp" else {"init": Mine()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ncsnpp", "own"])
def test_it_learns_reports_and_samples(kind, tmp_path):
    fast = {"steps": 150, "warm_up": 5, "learning_rate": 5e-3, "report_every": 150}
    model = train(STRIPES, tmp_path, **fast, **options(kind))
    assert sum(losses := held_out_losses(model, STRIPES[:16])) / len(losses) < 0.35
    assert (tmp_path / "reports/samples_000150.png").exists()
    assert len((tmp_path / "reports/held_out_000150.csv").read_text().splitlines()) == 33
    images = ncsn_fast.sample(model, 8, seed=0, evaluations=100)
    assert images.diff(dim=2).std() < 0.7 * images.diff(dim=3).std()  # they are stripes


@pytest.mark.parametrize("kind", [pytest.param("ncsnpp", marks=pytest.mark.slow), "own"])
def test_resuming_is_exact_and_leaves_the_callers_generator_alone(kind, tmp_path):
    first, rebuilt = options(kind), options(kind)
    before = torch.get_rng_state()
    whole = train(STRIPES, tmp_path / "a", steps=4, warm_up=3, **first)
    assert torch.equal(torch.get_rng_state(), before)
    train(STRIPES, tmp_path / "b", steps=2, warm_up=3, **first)
    resumed = train(STRIPES, tmp_path / "b", steps=4, warm_up=3, **rebuilt)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_run_of_ones_own_module_needs_that_module(tmp_path):
    model = train(STRIPES, tmp_path, steps=2, init=(mine := Mine()))
    assert mine.layers[1].num_batches_tracked == 0 < model.network.layers[1].num_batches_tracked
    with pytest.raises(ValueError, match="your own Mine: pass one as module="):
        ncsn_fast.load(tmp_path)
    with pytest.raises(ValueError, match="do not fit Mine"):
        ncsn_fast.load(tmp_path, module=nn.Conv2d(1, 1, 1))
    again = ncsn_fast.load(tmp_path, module=Mine())
    torch.testing.assert_close(again.state_dict(), model.state_dict())


def test_a_run_goes_on_with_another_rate_or_batch_only_when_asked(tmp_path):
    go = partial(train, STRIPES, tmp_path, init=Mine(), ema=0, warm_up=0)
    start = go(steps=2).network.layers[0].weight
    with pytest.raises(FileExistsError, match=r"learning_rate.*retune=True"):
        go(steps=3, learning_rate=1e-7)
    with pytest.raises(FileExistsError, match=r"seed is 0 there, not 1\): choose another folder$"):
        go(steps=3, seed=1, retune=True)
    changed = {"learning_rate": 1e-6, "batch_size": 4}
    moved = go(steps=3, retune=True, **changed).network.layers[0].weight - start
    assert 0 < moved.abs().max() < 2e-6
    with pytest.raises(FileExistsError, match=r"learning_rate is 1e-06 .*another folder$"):
        go(steps=4, batch_size=2, retune=True)  # a rate that is left out is not reset
    go(steps=4, **changed)  # these are now the run's own


def test_ones_own_module_gets_plain_contiguous_images(tmp_path):
    class Flat(nn.Linear):
        def forward(self, x, sigma):
            return super().forward(x.view(len(x), -1)).view_as(x)

    model = train(torch.rand(9, 3, 5, 6), tmp_path, init=(flat := Flat(90, 90).double()), steps=1)
    assert 0 < (model.network.weight - flat.weight).abs().max() < 1e-6


def test_the_published_recipe():
    for name in NCSNPP_PRESETS:
        recipe = make_recipe(name, {})
        assert ncsnpp_for((3, 32, 32), recipe.width, recipe.depth) == RELEASES[name].architecture
        assert (recipe.batch_size, recipe.ema, len(recipe.sigmas)) == (128, 0.999, 1000)
    assert ncsnpp_for((3, 256, 256), 128, None) == RELEASES["ncsnpp-church"].architecture
    model = small_ncsnpp()
    learner = Learner(
        model,
        make_recipe(None, {"batch_size": 2, "learning_rate": 2e-4}),
        torch.device("cpu"),
        compile=False,
    )
    learner.take_step(torch.rand(2, 1, 8, 8))
    assert learner.optimizer.param_groups[0]["lr"] == pytest.approx(2e-4 / 5000)
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    assert nn.utils.get_total_norm(gradients).item() == pytest.approx(1, rel=1e-4)


@pytest.mark.slow
def test_fine_tuning_on_signed_data_keeps_its_units(tmp_path):
    model = train(
        100 * STRIPES - 50, tmp_path, init=(init := small_ncsnpp()), steps=1, image_size=8
    )
    low, high = model.sampling.data_range
    torch.testing.assert_close(model.sigmas, (high - low) * init.sigmas)
    ours, theirs = (
        ncsn_fast.sample(m, 1, seed=0, shape=(8, 8), clamp=False) for m in (model, init)
    )
    torch.testing.assert_close(
        (ours - low) / (high - low), theirs, rtol=0.02, atol=0.02 * theirs.std()
    )
