"""Small networks that see sigma, and one whose score is known exactly."""

import torch
from torch import nn

import ncsn_fast
from ncsn_fast.backends import philox
from ncsn_fast.models.own_network import OwnArchitecture
from ncsn_fast.models.settings import SamplingSettings, geometric_ladder
from tests.goldens import DATA

CHECKPOINT = DATA / "checkpoints/ncsnpp/checkpoint_24.pth"
MEAN, DEVIATION = 0.5, 0.1


def small_ncsnpp(**options):
    """The official network at 16x16 with 12 noise levels, and synthetic weights."""
    return ncsn_fast.load(CHECKPOINT, **{"shape": (16, 16), "snr": 0.16} | options)


class GaussianScore(nn.Module):
    def forward(self, x, sigma):
        return (MEAN - x) / (DEVIATION**2 + sigma.view(-1, 1, 1, 1) ** 2)


def gaussian(levels=200, **settings):
    """Of pixels that are independent normals."""
    sampling = SamplingSettings((1, 32, 32), **settings)
    sigmas = geometric_ladder(50, 0.01, levels)
    return OwnArchitecture(1, "Gaussian").around(GaussianScore(), None, sigmas, sampling)


def noise_of(seed, index, shape):
    """The start's draw, and then each step's, of one image."""
    draw, key, indices = philox.START_DRAW, torch.tensor([seed]), torch.tensor([index])
    while True:
        yield philox.normal(key, indices, draw, torch.Size(shape).numel()).view(1, *shape)
        draw = (draw + 1) % 2**32 or 1
