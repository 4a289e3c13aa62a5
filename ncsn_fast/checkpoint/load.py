"""`load`: from any checkpoint to a plain, trainable network."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Literal

import torch
from torch import Tensor

from ncsn_fast.arguments import check_flags
from ncsn_fast.checkpoint.config import ConfigSource, config_inside, is_ncsn_config, read_config
from ncsn_fast.checkpoint.infer import (
    Description,
    apply_config,
    apply_published,
    describe,
    fits_ladder,
    refuse_lidar_fork,
)
from ncsn_fast.checkpoint.locate import find_checkpoint, find_config
from ncsn_fast.checkpoint.native import describe_native, is_safetensors, read_safetensors
from ncsn_fast.checkpoint.torch_file import named_tensors, read_torch_file
from ncsn_fast.checkpoint.weights import Weights, choose_weights
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.ladder import step_size_for_new_ladder
from ncsn_fast.models.model import ScoreNetwork, assemble, convolutions, skeleton
from ncsn_fast.models.recognise import check_finite, recognise
from ncsn_fast.models.settings import Ladder, as_ladder, as_shape


def load(
    source: str | Path,
    config: ConfigSource | Literal[False] | None = None,
    *,
    ema: bool | None = None,
    entry: str | None = None,
    device: torch.device | str | None = None,
    shape: Sequence[int] | None = None,
    sigmas: Ladder | None = None,
    input_transform: str | EllipsisType | None = ...,
    activation: str | None = None,
    padding: str | None = None,
    divide_by_sigma: bool | None = None,
) -> ScoreNetwork:
    """Read a checkpoint file, a run folder or a bundled model ("fashion").

    `config` defaults to the one stored in or beside the checkpoint; False reads none. `ema`
    defaults to the EMA weights where there are some. `entry` names one of several sets of weights
    in a file. The other options say what weights cannot, and win over any config. Print the result
    to see what was read and what was assumed.
    """
    check_flags(ema=ema, divide_by_sigma=divide_by_sigma)
    path = find_checkpoint(source)
    stored, header = (
        read_safetensors(path) if is_safetensors(path) else (read_torch_file(path), None)
    )
    tensors = named_tensors(stored)
    if header is not None:  # a training run also holds the optimizer's tensors
        tensors = {key: t for key, t in tensors.items() if key.rpartition("/")[0] in ("", "ema")}
    choose = partial(choose_weights, tensors, entry=entry, file_name=str(path))
    chosen = choose(ema=ema)
    stored_sigmas, weights = _split_off_sigmas(chosen.weights)
    architecture = recognise(weights)
    if header is None:
        description = describe(architecture, stored_sigmas)
    else:
        description = describe_native(header, architecture, stored_sigmas, path)

    replaced = {"data.image_size": shape, "model.nonlinearity": activation}
    skipped = [field for field, option in replaced.items() if option is not None]
    if config is None and header is None:
        config = config_inside(stored)  # type: ignore[assignment]
        if not is_ncsn_config(config):
            config = find_config(path, partial(fits_ladder, description), skipped) or config
    config_name = Path(config).name if isinstance(config, str | Path) else "the config"
    fields = read_config(config, config_name, skipped) if config else {}
    if padding is None:
        refuse_lidar_fork(fields, config_name)
    if ema is None and fields.get("model.ema") is False:
        with suppress(ValueError):  # the file may hold nothing but the average
            chosen = choose(ema=False)
            weights = _split_off_sigmas(chosen.weights)[1]
    check_finite(weights)
    description.origins["weights"] = f"{'EMA weights ' * chosen.is_average}from {path.name}"
    apply_config(description, fields, config_name)
    if sigmas is not None:
        _replace_ladder(description, as_ladder(sigmas))

    options = {
        "shape": None if shape is None else as_shape(shape, architecture.channels),
        "activation": activation,
        "circular_convs": None if padding is None else circular_convs(architecture, padding),
        "divide_by_sigma": divide_by_sigma,
    }
    description.set("given", **{key: value for key, value in options.items() if value is not None})
    if input_transform is not ...:
        description.set("given", input_transform=input_transform)
    if header is None:
        apply_published(description)
    _check(description, weights_hold_sigmas=stored_sigmas is not None)

    model = assemble(description.architecture, weights, description.sigmas, description.sampling)
    model.origins = description.origins
    return model.to(device)


def circular_convs(architecture: Architecture, padding: str) -> frozenset[str]:
    ends = frozenset({"begin_conv", "end_conv"})
    inner = frozenset(
        name for name in convolutions(skeleton(architecture)) if not name.endswith(".conv")
    )
    patterns = {"zeros": frozenset[str](), "circular": inner - ends, "circular_ends": ends}
    if padding not in patterns:
        raise ValueError(f"padding is {padding!r}; choose from {list(patterns)}")
    return patterns[padding]


def _split_off_sigmas(weights: Weights) -> tuple[Tensor | None, Weights]:
    return weights.get("sigmas"), {name: w for name, w in weights.items() if name != "sigmas"}


def _replace_ladder(description: Description, sigmas: Tensor) -> None:
    old, sampling = description.sigmas, description.sampling
    description.set("given", sigmas=sigmas)
    if old is not None:
        step = step_size_for_new_ladder(sampling, old, sigmas, description.architecture.conditional)
        if step != sampling.step_size:
            description.set("chosen for the given sigmas", step_size=step)


def _check(description: Description, weights_hold_sigmas: bool) -> None:
    architecture, sigmas = description.architecture, description.sigmas
    if description.sampling.shape:
        architecture.check_shape(description.sampling.shape)
    if sigmas is not None:
        architecture.check_levels(len(sigmas))
    if not architecture.divide_by_sigma:
        return
    if not weights_hold_sigmas and description.origins["divide_by_sigma"] == "assumed":
        raise ValueError(
            "these NCSNv2 weights hold no sigmas, so they may be from a fork that does not divide "
            "its output by sigma: pass divide_by_sigma=True or False"
        )
    if sigmas is None:
        raise ValueError("neither the weights nor a config give the noise levels: pass sigmas=")
