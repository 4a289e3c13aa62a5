"""The fields that matter in an official config, however it was saved or typed."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

ConfigSource = str | Path | Mapping[str, Any] | argparse.Namespace


class _Loader(yaml.SafeLoader):
    """Reads Python-tagged nodes as plain data: nothing is imported or called."""

    def construct_plain(self, suffix: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode) and suffix == "tuple":
            return self.construct_sequence(node, deep=True)
        return f"<{node.tag}>"


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_plain)


def _flag(value: object) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]


def _positive(value: Any) -> float:
    number = float(value)  # PyYAML leaves 5e-5 as a string
    if not 0 < number < float("inf"):
        raise ValueError
    return number


def _count(value: Any) -> int:
    if not _positive(value).is_integer():
        raise ValueError
    return int(float(value))


def _sides(value: Any) -> tuple[int, int]:
    first, second = value if isinstance(value, list | tuple) else (value, value)
    return _count(first), _count(second)


def _word(value: object) -> str:
    return str(value).lower()


FIELDS: dict[str, Callable[[Any], Any]] = {
    "data.image_size": _sides,
    "data.channels": _count,
    "data.logit_transform": _flag,
    "data.rescaled": _flag,
    "model.ngf": _count,
    "model.sigma_begin": _positive,
    "model.sigma_end": _positive,
    "model.num_classes": _count,
    "model.sigma_dist": _word,
    "model.nonlinearity": _word,
    "model.normalization": str,
    "model.ema": _flag,
    "sampling.n_steps_each": _count,
    "sampling.step_lr": _positive,
    "sampling.denoise": _flag,
}
EXPECTED: dict[object, str] = {
    _flag: "true or false",
    _positive: "a positive number",
    _count: "a positive whole number",
    _sides: "one or two sizes",
}


def read_config(source: object, name: str) -> dict[str, Any]:
    """The FIELDS that are set, by dotted name. `name` says in errors which config is meant."""
    if not (sections := config_sections(source, name)):
        raise ValueError(f"{name} is no NCSN config: it has no data, model or sampling section")
    fields = {}
    for field, parse in FIELDS.items():
        section, key = field.split(".")
        value = sections.get(section, {}).get(key)
        if hasattr(value, "tolist"):
            value = np.asarray(value.tolist()).squeeze().tolist()  # type: ignore[union-attr]
        if value is None or (isinstance(value, Mapping) and not value):  # DotMap's "unset"
            continue
        try:
            fields[field] = parse(value)
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{name}: {field} is {value!r}, not {EXPECTED[parse]}") from None
    return fields


def config_sections(source: object, name: str) -> dict[str, Mapping[str, Any]]:
    """Empty for a file or an object that is something else."""
    if isinstance(source, str | Path):
        try:
            source = yaml.load(Path(source).expanduser().read_bytes(), _Loader)
        except yaml.YAMLError as error:
            raise ValueError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    top = _as_mapping(source)
    top = _as_mapping(top.get("langevin_config")) or top
    sections = {name: _as_mapping(top.get(name)) for name in ("data", "model", "sampling")}
    return {name: section for name, section in sections.items() if section}


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
