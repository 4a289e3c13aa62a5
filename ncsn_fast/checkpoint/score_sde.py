"""Reads and writes score_sde's NCSN++ checkpoints.

The architecture comes from the weights, and the sampling settings from the matching release.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.checkpoint.description import Description
from ncsn_fast.files import atomic_write
from ncsn_fast.models.ladder import LOWEST_SIGMA
from ncsn_fast.models.ncsnpp import NcsnppArchitecture
from ncsn_fast.models.settings import geometric_ladder, same_ladder

UNTRAINED_WEIGHT = "all_modules.0.W"  # the Fourier frequencies, which the EMA list leaves out
# The channels at each resolution of the released networks.
SMALL, LARGE = (128, 256, 256, 256), (128, 128, 256, 256, 256, 256, 256)
HUGE = (16, 32, 64, 128, 256, 512, 512, 512)


class Release(NamedTuple):
    title: str
    side: int
    architecture: NcsnppArchitecture
    top_sigma: float
    levels: int
    snr: float

    @property
    def sigmas(self) -> Tensor:
        return geometric_ladder(self.top_sigma, LOWEST_SIGMA, self.levels)


def _small(blocks: int = 4, attention: int = 1, is_discrete: bool = False) -> NcsnppArchitecture:
    return NcsnppArchitecture(3, SMALL, 128, blocks, (attention,), is_discrete=is_discrete)


_LARGE = NcsnppArchitecture(3, LARGE, 128, 2, (4,), is_pyramid=True)
_HUGE = NcsnppArchitecture(3, HUGE, 16, 1, (6,), is_pyramid=True)
_MRI = NcsnppArchitecture(1, SMALL, 128, 4, ())
RELEASES = {
    "ncsnpp-cifar10": Release("CIFAR-10", 32, _small(), 50, 1000, 0.16),
    "ncsnpp-cifar10-deep": Release("CIFAR-10, deep", 32, _small(8), 50, 1000, 0.16),
    "ncsnpp-cifar10-discrete": Release("CIFAR-10", 32, _small(4, 1, True), 50, 1000, 0.16),
    "ncsnpp-celeba": Release("CelebA", 64, _small(4, 2, True), 90, 1000, 0.17),
    "ncsnpp-ffhq256": Release("CelebA-HQ and FFHQ", 256, _LARGE, 348, 2000, 0.075),
    "ncsnpp-bedroom": Release("LSUN bedroom", 256, _LARGE, 378, 2000, 0.075),
    "ncsnpp-church": Release("LSUN church", 256, _LARGE, 380, 2000, 0.075),
    "ncsnpp-ffhq1024": Release("CelebA-HQ and FFHQ", 1024, _HUGE, 1348, 2000, 0.15),
    "ncsnpp-mri": Release("score-MRI", 320, _MRI, 378, 2000, 0.075),
}


def recognise_ncsnpp(weights: Mapping[str, Tensor]) -> NcsnppArchitecture:
    """Infer the architecture from the encoder's weights. `assemble` later checks the others."""
    layers: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, weight in weights.items():
        prefix, index, name = (*key.split(".", 2), "", "")[:3]
        if prefix == "all_modules" and index.isdecimal():
            layers[int(index)][name] = weight
    is_discrete = UNTRAINED_WEIGHT not in weights
    embedding_layers = 2 if is_discrete else 3  # two linear layers, after any Fourier features
    stem, *body = [layers[index] for index in sorted(layers)][embedding_layers:] or [{}]
    # Split the layers into resolutions at each `InputPath`. The last part includes the decoder.
    levels: list[list[dict[str, Tensor]]] = [[]]
    for layer in body:
        is_path = "Dense_0.weight" not in layer and {"Conv_0.bias", "Conv2d_0.bias"} & layer.keys()
        if is_path:
            levels.append([])
        else:
            levels[-1].append(layer)
    if stem.get("weight", torch.empty(0)).ndim != 4 or not all(
        len(level) > 1 and "Conv_0.bias" in level[0] for level in levels
    ):
        raise ValueError("these weights have score_sde's names, but not the layers of its NCSN++")
    # The first part has one more block, which downsamples. If it is the only part, it instead has
    # 2 * blocks + 3: the encoder's, two in the middle, and blocks + 1 in the decoder.
    blocks = sum("Dense_0.weight" in layer for layer in levels[0])
    return NcsnppArchitecture(
        channels=stem["weight"].shape[1],
        level_channels=tuple(len(level[0]["Conv_0.bias"]) for level in levels),
        width=len(stem["weight"]),
        blocks=blocks - 1 if len(levels) > 1 else (blocks - 3) // 2,
        attention_levels=tuple(k for k, level in enumerate(levels) if "NIN_0.W" in level[1]),
        is_pyramid=any(layer.keys() == {"Conv_0.weight", "Conv_0.bias"} for layer in body),
        is_discrete=is_discrete,
    )


def describe_ncsnpp(
    weights: Mapping[str, Tensor], sigmas: Tensor | None, sde: str | None
) -> Description[NcsnppArchitecture]:
    description = Description(recognise_ncsnpp(weights), None)
    if description.architecture.is_discrete and sde is None:
        raise ValueError(
            "these weights could be from score_sde's ve, vp or subvp folder, which look alike but "
            "mean different things: pass sde='ve' if they are from ve"
        )
    if sigmas is None:
        return description
    description.set("from the weights", sigmas=sigmas)
    for release in RELEASES.values():
        if release.architecture == description.architecture and same_ladder(
            sigmas.float(), release.sigmas
        ):
            shape = release.architecture.channels, release.side, release.side
            origin = f"assumed: as published for NCSN++ {release.title}"
            description.set(origin, shape=shape, snr=release.snr)
    return description


def write_score_sde(path: Path, description: Description, weights: Mapping[str, Tensor]) -> None:
    """Write a checkpoint in score_sde's layout, with `weights` as both the raw and the EMA set."""
    sigmas = description.sigmas
    if not isinstance(description.architecture, NcsnppArchitecture) or sigmas is None:
        raise ValueError(f"{description.architecture} has no official layout: save as .safetensors")
    if description.sampling.data_range or description.sampling.is_complex:
        raise ValueError("score_sde's layout holds only real data in [0, 1]: save as .safetensors")
    plain = {name: weight.detach().float().cpu().contiguous() for name, weight in weights.items()}
    trained = [weight for name, weight in plain.items() if name != UNTRAINED_WEIGHT]
    state = {"sigmas": sigmas.double(), **plain}
    stored = {
        "optimizer": torch.optim.Adam(plain.values(), lr=2e-4).state_dict(),
        "model": {f"module.{name}": value for name, value in state.items()},
        "ema": {"decay": 0.999, "num_updates": 0, "shadow_params": trained},
        "step": 0,
    }
    with atomic_write(path) as file:
        torch.save(stored, file)
