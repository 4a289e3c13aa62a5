"""The model that a new run starts from: fresh, or a checkpoint to fine-tune."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from ncsn_fast.checkpoint.save import describe_module
from ncsn_fast.data.images import Images
from ncsn_fast.network.architecture import Architecture
from ncsn_fast.network.ladder import (
    STEPS_PER_LEVEL,
    choose_ladder,
    choose_step_size,
    largest_distance,
)
from ncsn_fast.network.live import read_architecture
from ncsn_fast.network.model import ScoreNetwork, assemble
from ncsn_fast.network.settings import SamplingSettings, as_ladder
from ncsn_fast.sampling.space import Space
from ncsn_fast.training.recipe import Recipe

DISTANCE_IMAGES, DISTANCE_VALUES = 10_000, 2**26  # the most that the top sigma is measured on


@dataclass(frozen=True)
class Survey:
    data_range: tuple[float, float] | None  # None where the values lie in [0, 1]
    digest: str


def survey(images: Images) -> Survey:
    """Reads every image once, so that a bad one is named before training starts."""
    low, high, digest = math.inf, -math.inf, hashlib.sha256(repr(images.shape).encode())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a Dataset may augment at random
        for part in images.parts():
            batch = images.batch(part)
            broken = ~batch.flatten(1).isfinite().all(1)
            if broken.any():
                raise ValueError(f"image {part[int(broken.nonzero()[0])]} holds NaN or infinity")
            low, high = min(low, batch.min().item()), max(high, batch.max().item())
            digest.update(batch.numpy().data)
    if low == high:
        raise ValueError(f"every value in the data is {low}")
    return Survey(None if low >= 0 and high <= 1 else (low, high), digest.hexdigest()[:16])


def starting_model(
    recipe: Recipe, images: Images, found: Survey, init: nn.Module | None
) -> ScoreNetwork:
    if init is None:
        side = max(images.shape[1:])
        depth = recipe.depth or ("base" if side < 96 else "deeper" if side < 256 else "deepest")
        architecture = Architecture(images.shape[0], recipe.width, depth)
        sigmas, inherited = None, SamplingSettings(denoise=recipe.family == "ncsnv2")
    else:
        known = describe_module(init, read_architecture(init))
        architecture, sigmas, inherited = known.architecture, known.sigmas, known.sampling
    architecture.check_shape(images.shape)
    data_range = inherited.data_range or found.data_range

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        if recipe.sigmas is not None:
            sigmas, inherited = as_ladder(recipe.sigmas), replace(inherited, step_size=None)
        elif sigmas is None:
            sigmas = _ladder_from_data(images, Space(architecture.input_transform, data_range))
        steps = recipe.steps_per_level or inherited.steps_per_level or STEPS_PER_LEVEL
        kept = inherited.step_size if steps == inherited.steps_per_level else None
        step_size = recipe.step_size or kept or choose_step_size(sigmas, steps)
        channels, height, width = images.shape
        sampling = SamplingSettings(
            (channels, height, width), steps, step_size, inherited.denoise, data_range
        )
        if init is not None:
            architecture.check_levels(len(sigmas))
            return assemble(architecture, dict(init.named_parameters()), sigmas, sampling)
        if recipe.family == "ncsn":
            architecture = replace(architecture, norm_levels=len(sigmas), divide_by_sigma=False)
        return ScoreNetwork(architecture, sigmas, sampling)


def _ladder_from_data(images: Images, space: Space) -> torch.Tensor:
    values = math.prod(images.shape)
    count = min(len(images), DISTANCE_IMAGES, max(2, DISTANCE_VALUES // values))
    spread = np.linspace(0, len(images) - 1, count).astype(int).tolist()
    top = largest_distance(space.from_data(images.batch(spread)))
    return choose_ladder(float(f"{top:.3g}"), values)
