"""Write a model in the layout that the official code reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from ncsn_fast.checkpoint.infer import SAMPLING_FIELDS, Description
from ncsn_fast.checkpoint.locate import model_files
from ncsn_fast.files import atomic_write
from ncsn_fast.network.settings import geometric_ladder


def write_official(path: Path, description: Description, weights: Mapping[str, Tensor]) -> None:
    config = _config(description)
    config_path, text = path.with_name("config.yml"), yaml.safe_dump(config).encode()
    is_ours = config_path.exists() and config_path.read_bytes() == text
    if not is_ours and (others := model_files(path.parent)):
        raise FileExistsError(
            f"the official layout needs its own config.yml, which would replace or apply to "
            f"{others[0]}: save to a new folder"
        )

    plain = {name: weight.detach().float().cpu().contiguous() for name, weight in weights.items()}
    optimizer = torch.optim.Adam(plain.values(), lr=1e-4).state_dict()
    conditional = description.architecture.conditional
    state = plain if conditional else {"sigmas": description.sigmas, **plain}
    stored: list[object] = [{f"module.{name}": value for name, value in state.items()}, optimizer]
    if not conditional:
        stored += [0, 0, plain]  # epoch, step, EMA weights
    with atomic_write(config_path) as file:
        file.write(text)
    with atomic_write(path) as file:
        torch.save(stored, file)


def _config(description: Description) -> dict[str, dict[str, Any]]:
    architecture, sigmas, sampling = (
        description.architecture,
        description.sigmas,
        description.sampling,
    )
    if sigmas is None:
        raise ValueError("the official layout needs the noise levels: set the model's .sigmas")
    top, bottom = (float(f"{sigma:.7g}") for sigma in (sigmas[0], sigmas[-1]))
    geometric = torch.allclose(
        sigmas, geometric_ladder(top, bottom, len(sigmas)), rtol=1e-5, atol=0
    )
    conditional = architecture.conditional
    inexpressible = {
        "circular padding": architecture.circular_convs,
        "this choice of divide_by_sigma": architecture.divide_by_sigma == conditional,
        "a data range other than [0, 1]": sampling.data_range,
        "NCSN with another activation than ELU": conditional and architecture.activation != "elu",
        "NCSN with a ladder that is not geometric": conditional and not geometric,
    }
    for feature, present in inexpressible.items():
        if present:
            raise ValueError(f"the official layout cannot record {feature}: save as .safetensors")

    data: dict[str, Any] = {
        "channels": architecture.channels,
        "logit_transform": architecture.input_transform == "logit",
        "rescaled": architecture.input_transform == "rescaled",
    }
    if sampling.shape:
        _, height, width = sampling.shape
        data["image_size"] = height if height == width else [height, width]
    model = {
        "ngf": architecture.width,
        "sigma_begin": top,
        "sigma_end": bottom,
        "num_classes": len(sigmas),
        "sigma_dist": "geometric" if geometric else "uniform",
        "nonlinearity": architecture.activation,
        "normalization": "InstanceNorm++" if architecture.norm_keeps_means else "InstanceNorm",
        "spec_norm": False,
        "ema": not conditional,
        "ema_rate": 0.999,
    }
    chain = {key.split(".")[1]: getattr(sampling, name) for name, key in SAMPLING_FIELDS.items()}
    return {"data": data, "model": model, "sampling": chain}
