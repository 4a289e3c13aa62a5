"""`load`: from any checkpoint to a plain, trainable network."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Literal

import torch
from torch import Tensor, nn

from ncsn_fast.arguments import check_flags, refuse_options
from ncsn_fast.checkpoint.config import ConfigSource, config_inside, is_ncsn_config, read_config
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.diffusers_folder import find_pipeline
from ncsn_fast.checkpoint.infer import (
    apply_config,
    apply_published,
    describe,
    fits_ladder,
    refuse_lidar_fork,
)
from ncsn_fast.checkpoint.load_sigma_network import (
    Given,
    load_native,
    load_pipeline,
    load_score_sde,
)
from ncsn_fast.checkpoint.locate import find_checkpoint, find_config
from ncsn_fast.checkpoint.native import describe_native, is_safetensors, read_safetensors
from ncsn_fast.checkpoint.torch_file import named_tensors, read_torch_file
from ncsn_fast.checkpoint.weights import NCSNPP_MARK, choose_weights, split_off_sigmas
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.ladder import step_size_for_new_ladder
from ncsn_fast.models.model import assemble, convolutions, skeleton
from ncsn_fast.models.recognise import recognise
from ncsn_fast.models.settings import Ladder, as_ladder, as_shape
from ncsn_fast.models.sigma_network import Network
from ncsn_fast.models.weight_checks import check_finite
from ncsn_fast.names import Activation, InputTransform, Padding


def load(
    source: str | Path,
    config: ConfigSource | Literal[False] | None = None,
    *,
    ema: bool | None = None,
    entry: str | None = None,
    device: torch.device | str | None = None,
    shape: Sequence[int] | None = None,
    sigmas: Ladder | None = None,
    input_transform: InputTransform | EllipsisType | None = ...,
    activation: Activation | None = None,
    padding: Padding | None = None,
    divide_by_sigma: bool | None = None,
    sde: Literal["ve"] | None = None,
    snr: float | None = None,
    module: nn.Module | None = None,
) -> Network:
    """Read a model from a checkpoint. No code from the file runs.

    Most checkpoints need no options. Print the result to see what was read and what was assumed.

    Args:
        source: A checkpoint file, a run folder, a diffusers pipeline's folder, `"hf://owner/name"`,
            or `"fashion"` for the bundled model.
        config: An NCSN or NCSNv2 config, as a path, a dict or an object. The default is the one
            stored in or beside the checkpoint, and False reads none.
        ema: Whether to take the moving average of the weights. The default is to take it if the
            file has one.
        entry: The name of one set of weights, in a file that has several.
        device: Where to put the model. The default is the CPU.
        shape: The images' `(C, H, W)` or `(H, W)`.
        sigmas: The noise levels, from the highest to the lowest.
        input_transform: What an NCSN or NCSNv2 network's data went through, or None for nothing.
            This and the next three options win over the config.
        activation: Its activation function, if that is not ELU.
        padding: `"circular"` pads all but the first, last and halving convolutions in that way, as
            LiDAR forks do. `"circular_ends"` pads only the first and the last so.
        divide_by_sigma: Whether the network divides its output by sigma, as NCSNv2 does.
        sde: `"ve"` confirms that a discrete NCSN++ checkpoint is of the variance-exploding kind,
            which its weights cannot show.
        snr: The signal-to-noise ratio of NCSN++'s sampler, if it is no released checkpoint.
        module: For a run of your own module, a module of the same class. It is copied.

    Returns:
        A plain, trainable module: a `ScoreNetwork` for NCSN and NCSNv2, and else a `SigmaNetwork`.
    """
    check_flags(ema=ema, divide_by_sigma=divide_by_sigma)
    if sde not in (None, "ve"):
        raise ValueError(
            f"sde is {sde!r}, but only 've' can be loaded: for the others, build score_sde's own "
            "module and pass it to `accelerate`"
        )
    if not isinstance(module, nn.Module | None):
        raise TypeError(f"module is an nn.Module, not {module!r}")
    for_ncsn = {
        "config": config or None,
        "input_transform": None if input_transform is ... else input_transform,
        "activation": activation,
        "padding": padding,
        "divide_by_sigma": divide_by_sigma,
    }
    given = Given(shape, sigmas, snr, module)
    if folder := find_pipeline(source):
        refuse_options("a diffusers pipeline", **for_ncsn, ema=ema, entry=entry, sde=sde)
        return load_pipeline(folder, given).to(device)

    path = find_checkpoint(source)
    stored, header = (
        read_safetensors(path) if is_safetensors(path) else (read_torch_file(path), None)
    )
    tensors = named_tensors(stored)
    if header is not None and "family" in header:
        refuse_options("this network", **for_ncsn, entry=entry)
        return load_native(tensors, header, path, ema, given).to(device)
    if header is not None:  # a training run also holds the optimizer's tensors
        tensors = {key: t for key, t in tensors.items() if key.rpartition("/")[0] in ("", "ema")}
    choose = partial(choose_weights, tensors, entry=entry, file_name=str(path))
    chosen = choose(ema=ema)
    if NCSNPP_MARK in chosen.weights:
        refuse_options("NCSN++", **for_ncsn)
        return load_score_sde(chosen, path, sde, given).to(device)

    refuse_options("NCSN or NCSNv2", sde=sde, snr=snr, module=module)
    stored_sigmas, weights = split_off_sigmas(chosen.weights)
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
            weights = split_off_sigmas(chosen.weights)[1]
    check_finite(weights)
    description.origins["weights"] = chosen.origin(path)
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
    """The names of the convolutions that pad circularly under this `padding` option."""
    ends = frozenset({"begin_conv", "end_conv"})
    inner = frozenset(
        name for name in convolutions(skeleton(architecture)) if not name.endswith(".conv")
    )
    patterns = {"zeros": frozenset[str](), "circular": inner - ends, "circular_ends": ends}
    if padding not in patterns:
        raise ValueError(f"padding is {padding!r}; choose from {list(patterns)}")
    return patterns[padding]


def _replace_ladder(description: Description[Architecture], sigmas: Tensor) -> None:
    old, sampling = description.sigmas, description.sampling
    description.set("given", sigmas=sigmas)
    if old is not None:
        step = step_size_for_new_ladder(sampling, old, sigmas, description.architecture.conditional)
        if step != sampling.step_size:
            description.set("chosen for the given sigmas", step_size=step)


def _check(description: Description[Architecture], weights_hold_sigmas: bool) -> None:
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
