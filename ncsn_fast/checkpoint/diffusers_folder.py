"""diffusers' unconditional pipelines, from a folder or from the Hugging Face Hub.

Only JSON and weights are read. The classes come from the installed diffusers, never from the files.
"""

import inspect
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.native import is_safetensors, read_safetensors
from ncsn_fast.checkpoint.torch_file import named_tensors, read_torch_file
from ncsn_fast.extras import import_extra
from ncsn_fast.files import reading_json
from ncsn_fast.limits import MOST_CONFIG_BYTES, MOST_LEVELS
from ncsn_fast.models.diffusers_unet import PREDICTIONS, DiffusersArchitecture
from ncsn_fast.models.settings import as_shape, geometric_ladder

HUB_PREFIX, INDEX = "hf://", "model_index.json"
WEIGHT_FILES = [  # the best first
    f"diffusion_pytorch_model{variant}.{suffix}"
    for variant in ("", ".fp16")
    for suffix in ("safetensors", "bin")
]
SCHEDULERS = {"DDPMPipeline": "DDPMScheduler", "ScoreSdeVePipeline": "ScoreSdeVeScheduler"}
# The scheduler settings that may differ from their defaults. `timestep_spacing` changes nothing
# when every time step is taken. The last two change nothing, since thresholding must be off.
FOLLOWED = {
    *("num_train_timesteps", "snr", "sigma_min", "sigma_max", "correct_steps"),
    *("beta_start", "beta_end", "beta_schedule", "trained_betas", "variance_type"),
    *("clip_sample", "clip_sample_range", "prediction_type", "timestep_spacing"),
    *("dynamic_thresholding_ratio", "sample_max_value"),
}
BETA_SCHEDULES = "linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"
VARIANCES = {"fixed_small": "small", "fixed_small_log": "small", "fixed_large": "large"}
# Files from early releases of diffusers have other names for attention, and some weights twice.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
OLD_COPIES = re.compile(r"time_proj\.W|.*\.Conv2d_0\.\w+")


def find_pipeline(source: str | Path) -> Path | None:
    """The pipeline's folder, or None if `source` names none. An hf:// name is downloaded."""
    if not (isinstance(source, str) and source.startswith(HUB_PREFIX)):
        path = Path(source).expanduser()
        folder = path.parent if path.name == INDEX else path
        return folder if (folder / INDEX).is_file() else None
    name, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    hub = import_extra("huggingface_hub", "diffusers")

    def download(*files: str) -> Path:
        patterns = [part + file for part in ("", "unet/", "scheduler/") for file in files]
        try:
            return Path(
                hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns)
            )
        except hub.errors.HfHubHTTPError as error:
            raise FileNotFoundError(f"{source} cannot be downloaded: {error}") from error

    folder = download(INDEX, "config.json", "scheduler_config.json")
    if not (folder / INDEX).is_file():
        raise ValueError(f"{source} is no diffusers pipeline: it has no {INDEX}")
    describe_pipeline(folder)  # an unsupported pipeline fails here, before its weights download
    for file in WEIGHT_FILES:
        if (_part(download(file), "unet") / file).is_file():
            break
    return folder


