"""Our own format: one safetensors file, with the settings as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ncsn_fast.checkpoint.infer import FUNCTION_CHOICES, Description
from ncsn_fast.files import atomic_write, reading_json
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.settings import SamplingSettings, in_units_of

FORMAT_VERSION = 2
HEADER_KEY = "ncsn_fast"
WEIGHTS_TELL = ("channels", "width", "depth", "norm_levels", "norm_keeps_means")


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'  # an 8-byte length, then the JSON header


def write_native(
    path: Path, description: Description, tensors: Mapping[str, Tensor], **extra: object
) -> None:
    architecture = description.architecture
    fields = asdict(architecture) | {"circular_convs": sorted(architecture.circular_convs)}
    del fields["input_range"]  # it follows from the data range
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": fields,
        "sampling": asdict(description.sampling),
        **extra,
    }
    if description.sigmas is not None:
        tensors = {**tensors, "sigmas": description.sigmas}
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(stored, {HEADER_KEY: json.dumps(header)}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors, and our header if the file has one."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(HEADER_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if text is None:
        return tensors, None
    with reading_json(path):
        header = json.loads(text)
        is_later = header["format_version"] > FORMAT_VERSION
    if is_later:
        raise ValueError(
            f"{path} is in format version {header['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}: upgrade ncsn_fast"
        )
    return tensors, header


def group(tensors: Mapping[str, Tensor], name: str = "") -> dict[str, Tensor]:
    """A training run stores further sets of tensors under keys such as "ema/begin_conv.bias"."""
    parts = ((key.rpartition("/"), tensor) for key, tensor in tensors.items())
    return {key: tensor for (prefix, _, key), tensor in parts if prefix == name}


def describe_native(
    header: Mapping[str, Any], of_weights: Architecture, sigmas: Tensor | None, path: Path
) -> Description:
    with reading_json(path):
        fields = header["architecture"]
        architecture = Architecture(
            **fields | {"circular_convs": frozenset(fields["circular_convs"])}
        )
        sampling: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in header["sampling"].items()
            if value is not None
        }
        settings = SamplingSettings(**sampling)
        replace(settings, step_size=None).check()  # an option can still replace a bad step size
        for name in WEIGHTS_TELL:
            if getattr(architecture, name) != getattr(of_weights, name):
                raise ValueError(f"its {name} is not that of the weights")
    if header["format_version"] == 1 and settings.data_range and not architecture.input_transform:
        # Version 1 kept the noise levels and the step size in fractions of the data's range.
        sigmas, settings = in_units_of(
            settings.data_range[1] - settings.data_range[0], sigmas, settings
        )
    known = [*FUNCTION_CHOICES, *sampling, *([] if sigmas is None else ["sigmas"])]
    origins = dict.fromkeys(known, "from the file")
    return Description(architecture, sigmas, settings, origins)
