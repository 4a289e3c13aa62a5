"""`restore` on trained models, and its options."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ncsn_fast
from testbed.accuracy import error
from tests.goldens import DATA
from tests.helpers import tiny
from tests.sigma_models import gaussian

shrink = partial(F.avg_pool2d, kernel_size=2)
quickly = partial(ncsn_fast.restore, evaluations=4, seed=0, shape=(1, 4, 4))
OPERATORS = {
    "enlargement": shrink,
    "fourier": lambda x: torch.fft.fft2(x, norm="ortho")[:, :, [-7, -1, 0, 1, 2, 4, 11]],
    "gamma, which has no value below 0": lambda x: shrink(x**1.5),
}


def psnr(found, truth):
    return -10 * (found - truth).square().mean((1, 2, 3)).log10().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name"),
    [
        *(("fashion", name) for name in OPERATORS),
        *((DATA / "trained" / f"{k}_fashion", "fourier") for k in ("ncsn", "ncsnpp")),
    ],
)
def test_trained_models_recover_their_images(source, name):
    truth, forward = (
        ncsn_fast.sample("fashion", 2, seed=0, method="fast", evaluations=25),
        OPERATORS[name],
    )
    measured = forward(truth) + 0.02 * torch.randn_like(forward(truth))
    found = ncsn_fast.restore(source, measured, forward, noise=0.02, evaluations=50, seed=0)
    assert psnr(found, truth) > 21
    assert 0 <= found.min() < found.max() <= 1


def test_with_no_noise_it_meets_the_measurements():
    measured = torch.rand(2, 1, 2, 2)
    assert error(shrink(quickly(gaussian(), measured, shrink, clamp=False)), measured) < 1e-4


@pytest.mark.parametrize("forward", [shrink, lambda x: shrink(x).sin()])
def test_a_reconstruction_depends_on_its_seed_and_number_alone(forward):
    restore = partial(quickly, gaussian(), forward=forward, noise=0.1, samples=3)
    measured = torch.rand(2, 1, 2, 2)
    whole = restore(measured)
    assert whole.shape == (6, 1, 4, 4)
    assert error(restore(measured, batch_size=1), whole) < 1e-3
    assert error(restore(measured[1:].numpy().astype(np.float64), first=3), whole[3:]) < 1e-3
    assert error(restore(measured, seed=1), whole) > 0.01
    assert restore(measured[:0]).shape == (0, 1, 4, 4)


def test_each_image_may_have_its_own_mask_and_noise():
    truth, masks = torch.rand(2, 1, 4, 4), torch.rand(2, 1, 4, 4) < 0.5
    noise = torch.tensor([0, 10])
    with torch.inference_mode():
        found = quickly(gaussian(), truth * masks, lambda x: x.mul_(masks), noise=noise, samples=2)
    misfits = (
        ((found.view(2, 2, 1, 4, 4) - truth[:, None]) * masks[:, None]).flatten(2).abs().amax(2)
    )
    assert (misfits[0] < 1e-4).all()
    assert (misfits[1] > 0.1).all()


def test_a_model_of_complex_data_in_its_own_units():
    model = tiny(channels=2)
    model.sampling = replace(model.sampling, is_complex=True, data_range=(-50, 50))
    model.sigmas = 100 * model.sigmas

    def scan(x):
        return torch.fft.fft2(x)[..., :3, :]

    measured = scan(20 * torch.randn(2, 1, 8, 8, dtype=torch.complex64))
    found = ncsn_fast.restore(model, measured, scan, evaluations=3)
    torch.testing.assert_close(scan(found), measured, rtol=0, atol=0.1)


def test_it_shows_progress(capsys):
    quickly(gaussian(), torch.rand(2, 1, 2, 2), shrink, samples=3, batch_size=2, progress=True)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"forward": lambda x: x}, r"gives real \[2, 1, 4, 4\].*measured is real \[2, 1, 2, 2\]"),
        ({"forward": lambda x: shrink(x) * 1j}, "gives complex"),
        ({"forward": lambda x: shrink(x).detach()}, "no gradient"),
        ({"forward": lambda x: shrink(x).round()}, "no gradient"),
        ({"forward": lambda x: torch.from_numpy(shrink(x).numpy())}, "no gradient"),
        ({"forward": lambda x: shrink(x) + torch.randn(2, 2)}, "must add no noise"),
        ({"forward": lambda x: (-shrink(x)).log()}, "forward gives NaN"),
        ({"measured": torch.full((2, 1, 2, 2), torch.nan)}, "measured holds NaN"),
        ({"measured": torch.zeros(2, 1, 2, 2, dtype=torch.uint8)}, "uint8"),
        ({"noise": -1}, "standard deviation"),
        ({"noise": torch.ones(3)}, "one for each image"),
        ({"sigmas": [1, 0.1]}, "its own noise levels"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(ValueError, match=words):
        quickly(gaussian(), **{"measured": torch.rand(2, 1, 2, 2), "forward": shrink} | changes)


@pytest.mark.slow
def test_deepinvs_physics_bring_their_own_noise():
    physics = pytest.importorskip("deepinv").physics
    blur = physics.Blur(
        torch.eye(3)[None, None] / 3, "circular", noise_model=physics.GaussianNoise(0.1)
    )
    measured = blur(torch.rand(2, 1, 4, 4))
    expected = quickly(gaussian(), measured, blur.A, noise=0.1)
    assert torch.equal(quickly(gaussian(), measured, blur), expected)
    with pytest.raises(ValueError, match=r"pass noise=.*PoissonNoise"):
        quickly(gaussian(), measured, physics.Denoising(physics.PoissonNoise()))
