"""Our own format: one safetensors file, with the settings as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.infer import FUNCTION_CHOICES
from ncsn_fast.files import atomic_write, reading_json
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.diffusers_unet import DiffusersArchitecture
from ncsn_fast.models.ncsnpp import NcsnppArchitecture
from ncsn_fast.models.own_network import OwnArchitecture
from ncsn_fast.models.settings import SamplingSettings, in_units_of
from ncsn_fast.models.sigma_network import SigmaArchitecture

FORMAT_VERSION = 2
HEADER_KEY = "ncsn_fast"
# The fields of an architecture that the weights also show. The header must agree with them.
WEIGHTS_TELL = ("channels", "width", "depth", "norm_levels", "norm_keeps_means")
FAMILIES = {
    kind.family: kind for kind in (NcsnppArchitecture, DiffusersArchitecture, OwnArchitecture)
}


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'  # an 8-byte length, then the JSON header


def write_native(
    path: Path, description: Description, tensors: Mapping[str, Tensor], **extra: object
) -> None:
    architecture = description.architecture
    fields = asdict(architecture)
    if isinstance(architecture, Architecture):
        fields["circular_convs"] = sorted(architecture.circular_convs)
        del fields["input_range"]  # it follows from the data range
    else:
        extra["family"] = architecture.family
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": fields,
        "sampling": asdict(description.sampling),
        **extra,
    }
    if description.sigmas is not None:
        tensors = {**tensors, "sigmas": description.sigmas}
    stored = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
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
    """Return the tensors whose keys start with "name/", without that prefix.

    A training run stores further sets of tensors under keys such as "ema/begin_conv.bias". The
    default selects the keys with no prefix, which are the model's own.
    """
    parts = ((key.rpartition("/"), tensor) for key, tensor in tensors.items())
    return {key: tensor for (prefix, _, key), tensor in parts if prefix == name}


def describe_native(
    header: Mapping[str, Any], of_weights: Architecture, sigmas: Tensor | None, path: Path
) -> Description[Architecture]:
    """Describe an NCSN or NCSNv2 from a file's header, which must agree with its weights."""
    with reading_json(path):
        fields = header["architecture"]
        architecture = Architecture(
            **fields | {"circular_convs": frozenset(fields["circular_convs"])}
        )
        settings = _sampling_settings(header)
        for name in WEIGHTS_TELL:
            if getattr(architecture, name) != getattr(of_weights, name):
                raise ValueError(f"its {name} is not that of the weights")
    if header["format_version"] == 1 and settings.data_range and not architecture.input_transform:
        # Version 1 kept the noise levels and the step size in fractions of the data's range.
        sigmas, settings = in_units_of(
            settings.data_range[1] - settings.data_range[0], sigmas, settings
        )
    return _from_the_file(Description(architecture, sigmas, settings), *FUNCTION_CHOICES)


def describe_sigma_network(
    header: Mapping[str, Any], sigmas: Tensor | None, path: Path
) -> Description[SigmaArchitecture]:
    """Describe a `SigmaNetwork` from a file's header. Only such headers have a "family"."""
    with reading_json(path):
        architecture = FAMILIES[header["family"]](**_with_tuples(header["architecture"]))
        return _from_the_file(Description(architecture, sigmas, _sampling_settings(header)))


def _sampling_settings(header: Mapping[str, Any]) -> SamplingSettings:
    settings = SamplingSettings(**_with_tuples(header["sampling"]))
    replace(settings, step_size=None).check()  # an option can still replace a bad step size
    return settings


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def _from_the_file(description: Description, *also: str) -> Description:
    """Mark each known setting, and those named in `also`, as coming from the file."""
    values = {"sigmas": description.sigmas, **asdict(description.sampling)}
    known = [*also, *(name for name, value in values.items() if value is not None)]
    return replace(description, origins=dict.fromkeys(known, "from the file"))
