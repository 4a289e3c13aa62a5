"""The model that a new run starts from: fresh, or a checkpoint to fine-tune."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ncsn_fast.checkpoint.save import describe_module
from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import Range, check_suits_model
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.equivalence import read_architecture
from ncsn_fast.models.ladder import (
    STEPS_PER_LEVEL,
    choose_ladder,
    choose_step_size,
    largest_distance,
)
from ncsn_fast.models.model import ScoreNetwork, assemble
from ncsn_fast.models.settings import SamplingSettings, as_ladder, in_units_of
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.training.recipe import Recipe

DISTANCE_IMAGES, DISTANCE_VALUES = 10_000, 2**26  # the most that the top sigma is measured on
NARROW_SPAN = 0.5  # data that fills less of [0, 1] is stretched, or the lowest level would drown it


def starting_model(
    recipe: Recipe, given: Collection[str], images: Images, values: Range, init: nn.Module | None
) -> ScoreNetwork:
    """`given` names the settings that the user chose, and `values` is the range of the images."""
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
    (low, high), data_range = values, inherited.data_range
    are_counts = images.scale == 1 < images.full_scale
    if data_range:
        check_suits_model(values, data_range)
    elif low < 0 or high > 1 or high - low < NARROW_SPAN or are_counts:
        data_range = values
    space = ChainSpace(architecture.input_transform, data_range)
    # The user's sigmas and step size are in the data's units. All others are for [0, 1] so far.
    if not inherited.data_range:
        sigmas, inherited = in_units_of(space.unit, sigmas, inherited)
    unit = {name: 1 if name in given else space.unit for name in ("sigmas", "step_size")}

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        if recipe.sigmas is not None:
            sigmas = as_ladder(recipe.sigmas) * unit["sigmas"]
            inherited = replace(inherited, step_size=None)
        elif sigmas is None:
            sigmas = _ladder_from_data(images, space)
        steps = recipe.steps_per_level or inherited.steps_per_level or STEPS_PER_LEVEL
        step_size = inherited.step_size if steps == inherited.steps_per_level else None
        # A preset's step size is meant for its own noise levels.
        if recipe.step_size and ("step_size" in given or "sigmas" not in given):
            step_size = recipe.step_size * unit["step_size"] ** 2
        step_size = step_size or choose_step_size(sigmas, steps)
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


def _ladder_from_data(images: Images, space: ChainSpace) -> torch.Tensor:
    values = math.prod(images.shape)
    count = min(len(images), DISTANCE_IMAGES, max(2, DISTANCE_VALUES // values))
    spread = np.linspace(0, len(images) - 1, count).astype(int).tolist()
    top = largest_distance(space.from_data(images.batch(spread)) / space.unit)
    return choose_ladder(float(f"{top:.3g}"), values) * space.unit