def describe_pipeline(folder: Path) -> Description[DiffusersArchitecture]:
    """Read a pipeline's JSON files, and raise an error for any setting that we cannot reproduce."""
    diffusers, index = import_extra("diffusers", "diffusers"), _read_json(folder / INDEX)
    _check_choice(INDEX, "_class_name", index.get("_class_name"), SCHEDULERS)
    kind = SCHEDULERS[index["_class_name"]]
    for part, wanted in (("unet", "UNet2DModel"), ("scheduler", kind)):
        _check_choice(INDEX, part, index.get(part), [["diffusers", wanted]])
    unet, _ = _settings(diffusers.UNet2DModel, unet_path := _part(folder, "unet") / "config.json")
    path = _part(folder, "scheduler") / "scheduler_config.json"
    scheduler, defaults = _settings(getattr(diffusers, kind), path)
    for name in scheduler.keys() - FOLLOWED:
        _check_choice(path.name, name, scheduler[name], [defaults[name]])
    is_ddpm = kind == "DDPMScheduler"
    required = {
        "out_channels": unet["in_channels"],
        "class_embed_type": None,
        "num_class_embeds": None,
        "time_embedding_type": "positional" if is_ddpm else "fourier",
    }
    for name, value in required.items():
        _check_choice("the network's config.json", name, unet[name], [value])

    prediction = scheduler["prediction_type"] if is_ddpm else "score"
    if is_ddpm:
        _check_choice(path.name, "prediction_type", prediction, PREDICTIONS[1:])
        _check_choice(path.name, "beta_schedule", scheduler["beta_schedule"], BETA_SCHEDULES)
        _check_choice(path.name, "variance_type", scheduler["variance_type"], VARIANCES)
        _check_choice(
            path.name, "predict_epsilon", _read_json(path).get("predict_epsilon", True), [True]
        )
    description = Description(DiffusersArchitecture(unet["in_channels"], unet, prediction), None)
    with reading_json(path):
        settings = (_ddpm_settings if is_ddpm else _score_sde_settings)(scheduler)
        description.set(f"from {path.name}", **settings)
        description.sampling.check()
    with reading_json(unet_path), torch.device("meta"):
        description.architecture.build()
        if sides := unet["sample_size"]:
            shape = as_shape(sides if isinstance(sides, list) else [sides] * 2, unet["in_channels"])
            description.set("from config.json", shape=shape)
    return description


def read_unet_weights(folder: Path) -> tuple[dict[str, Tensor], Path]:
    """Return the U-Net's weights under their `DiffusersNetwork` names, and their file's path."""
    held = [path for name in WEIGHT_FILES if (path := _part(folder, "unet") / name).is_file()]
    if not held:
        raise FileNotFoundError(f"{folder} has no {WEIGHT_FILES[0]}, and we read no shards")
    path = held[0]
    stored = (
        read_safetensors(path)[0] if is_safetensors(path) else named_tensors(read_torch_file(path))
    )
    return {
        "unet." + ".".join(OLD_NAMES.get(part, part) for part in key.split(".")): weight
        for key, weight in stored.items()
        if not OLD_COPIES.fullmatch(key)
    }, path


def _ddpm_settings(scheduler: Mapping[str, Any]) -> dict[str, Any]:
    if scheduler["num_train_timesteps"] > MOST_LEVELS:
        raise ValueError(f"num_train_timesteps is over the limit of {MOST_LEVELS:,}")
    betas = import_extra("diffusers", "diffusers").DDPMScheduler(**scheduler).betas
    signal = (1 - betas.double()).cumprod(0)  # alpha-bar
    return {
        "sigmas": (1 / signal - 1).sqrt().flip(0) / 2,  # halved, since our pictures are in [0, 1]
        "variance": VARIANCES[scheduler["variance_type"]],
        "clip": scheduler["clip_sample_range"] if scheduler["clip_sample"] else None,
    }


def _score_sde_settings(scheduler: Mapping[str, Any]) -> dict[str, Any]:
    ends = scheduler["sigma_max"], scheduler["sigma_min"]
    return {
        "sigmas": geometric_ladder(*ends, scheduler["num_train_timesteps"]),
        "snr": scheduler["snr"],
        "steps_per_level": scheduler["correct_steps"],
    }


def _part(folder: Path, name: str) -> Path:
    """Return the folder of a part such as "unet": its subfolder if it has one, else `folder`."""
    return folder / name if (folder / name).is_dir() else folder


def _settings(kind: type, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments that diffusers would build `kind` with from a file, and the defaults."""
    defaults = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
    stored = _read_json(path)
    return {name: stored.get(name, default) for name, default in defaults.items()}, defaults


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_CONFIG_BYTES:
        raise ValueError(f"{path} is over a config's limit of {MOST_CONFIG_BYTES:,} bytes")
    with reading_json(path):
        return dict(json.loads(path.read_bytes()))


def _check_choice(file: str, name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in list(allowed):
        raise ValueError(
            f"{file} sets {name} to {value!r}, and we reproduce only "
            f"{' or '.join(map(repr, allowed))}: run it in diffusers, with "
            "`pipeline.unet = ncsn_fast.accelerate(pipeline.unet)`"
        )
