"""The model that a new run starts from: fresh, or a checkpoint to fine-tune."""

import copy
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ncsn_fast.arguments import refuse_options
from ncsn_fast.checkpoint.save import describe_module
from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import Range, check_suits_model
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.equivalence import read_architecture
from ncsn_fast.models.ladder import (
    LOWEST_SIGMA,
    STEPS_PER_LEVEL,
    choose_ladder,
    choose_step_size,
    largest_distance,
)
from ncsn_fast.models.live import looks_like_ncsn
from ncsn_fast.models.model import ScoreNetwork, assemble
from ncsn_fast.models.own_network import OwnArchitecture
from ncsn_fast.models.settings import SamplingSettings, as_ladder, geometric_ladder, in_units_of
from ncsn_fast.models.sigma_network import Network, SigmaNetwork
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.training.new_ncsnpp import ncsnpp_for, published_chain
from ncsn_fast.training.recipe import Recipe

# The top sigma is measured on at most this many images, and this many values in all.
DISTANCE_IMAGES, DISTANCE_VALUES = 10_000, 2**26
# Data that spans less of [0, 1] is stretched to fill it, or the lowest noise level would drown it.
NARROW_SPAN = 0.5


def starting_model(
    recipe: Recipe, given: Collection[str], images: Images, values: Range, init: nn.Module | None
) -> Network:
    """Build the model that training starts from: a new one, or a copy of `init`.

    `given` names the settings that the user chose, and `values` is the range of the images.
    """
    if values[0] == values[1]:
        raise ValueError(f"every value in the data is {values[0]}")
    sees_sigma = recipe.family == "ncsnpp" if init is None else not looks_like_ncsn(init)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        return (_sigma_network if sees_sigma else _ncsn)(recipe, given, images, values, init)


def _data_range(images: Images, values: Range, inherited: Range | None) -> Range | None:
    """Return the range that the network should map to [0, 1], or None if no mapping is needed."""
    if inherited:
        check_suits_model(values, inherited)
        return inherited
    (low, high), are_counts = values, images.scale == 1 < images.full_scale
    return values if low < 0 or high > 1 or high - low < NARROW_SPAN or are_counts else None


def _sigma_network(
    recipe: Recipe, given: Collection[str], images: Images, values: Range, init: nn.Module | None
) -> SigmaNetwork:
    """Build a new NCSN++, copy a `SigmaNetwork`, or wrap the user's own module."""
    refuse_options("a network that sees sigma", step_size=recipe.step_size)
    levels, snr = published_chain(images.shape)
    inherited = init.sampling if isinstance(init, SigmaNetwork) else SamplingSettings(snr=snr)
    space = ChainSpace(None, _data_range(images, values, inherited.data_range))
    if recipe.sigmas is not None:
        if isinstance(init, SigmaNetwork) and not init.architecture.is_continuous:
            raise ValueError("sigmas cannot be chosen: this init model's levels are a part of it")
        sigmas = as_ladder(recipe.sigmas) * (1 if "sigmas" in given else space.unit)
    elif isinstance(init, SigmaNetwork):
        sigmas = as_ladder(init.sigmas) * (1 if inherited.data_range else space.unit)
    else:
        sigmas = geometric_ladder(_top_sigma(images, space), LOWEST_SIGMA, levels) * space.unit
    channels, height, width = images.shape
    sampling = replace(
        inherited,
        shape=(channels, height, width),
        steps_per_level=recipe.steps_per_level or inherited.steps_per_level,
        data_range=space.data_range,
        is_complex=images.is_complex or None,
    )
    model: SigmaNetwork
    if init is None:
        model = ncsnpp_for(images.shape, recipe.width, recipe.depth).build()
    elif isinstance(init, SigmaNetwork):
        model = copy.deepcopy(init).cpu().float()
    else:
        model = OwnArchitecture(channels, type(init).__name__).around(init, None, sigmas, sampling)
    model.architecture.check_shape(images.shape)
    model.sigmas, model.sampling = sigmas, sampling
    return model


def _ncsn(
    recipe: Recipe, given: Collection[str], images: Images, values: Range, init: nn.Module | None
) -> ScoreNetwork:
    """Build a new NCSN or NCSNv2, or copy `init`, with noise levels and settings for the data."""
    if init is None:
        side = max(images.shape[1:])
        depth = recipe.depth or ("base" if side < 96 else "deeper" if side < 256 else "deepest")
        architecture = Architecture(images.shape[0], recipe.width, depth)
        sigmas, inherited = None, SamplingSettings(denoise=recipe.family == "ncsnv2")
    else:
        known = describe_module(init, read_architecture(init))
        architecture, sigmas, inherited = known.architecture, known.sigmas, known.sampling
    architecture.check_shape(images.shape)
    data_range = _data_range(images, values, inherited.data_range)
    space = ChainSpace(architecture.input_transform, data_range)
    # The user's sigmas and step size are in the data's units. All others are for [0, 1] so far.
    if not inherited.data_range:
        sigmas, inherited = in_units_of(space.unit, sigmas, inherited)
    unit = {name: 1 if name in given else space.unit for name in ("sigmas", "step_size")}

    if recipe.sigmas is not None:
        sigmas = as_ladder(recipe.sigmas) * unit["sigmas"]
        inherited = replace(inherited, step_size=None)
    elif sigmas is None:
        sigmas = choose_ladder(_top_sigma(images, space), math.prod(images.shape)) * space.unit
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


def _top_sigma(images: Images, space: ChainSpace) -> float:
    """Return the largest distance between two images, with the data's range scaled to [0, 1].

    In a large data set, it is measured on an evenly spaced subset.
    """
    values = math.prod(images.shape)
    count = min(len(images), DISTANCE_IMAGES, max(2, DISTANCE_VALUES // values))
    spread = np.linspace(0, len(images) - 1, count).astype(int).tolist()
    top = largest_distance(space.from_data(images.batch(spread)) / space.unit)
    if (top := float(f"{top:.3g}")) <= LOWEST_SIGMA:
        raise ValueError(
            f"no two images are over {LOWEST_SIGMA} apart: scale the data up, or pass sigmas="
        )
    return top
