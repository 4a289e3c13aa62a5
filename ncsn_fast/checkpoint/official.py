"""Write a model in the layout that the official code reads."""

import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from ncsn_fast.checkpoint.config import read_config
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.infer import SAMPLING_FIELDS
from ncsn_fast.checkpoint.locate import model_files
from ncsn_fast.files import atomic_write
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.settings import geometric_ladder, same_ladder, uniform_ladder

SIGNATURE = b"# Written by ncsn_fast\n"
STEP_LINE = re.compile(rb"ckpt_id: .*")
# NCSNv2's runner picks the network's class by the data set's name.
DATASETS = {"base": "CIFAR10", "deeper": "LSUN", "deepest": "FFHQ"}
# The runners read these too. They are the published values, and do not change the samples.
RUNNER_SETTINGS: dict[str, dict[str, Any]] = {
    "training": {
        "algo": "dsm",
        "anneal_power": 2,
        "batch_size": 128,
        "log_all_sigmas": False,
        "n_epochs": 500_000,
        "n_iters": 300_001,
        "ngpu": 1,
        "snapshot_freq": 5000,
        "snapshot_sampling": True,
    },
    "optim": {
        "amsgrad": False,
        "beta1": 0.9,
        "eps": 1e-8,
        "lr": 1e-4,
        "optimizer": "Adam",
        "weight_decay": 0.0,
    },
    "data": {
        "category": "bedroom",  # read for LSUN only
        "gaussian_dequantization": False,
        "num_workers": 4,
        "random_flip": False,
        "uniform_dequantization": False,
    },
    "model": {"batch_norm": False, "ema_rate": 0.999, "spec_norm": False},
    "sampling": {
        "batch_size": 100,
        "data_init": False,
        "fid": False,
        "final_only": True,
        "inpainting": False,
        "interpolation": False,
        "n_interpolations": 15,
        "num_samples4fid": 10_000,
    },
}


def write_official(
    path: Path, description: Description[Architecture], weights: Mapping[str, Tensor]
) -> None:
    """Write an NCSN or NCSNv2 checkpoint, and the config.yml beside it that the runner needs."""
    own, config_path = _config(description, path), path.with_name("config.yml")
    config: Any = {name: rest | own.get(name, {}) for name, rest in RUNNER_SETTINGS.items()}
    if description.architecture.conditional:  # the 2019 runner reads objects, and NCSNv2's dicts
        config = Namespace(**{name: Namespace(**section) for name, section in config.items()})
    text = SIGNATURE + yaml.dump(config).encode()
    if not _is_our_export_of(config, config_path) and (others := model_files(path.parent)):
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
    # A config that differs in more than its step has been edited, and stays as it is.
    held = config_path.read_bytes() if config_path.exists() else text
    if STEP_LINE.sub(b"", held) == STEP_LINE.sub(b"", text):
        with atomic_write(config_path) as file:
            file.write(text)
    with atomic_write(path) as file:
        torch.save(stored, file)


def _is_our_export_of(config: object, path: Path) -> bool:
    """Whether we wrote this config file, for a model with the same settings."""
    try:
        held, wanted = read_config(path, path.name), read_config(config, path.name)
    except (OSError, ValueError):
        return False
    # ncsn_fast 0.1.0 writes no signature and no data set. A runner's own config names a data set.
    is_ours = path.read_bytes().startswith(SIGNATURE) or "data.dataset" not in held
    return is_ours and held | {"data.dataset": ""} == wanted | {"data.dataset": ""}


def _config(description: Description[Architecture], path: Path) -> dict[str, dict[str, Any]]:
    """Return the config sections that describe the model, or raise an error if none can."""
    architecture, sigmas, sampling = (
        description.architecture,
        description.sigmas,
        description.sampling,
    )
    if sigmas is None:
        raise ValueError("the official layout needs the noise levels: set the model's .sigmas")
    top, bottom = (float(f"{sigma:.7g}") for sigma in (sigmas[0], sigmas[-1]))
    geometric, uniform = (
        same_ladder(sigmas, spaced(top, bottom, len(sigmas)))
        for spaced in (geometric_ladder, uniform_ladder)
    )
    conditional = architecture.conditional
    inexpressible = {
        "circular padding": architecture.circular_convs,
        "this choice of divide_by_sigma": architecture.divide_by_sigma == conditional,
        "a data range other than [0, 1]": sampling.data_range not in (None, (0, 1)),
        "NCSN with another activation than ELU": conditional and architecture.activation != "elu",
        "NCSN with noise levels that are not geometric": conditional and not geometric,
        "noise levels that are neither geometric nor evenly spaced": not (geometric or uniform),
        "complex data": sampling.is_complex,
    }
    for feature, present in inexpressible.items():
        if present:
            raise ValueError(f"the official layout cannot record {feature}: save as .safetensors")

    is_mnist = conditional and architecture.channels == 1
    data: dict[str, Any] = {
        "dataset": "MNIST" if is_mnist else DATASETS[architecture.depth],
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
        "ema": not conditional,
    }
    chain = {key.split(".")[1]: getattr(sampling, name) for name, key in SAMPLING_FIELDS.items()}
    step = re.fullmatch(r"checkpoint_(\d+)", path.stem)
    chain["ckpt_id"] = int(step[1]) if step else None  # None stands for checkpoint.pth
    return {"data": data, "model": model, "sampling": chain}
