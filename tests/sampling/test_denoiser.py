"""`denoiser` for every family, and in deepinv's solvers."""

from dataclasses import replace

import pytest
import torch

import ncsn_fast
from testbed.accuracy import error
from tests.goldens import DATA
from tests.helpers import tiny
from tests.sigma_models import DEVIATION, MEAN, gaussian, small_ncsnpp

pytestmark = pytest.mark.usefixtures("_no_gradients")


def test_it_is_the_posterior_mean():
    x, sigma = torch.randn(3, 1, 4, 4), torch.tensor([0.01, 0.37, 50]).view(-1, 1, 1, 1)
    expected = MEAN + (x - MEAN) * DEVIATION**2 / (DEVIATION**2 + sigma**2)
    assert error(ncsn_fast.denoiser(gaussian())(x, sigma), expected) < 1e-5


@pytest.mark.parametrize("traits", [{}, {"conditional": True}])
def test_at_a_level_it_is_tweedies_formula_and_between_two_it_is_continuous(traits):
    model, x, labels = tiny(**traits), torch.rand(2, 1, 8, 8), torch.tensor([0, 2])
    denoise, sigmas = ncsn_fast.denoiser(model), model.sigmas
    expected = x + sigmas[labels].view(-1, 1, 1, 1) ** 2 * model(x, labels)
    assert error(denoise(x, sigmas[labels]), expected) < 1e-4
    middle = (sigmas[0] * sigmas[1]).sqrt()
    noises = [sigmas[level] * model(x, level) for level in (0, 1)]
    assert error(denoise(x, middle.item()), x + middle * sum(noises) / 2) < 1e-4


@pytest.mark.parametrize("make", [tiny, small_ncsnpp])
def test_it_works_in_the_datas_units(make):
    model, scaled, x = make(), make(), torch.rand(2, 1, 8, 8)
    scaled.sampling, scaled.sigmas = replace(model.sampling, data_range=(-3, 5)), 8 * model.sigmas
    expected = 8 * ncsn_fast.denoiser(model)(x, 0.3) - 3
    assert error(ncsn_fast.denoiser(scaled)(8 * x - 3, 2.4), expected) < 1e-4


def test_a_rescaled_network_gets_its_own_units():
    model, x = tiny(input_transform="rescaled"), torch.rand(2, 1, 8, 8)
    state = 2 * x - 1
    expected = (state + 2**2 * model(state, 0) + 1) / 2
    assert error(ncsn_fast.denoiser(model)(x, 1.0), expected) < 1e-4


def test_refusals():
    x = torch.rand(2, 1, 8, 8)
    for sigma in (0, 2.1, torch.tensor([1, torch.nan])):
        with pytest.raises(ValueError, match="outside the model's range"):
            ncsn_fast.denoiser(tiny())(x, sigma)
    with pytest.raises(ValueError, match="1 or N sigmas"):
        ncsn_fast.denoiser(tiny())(x, torch.ones(3))
    with pytest.raises(ValueError, match="logits"):
        ncsn_fast.denoiser(tiny(input_transform="logit"))
    with pytest.raises(TypeError, match="takes a model"):
        ncsn_fast.denoiser(lambda x, labels: -x)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["fashion", DATA / "trained/ncsn_fashion"])
def test_deepinvs_plug_and_play_solvers_take_it(source):
    deepinv = pytest.importorskip("deepinv")
    truth, denoise = (
        ncsn_fast.sample("fashion", 4, seed=0, method="fast"),
        ncsn_fast.denoiser(source),
    )
    physics = deepinv.physics.Inpainting(
        (1, 28, 28), mask=0.6, noise_model=deepinv.physics.GaussianNoise(0.03)
    )
    measured, fidelity = physics(truth), deepinv.optim.L2()
    hqs = deepinv.optim.optim_builder(
        "HQS",
        prior=deepinv.optim.PnP(denoise),
        data_fidelity=fidelity,
        max_iter=20,
        params_algo={"stepsize": 50.0, "g_param": torch.logspace(0, -1.3, 20).tolist()},
    )
    for solver in (hqs, deepinv.optim.DPIR(0.03, denoise)):
        assert error(solver(measured, physics), truth) < (0.4 if solver is hqs else 1) * error(
            measured, truth
        )
