"""Each method against a closed form."""

import pytest
import torch
from torch import nn

from examples import two_modes
from ncsn_fast import score_matching as sm
from ncsn_fast.checkpoint.published import RELEASES
from ncsn_fast.models.ladder import choose_ladder, choose_step_size, largest_distance
from tests.goldens import CHAINS, DATA, arrays, golden

D = 10


@pytest.fixture
def linear():
    """s(x) = A x. On standard normal x the exact loss is tr(A) + |A|^2 / 2."""
    layer = nn.Linear(D, D, bias=False)
    layer.weight.data -= torch.eye(D)
    return layer


def test_exact_loss_and_its_gradient(linear):
    x, a = torch.randn(50, D), linear.weight.detach()
    loss = sm.exact_loss(linear, x)
    torch.testing.assert_close(loss, a.trace() + 0.5 * (x @ a.T).square().sum(1).mean())
    loss.backward()
    torch.testing.assert_close(linear.weight.grad, torch.eye(D) + a @ x.T @ x / len(x))


def test_sliced_losses_are_unbiased_and_one_varies_less(linear):
    x, spread = torch.randn(200, D), {}
    for reduced in (False, True):
        draws = torch.stack(
            [sm.sliced_loss(linear, x, variance_reduction=reduced) for _ in range(400)]
        )
        assert abs(draws.mean() - sm.exact_loss(linear, x)) < 4 * draws.std() / 20
        spread[reduced] = draws.std()
    assert spread[True] < 0.6 * spread[False]


def test_denoising_loss_of_the_true_score():
    x, sigma = torch.randn(100_000, D), 0.5
    loss = sm.denoising_loss(lambda y: -y / (1 + sigma**2), x, sigma)
    assert loss == pytest.approx(0.5 * D / (1 + sigma**2), rel=0.01)
    sigmas = torch.tensor([2.0, 0.5])
    loss = sm.ladder_loss(lambda y, at: -y / (1 + sigmas[at, None] ** 2), x, sigmas)
    assert loss == pytest.approx((0.5 * D / (1 + sigmas**2)).mean().item(), rel=0.01)


@pytest.mark.parametrize("name", CHAINS)
def test_the_official_loss(name):
    model, chain = golden(name)[0], arrays(DATA / "chains" / f"{name}.npz")
    loss = sm.ladder_loss(
        model, chain["x0"], model.sigmas, labels=chain["loss_labels"], noise=chain["loss_noise"]
    )
    assert loss.item() == pytest.approx(chain["loss"], rel=1e-5)


def test_an_energys_trace_term_is_minus_its_laplacian():
    x, score = torch.randn(20, D), sm.energy_score(lambda x: x.pow(4).sum(1) / 4)
    with torch.no_grad():
        torch.testing.assert_close(score(x), -(x**3))
    torch.testing.assert_close(sm.exact_loss(score, x), (0.5 * x**6 - 3 * x**2).sum(1).mean())


def test_tweedie_gives_the_posterior_mean():
    y = torch.randn(5, D)
    torch.testing.assert_close(
        sm.tweedie_denoise(lambda y: (1 - y) / (4 + 9), y, 3.0), (4 * y + 9) / 13
    )


def test_plain_langevins_stationary_variance():
    x = sm.langevin_dynamics(lambda x: 3 - x, torch.zeros(50_000, 1), 60, 0.2)
    assert x.mean() == pytest.approx(3, abs=0.02)
    assert x.var() == pytest.approx(2 / (2 - 0.2), abs=0.025)


def test_only_annealing_finds_the_weights_of_two_modes():
    assert two_modes.heavy_share(two_modes.plain()) == pytest.approx(0.51, abs=0.04)
    assert two_modes.heavy_share(two_modes.annealed()) == pytest.approx(0.78, abs=0.04)


@pytest.mark.parametrize("name", [name for name in RELEASES if "v2" in name])
def test_the_recipe_gives_the_released_ladders(name):
    release = RELEASES[name]
    sigmas = choose_ladder(release.top_sigma, release.channels * release.side**2)
    assert torch.equal(sigmas, release.sigmas)
    if "church" not in name:  # whose released step does not follow the recipe
        assert choose_step_size(sigmas, release.steps_per_level) == pytest.approx(
            release.step_size, rel=0.02
        )


def test_largest_distance():
    points = torch.rand(1500, 2, 3)
    assert largest_distance(points) == pytest.approx(
        torch.pdist(points.flatten(1)).max().item(), rel=1e-5
    )
