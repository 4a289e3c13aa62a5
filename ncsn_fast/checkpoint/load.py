"""`load`: from any checkpoint to a plain, trainable network."""

from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import Literal

import torch

from ncsn_fast.arguments import check_flags
from ncsn_fast.checkpoint.config import ConfigSource, read_config
from ncsn_fast.checkpoint.infer import Description, apply_config, apply_published, describe
from ncsn_fast.checkpoint.locate import find_checkpoint, find_config
from ncsn_fast.checkpoint.native import describe_native, group, is_safetensors, read_safetensors
from ncsn_fast.checkpoint.torch_file import Contents, Weights, read_torch_file, without_prefixes
from ncsn_fast.network.architecture import Architecture
from ncsn_fast.network.model import ScoreNetwork, assemble, convolutions, skeleton
from ncsn_fast.network.recognise import check_finite, recognise
from ncsn_fast.network.settings import Ladder, as_shape


def load(
    source: str | Path,
    config: ConfigSource | Literal[False] | None = None,
    *,
    ema: bool | None = None,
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
    defaults to the EMA weights where there are some. The other options say what weights cannot,
    and win over any config. Print the result to see what was read and what was assumed.
    """
    check_flags(ema=ema, divide_by_sigma=divide_by_sigma)
    path = find_checkpoint(source)
    if is_safetensors(path):
        tensors, header = read_safetensors(path)
        contents = Contents(without_prefixes(group(tensors)), group(tensors, "ema") or None)
    else:
        contents, header = read_torch_file(path), None
    if config is None and header is None:
        config = contents.config or find_config(path)  # type: ignore[assignment]
    config_name = Path(config).name if isinstance(config, str | Path) else "the config"
    fields = read_config(config, config_name) if config else {}

    if ema is None:
        ema = contents.ema_weights is not None and fields.get("model.ema", True)
    weights = _choose_weights(contents, ema, path)
    stored_sigmas = weights.pop("sigmas", None)
    architecture = recognise(weights)
    check_finite(weights)
    if header is None:
        description = describe(architecture, stored_sigmas)
    else:
        description = describe_native(header, stored_sigmas)
    description.origins["weights"] = f"{'EMA weights ' if ema else ''}from {path.name}"
    apply_config(description, fields, config_name)

    options = {
        "shape": None if shape is None else as_shape(shape, architecture.channels),
        "sigmas": sigmas,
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


def _choose_weights(contents: Contents, ema: bool, path: Path) -> Weights:
    if not ema:
        return dict(contents.weights)
    if contents.ema_weights is None:
        raise ValueError(f"ema=True, but {path} holds one set of weights only")
    return contents.weights | contents.ema_weights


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
