"""Fills in what an official checkpoint lacks, from its config and the published settings."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.published import matching_release
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.settings import (
    geometric_ladder,
    same_ladder,
    uniform_ladder,
)

# Options that change what the network computes, but that its weights do not show.
FUNCTION_CHOICES = ("activation", "padding", "input_transform", "divide_by_sigma")
SAMPLING_FIELDS = {
    "steps_per_level": "sampling.n_steps_each",
    "step_size": "sampling.step_lr",
    "denoise": "sampling.denoise",
}


def describe(architecture: Architecture, sigmas: Tensor | None) -> Description[Architecture]:
    """Start a description from the weights alone, with the FUNCTION_CHOICES marked as assumed."""
    description = Description(architecture, None)
    description.origins.update(dict.fromkeys(FUNCTION_CHOICES, "assumed"))
    if sigmas is not None:
        description.set("from the weights", sigmas=sigmas)
    return description


def apply_config(
    description: Description[Architecture], config: Mapping[str, Any], name: str
) -> None:
    """Copy a config's settings into the description. Raises if they contradict the weights."""
    architecture, origin = description.architecture, f"from {name}"
    _check_agreement(architecture, config, name)
    if description.sigmas is None and (sigmas := _ladder(config, name)) is not None:
        description.set(origin, sigmas=sigmas)
    if "model.nonlinearity" in config and not architecture.conditional:
        description.set(origin, activation=config["model.nonlinearity"])
    if config.get("data.rescaled"):
        description.set(origin, input_transform="rescaled")
    elif "data.logit_transform" in config:
        description.set(origin, input_transform="logit" if config["data.logit_transform"] else None)
    if sides := config.get("data.image_size"):
        if "data.image_width" in config:
            description.set(
                origin, shape=(architecture.channels, sides[0], config["data.image_width"])
            )
        elif sides[0] == sides[1]:
            description.set(origin, shape=(architecture.channels, *sides))
        else:
            description.origins["shape"] = f"{name} gives {list(sides)}, which may be H, W or W, H"
    for setting, key in SAMPLING_FIELDS.items():
        if key in config:
            description.set(origin, **{setting: config[key]})
    if config.get("sampling.consistent"):
        cause = f"{name} sets sampling.consistent, so its own are for a chain that we do not run"
        description.set(cause, steps_per_level=None, step_size=None)


def fits_ladder(description: Description[Architecture], config: Mapping[str, Any]) -> bool:
    """Whether the config's noise levels, if it gives any, agree with those of the weights."""
    sigmas = description.sigmas
    levels = description.architecture.norm_levels if sigmas is None else len(sigmas)
    if levels is not None and config.get("model.num_classes", levels) != levels:
        return False
    stated = None if sigmas is None else _ladder(config, "the config")
    return sigmas is None or stated is None or same_ladder(sigmas, stated)


def refuse_lidar_fork(config: Mapping[str, Any], name: str) -> None:
    """Raise an error if the config seems to be from a LiDAR fork of NCSNv2.

    Such a fork's weights look like the official network's, but were trained with circular padding.
    """
    is_lidar = re.search("lidar|kitti(?!es)|nuscenes", config.get("data.dataset", ""))
    if is_lidar or "data.image_width" in config:
        raise ValueError(
            f"{name} has the {'data.dataset' if is_lidar else 'data.image_width'} of a LiDAR fork, "
            "whose convolutions wrap round: pass padding= with 'circular', or else 'zeros'"
        )


def apply_published(description: Description[Architecture]) -> None:
    """Fill in unset settings from the released checkpoint with the same noise levels, if any.

    An unset `denoise` always gets the value that was published for NCSN or NCSNv2.
    """
    architecture = description.architecture
    if "denoise" not in description.origins:
        description.set(
            "assumed: as published for this family", denoise=not architecture.conditional
        )
    release = matching_release(architecture, description.sigmas)
    if release is None:
        return
    published: dict[str, Any] = {
        "sigmas": release.sigmas,
        "steps_per_level": release.steps_per_level,
        "step_size": release.step_size,
    }
    if release.channels == architecture.channels:
        published["shape"] = (release.channels, release.side, release.side)
    unset = {name: value for name, value in published.items() if name not in description.origins}
    description.set(f"assumed: as published for {release.title}", **unset)


def _check_agreement(architecture: Architecture, config: Mapping[str, Any], name: str) -> None:
    in_weights = {
        "data.channels": architecture.channels,
        "model.ngf": architecture.width,
        "model.num_classes": architecture.norm_levels,
        "model.normalization": "InstanceNorm++" if architecture.norm_keeps_means else None,
    }
    for key, value in in_weights.items():
        if value is not None and config.get(key, value) != value:
            raise ValueError(f"{name} says {key}: {config[key]}, but the weights have {value}")


def _ladder(config: Mapping[str, Any], name: str) -> Tensor | None:
    """Return the noise levels that a config describes, or None if it describes none."""
    keys = ("model.sigma_begin", "model.sigma_end", "model.num_classes")
    given = [key for key in keys if key in config]
    if not given or given == ["model.num_classes"]:
        return None
    if len(given) < len(keys):
        raise ValueError(
            f"{name} sets {given[0]}, but the noise levels need all of {', '.join(keys)}"
        )
    top, bottom, levels = (config[key] for key in keys)
    spacing = config.get("model.sigma_dist", "geometric")
    if spacing == "geometric":
        return geometric_ladder(top, bottom, levels)
    if spacing == "uniform":
        return uniform_ladder(top, bottom, levels)
    raise ValueError(f"{name}: model.sigma_dist is {spacing!r}, not geometric or uniform")
