"""The model that a new run starts from: fresh, or a checkpoint to fine-tune."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ncsn_fast.checkpoint.save import describe_module
from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import Range, check_suits_model
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.ladder import (
    LOWEST_SIGMA,
    STEPS_PER_LEVEL,
    choose_ladder,
    choose_step_size,
    largest_distance,
)
from ncsn_fast.models.live import read_architecture
from ncsn_fast.models.model import ScoreNetwork, assemble
from ncsn_fast.models.settings import SamplingSettings, as_ladder
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.training.recipe import Recipe

DISTANCE_IMAGES, DISTANCE_VALUES = 10_000, 2**26  # the most that the top sigma is measured on
# Data that fills less of [0, 1] is stretched, if the lowest noise level is over that share of it.
NARROW_SPAN, LARGEST_NOISE_SHARE = 0.5, 0.02


def starting_model(
    recipe: Recipe, images: Images, values: Range, init: nn.Module | None
) -> ScoreNetwork:
    """`values` is the range that the images span."""
    if values[0] == values[1]:
        raise ValueError(f"every value in the data is {values[0]}")
    if init is None:
        side = max(images.shape[1:])
        depth = recipe.depth or ("base" if side < 96 else "deeper" if side < 256 else "deepest")
        architecture = Architecture(images.shape[0], recipe.width, depth)
        sigmas, inherited = None, SamplingSettings(denoise=recipe.family == "ncsnv2")
    else:
        known = describe_module(init, read_architecture(init))
        architecture, sigmas, inherited = known.architecture, known.sigmas, known.sampling
    architecture.check_shape(images.shape)
    if data_range := inherited.data_range:
        check_suits_model(values, data_range)
    elif images.scale == 1 < images.full_scale:
        data_range = values  # which shows that these integers were taken as counts
    else:
        ladder = sigmas if recipe.sigmas is None else recipe.sigmas
        data_range = _range_to_map(values, LOWEST_SIGMA if ladder is None else float(ladder[-1]))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        if recipe.sigmas is not None:
            sigmas, inherited = as_ladder(recipe.sigmas), replace(inherited, step_size=None)
        elif sigmas is None:
            sigmas = _ladder_from_data(images, ChainSpace(architecture.input_transform, data_range))
        steps = recipe.steps_per_level or inherited.steps_per_level or STEPS_PER_LEVEL
        kept = inherited.step_size if steps == inherited.steps_per_level else None
        step_size = recipe.step_size or kept or choose_step_size(sigmas, steps)
        channels, height, width = images.shape
        sampling = SamplingSettings(
            (channels, height, width),
            steps,
            step_size,
            inherited.denoise,
            data_range,
            images.is_complex or None,
        )
        if init is not None:
            architecture.check_levels(len(sigmas))
            # The loss needs the score, also from a fork that divides by sigma in its sampler.
            divides = architecture.chain_divides(len(sigmas))
            architecture = replace(architecture, divide_by_sigma=divides)
            return assemble(architecture, dict(init.named_parameters()), sigmas, sampling)
        if recipe.family == "ncsn":
            architecture = replace(architecture, norm_levels=len(sigmas), divide_by_sigma=False)
        return ScoreNetwork(architecture, sigmas, sampling)


def _range_to_map(values: Range, lowest_sigma: float) -> Range | None:
    """None where the values suit [0, 1] as they are."""
    low, high = values
    drowns = high - low < NARROW_SPAN and lowest_sigma > LARGEST_NOISE_SHARE * (high - low)
    return values if low < 0 or high > 1 or drowns else None


def _ladder_from_data(images: Images, space: ChainSpace) -> torch.Tensor:
    values = math.prod(images.shape)
    count = min(len(images), DISTANCE_IMAGES, max(2, DISTANCE_VALUES // values))
    spread = np.linspace(0, len(images) - 1, count).astype(int).tolist()
    top = largest_distance(space.from_data(images.batch(spread)))
    return choose_ladder(float(f"{top:.3g}"), values)
