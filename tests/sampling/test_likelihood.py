"""`log_likelihood`, against densities that are known exactly."""

import math
from functools import partial

import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

import ncsn_fast
from tests.helpers import tiny
from tests.sigma_models import DEVIATION, MEAN, gaussian, small_ncsnpp

CENTRES = torch.tensor([[0.1, 0.2, 0.9], [0.7, 0.6, 0.3], [0.4, 0.9, 0.5]])
SHARES, DEVIATIONS = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([[0.05], [0.2], [0.1]])


def mixture(sigma):
    parts = Independent(Normal(CENTRES, (DEVIATIONS**2 + sigma**2).sqrt()), 1)
    return MixtureSameFamily(Categorical(SHARES), parts)


def mixtures_score(x, sigma):
    return torch.autograd.grad(mixture(sigma[0]).log_prob(x).sum(), x, create_graph=True)[0]


def test_a_gaussian_mixture():
    x = mixture(0.01).sample([300])
    exact = -mixture(0.01).log_prob(x) / (3 * math.log(2))
    bits = partial(ncsn_fast.log_likelihood, mixtures_score, x, sigma_range=(0.01, 500), seed=0)
    assert (bits(probes=3) - exact).abs().max() < 0.005
    errors = bits() - exact
    assert 0 < errors.std() < 0.1
    assert errors.mean().abs() < 0.01


def test_eight_bit_pictures_get_the_bits_of_their_grey_levels():
    pixels = Normal(MEAN, math.hypot(DEVIATION, 0.01))
    pictures = (255 * pixels.sample([2, 1, 16, 16])).round().to(torch.uint8)
    shares = pixels.cdf((pictures + 0.5) / 255) - pixels.cdf((pictures - 0.5) / 255)
    bits = partial(ncsn_fast.log_likelihood, gaussian(), seed=0)
    assert (bits(pictures) + shares.log2().mean((1, 2, 3))).abs().max() < 0.01
    assert torch.equal(bits(pictures.numpy()), bits(pictures / 255))
    continuous = bits(pictures / 255, dequantize=False)
    assert (continuous + math.log2(255) - bits(pictures)).abs().max() < 0.01


@pytest.mark.slow
def test_a_network_gives_the_same_in_any_batches_and_on_the_plain_module():
    model, x = small_ncsnpp(), torch.rand(3, 1, 16, 16)
    bits = partial(ncsn_fast.log_likelihood, evaluations=16, seed=0)
    whole, ends = bits(model, x), model.sigmas[[-1, 0]].tolist()
    torch.testing.assert_close(
        bits(model, x[1:], first=1, batch_size=1), whole[1:], rtol=1e-4, atol=0
    )
    torch.testing.assert_close(bits(model.forward, x, sigma_range=ends), whole, rtol=1e-4, atol=0)
    assert not torch.equal(bits(model, x, seed=1), whole)


@pytest.mark.parametrize(
    ("model", "images", "words"),
    [
        (tiny, torch.rand(1, 1, 8, 8), "sees sigma.*NCSNv2 guesses"),
        (lambda: mixtures_score, torch.rand(1, 3), "pass sigma_range="),
        (gaussian, torch.rand(1, 8, 8), r"\[N, C, H, W\]"),
        (gaussian, torch.full((1, 1, 8, 8), torch.nan), "finite"),
        (gaussian, 255 * torch.rand(1, 1, 8, 8), "these span"),
    ],
)
def test_refusals(model, images, words):
    with pytest.raises(ValueError, match=words):
        ncsn_fast.log_likelihood(model(), images)
