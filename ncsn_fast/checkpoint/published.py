"""The settings that the released checkpoints were sampled with."""

from typing import NamedTuple

from torch import Tensor

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.ladder import LOWEST_SIGMA
from ncsn_fast.models.settings import geometric_ladder, same_ladder


class Release(NamedTuple):
    title: str
    channels: int
    side: int
    depth: str
    top_sigma: float
    levels: int
    steps_per_level: int
    step_size: float
    conditional: bool = False

    @property
    def sigmas(self) -> Tensor:
        return geometric_ladder(self.top_sigma, LOWEST_SIGMA, self.levels)


RELEASES = {
    "ncsn-mnist": Release("NCSN MNIST", 1, 28, "base", 1, 10, 100, 2e-5, conditional=True),
    "ncsn-cifar10": Release("NCSN CIFAR-10", 3, 32, "base", 1, 10, 100, 2e-5, conditional=True),
    "ncsnv2-cifar10": Release("NCSNv2 CIFAR-10", 3, 32, "base", 50, 232, 5, 6.2e-6),
    "ncsnv2-celeba": Release("NCSNv2 CelebA", 3, 64, "base", 90, 500, 5, 3.3e-6),
    "ncsnv2-church": Release("NCSNv2 church", 3, 96, "deeper", 140, 788, 4, 4.9e-6),
    "ncsnv2-bedroom": Release("NCSNv2 bedroom", 3, 128, "deeper", 190, 1086, 3, 1.8e-6),
    "ncsnv2-ffhq": Release("NCSNv2 FFHQ", 3, 256, "deepest", 348, 2311, 3, 9e-7),
}


def matching_release(architecture: Architecture, sigmas: Tensor | None) -> Release | None:
    """Return the release of the same family with the same noise levels, or None.

    If `sigmas` is None, only the number of levels is compared. A release with the same channel
    count is preferred.
    """
    levels = architecture.norm_levels if sigmas is None else len(sigmas)
    matches = [
        release
        for release in RELEASES.values()
        if release.conditional == architecture.conditional
        and release.levels == levels
        and (sigmas is None or same_ladder(sigmas, release.sigmas))
    ]
    return max(matches, key=lambda release: release.channels == architecture.channels, default=None)
