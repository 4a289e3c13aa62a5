"""Inpainting and interpolation."""

import math
from dataclasses import replace

import pytest
import torch

import ncsn_fast
from tests.helpers import tiny


@pytest.mark.parametrize(
    "mask_shape", [(9, 11), (2, 9, 11), (3, 9, 11), (2, 1, 9, 11), (2, 3, 9, 11)]
)
@pytest.mark.parametrize("transform", [None, "logit"])
def test_known_pixels_come_back_exactly(mask_shape, transform):
    images, mask = torch.rand(2, 3, 9, 11), torch.rand(mask_shape) < 0.5
    known = (mask[:, None] if mask_shape == (2, 9, 11) else mask).expand_as(images)
    holed = images.masked_fill(~known, math.nan)
    model = tiny(channels=3, input_transform=transform)
    result = ncsn_fast.inpaint(model, holed, mask, completions=3, batch_size=4).view(2, 3, 3, 9, 11)
    assert all(torch.equal(completion[known], images[known]) for completion in result.unbind(1))
    assert result.isfinite().all()
    assert not torch.equal(result[:, 0], result[:, 1])


def test_the_known_half_steers_the_other():
    """Every pixel of an image is one number, of prior N(0, 1)."""
    sigmas = torch.logspace(0.5, -1.5, 30)

    def score(x, labels):
        variance = sigmas[labels].view(-1, 1, 1, 1) ** 2
        return (x.sum((2, 3), keepdim=True) / (16 + variance) - x) / variance

    images = torch.tensor([-1.5, 0.8]).view(2, 1, 1, 1).expand(2, 1, 4, 4)
    options = {"sigmas": sigmas, "steps_per_level": 20, "step_size": 2e-4, "denoise": True}
    result = ncsn_fast.inpaint(
        score, images, torch.arange(4) < 2, completions=5, batch_size=3, **options
    )
    torch.testing.assert_close(result, images.repeat_interleave(5, 0), atol=0.1, rtol=0)


def test_images_are_read_in_the_models_units():
    model, stored = tiny(), torch.randint(256, (2, 1, 8, 8), dtype=torch.uint8)
    mask = torch.arange(8) < 4
    assert torch.equal(ncsn_fast.inpaint(model, stored, mask)[..., :4], stored[..., :4] / 255)
    assert ncsn_fast.inpaint(model, stored[:, 0], mask).shape == stored.shape
    model.sampling = replace(model.sampling, data_range=(0.0, 255.0))
    assert torch.equal(ncsn_fast.inpaint(model, stored, mask)[..., :4], stored[..., :4].float())
    for other in (stored / 255, stored * 16.0):
        with pytest.raises(ValueError, match=r"lie in \[0, 255\]"):
            ncsn_fast.inpaint(model, other, mask)


def test_complex_images_are_completed_as_two_channels():
    model, parts, mask = tiny(channels=2), torch.randn(2, 2, 8, 8), torch.rand(2, 8, 8) < 0.5
    images = torch.complex(parts[:, :1], parts[:, 1:])
    expected = ncsn_fast.inpaint(model, parts, mask[:, None], seed=0)
    found = ncsn_fast.inpaint(model, images, mask, seed=0)
    assert torch.equal(torch.cat([found.real, found.imag], 1), expected)


def test_an_empty_mask_is_sampling():
    model = tiny()
    result = ncsn_fast.inpaint(model, torch.rand(2, 1, 8, 8), torch.zeros(8, 8), seed=1)
    assert torch.equal(result, ncsn_fast.sample(model, 2, seed=1))


@pytest.mark.parametrize(
    ("images", "mask", "message"),
    [
        (torch.rand(3, 3, 8, 8), torch.ones(3, 8, 8), "each image, or for each channel"),
        (torch.rand(1, 3, 8, 8), torch.ones(7, 8), "does not fit"),
        (torch.rand(1, 3, 8, 8), torch.full((8, 8), 0.5), "only 1 or True"),
        (255 * torch.rand(1, 3, 8, 8), torch.ones(8, 8), r"lie in \[0, 1\]"),
        (torch.full((1, 3, 8, 8), math.nan), torch.ones(8, 8), "finite"),
    ],
)
def test_bad_inpainting(images, mask, message):
    with pytest.raises(ValueError, match=message):
        ncsn_fast.inpaint(tiny(channels=3), images, mask)


@pytest.mark.parametrize("method", ["langevin", "fast"])
def test_interpolation_turns_one_noise_into_the_other(method):
    options = {
        "sigmas": [2, 1],
        "shape": [500],
        "steps_per_level": 4,
        "step_size": 0.1,
        "seed": 3,
        "method": method,
    }

    def flat(x, labels):
        return torch.zeros_like(x)

    path = ncsn_fast.interpolate(flat, 3, first=6, batch_size=2, **options)
    start = ncsn_fast.sample(flat, 1, first=6, **options | {"step_size": 1e-30, "method": None})
    p, q = ncsn_fast.sample(flat, 2, first=6, init=start, **options) - start
    expected = start + torch.stack([p, (p + q) / math.sqrt(2), q])
    torch.testing.assert_close(path, expected, atol=1e-4, rtol=0)
