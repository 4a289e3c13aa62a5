"""Reads the fields that we use from an official config: a file, a mapping or an object."""

import argparse
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ncsn_fast.checkpoint.torch_file import Inert, entries
from ncsn_fast.checkpoint.yaml_file import read_yaml

ConfigSource = str | Path | Mapping[str, Any] | argparse.Namespace

SECTIONS = ("data", "model", "sampling")
# Where pickled OmegaConf and ConfigDict objects keep their contents.
CONTENT_ATTRIBUTES = ("_content", "_val", "_fields", "_value")


def _word(value: object) -> str:
    return _text(value).lower()


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)


def _activation(value: object) -> str:
    return _word(value).replace("silu", "swish")


def _flag(value: object) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[_word(value)]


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
    return _count(_contents(first)), _count(_contents(second))


# Each field that we read, and the function that parses its value.
FIELDS: dict[str, Callable[[Any], Any]] = {
    "data.dataset": _word,
    "data.image_size": _sides,
    "data.image_width": _count,
    "data.channels": _count,
    "data.logit_transform": _flag,
    "data.rescaled": _flag,
    "model.ngf": _count,
    "model.sigma_begin": _positive,
    "model.sigma_end": _positive,
    "model.num_classes": _count,
    "model.sigma_dist": _word,
    "model.nonlinearity": _activation,
    "model.normalization": _text,
    "model.ema": _flag,
    "sampling.n_steps_each": _count,
    "sampling.step_lr": _positive,
    "sampling.denoise": _flag,
    "sampling.consistent": _flag,
}
# What forks call some of those fields.
SYNONYMS = {"data.centered": "data.rescaled", "sampling.nsigma": "sampling.n_steps_each"}
NCSN_ONLY = (
    *("model.sigma_begin", "data.logit_transform", "data.rescaled"),
    *("sampling.n_steps_each", "sampling.nsigma", "sampling.step_lr"),
)
EXPECTED: dict[object, str] = {
    _flag: "true or false",
    _word: "a name",
    _activation: "a name",
    _text: "a name",
    _positive: "a positive number",
    _count: "a positive whole number",
    _sides: "one or two sizes",
}


def read_config(source: object, name: str, skipped: Collection[str] = ()) -> dict[str, Any]:
    """Return the parsed values of the FIELDS that a config sets, by dotted name.

    `name` is what errors call the config. The fields in `skipped` are not read.
    """
    config = read_yaml(Path(source).expanduser()) if isinstance(source, str | Path) else source
    top = _unwrapped(config)
    if not any(_as_mapping(_look_up(top, section)) for section in SECTIONS):
        raise ValueError(f"{name} is no NCSN config: it has no data, model or sampling section")
    fields: dict[str, Any] = {}
    for key in [*FIELDS, *SYNONYMS]:
        field, value = SYNONYMS.get(key, key), _dereferenced(top, _look_up(top, key))
        if value is None or field in skipped:
            continue
        try:
            parsed = FIELDS[field](value)
        except (KeyError, TypeError, ValueError, OverflowError):
            if field == "data.dataset":  # it is only a hint, and some forks make it a section
                continue
            expected = EXPECTED[FIELDS[field]]
            raise ValueError(f"{name}: {key} is {reprlib.repr(value)}, not {expected}") from None
        if fields.setdefault(field, parsed) != parsed:
            raise ValueError(f"{name}: {key} contradicts {field}")
    return fields


def is_ncsn_config(value: object) -> bool:
    """Whether an object sets a field that only an NCSN config has."""
    return _sets_any(value, NCSN_ONLY)


def is_config(value: object) -> bool:
    """Whether an object sets any of the FIELDS."""
    return _sets_any(value, [*FIELDS, *SYNONYMS])


def config_inside(stored: object) -> object:
    """Find a config among a checkpoint's entries, or one level below them, or return None.

    It may have any key. One with a field that only NCSN has is preferred.
    """
    if not isinstance(stored, Mapping):
        return None
    items = [stored.get("config"), *stored.values()]
    inner = (item for outer in items if isinstance(outer, Mapping) for item in outer.values())
    return max(filter(is_config, [*items, *inner]), key=is_ncsn_config, default=None)


def _unwrapped(config: object) -> object:
    """The object that has the SECTIONS, which some forks put under `langevin_config`."""
    return _look_up(config, "langevin_config") or config


def _sets_any(config: object, keys: Collection[str]) -> bool:
    top = _unwrapped(config)
    return any(_look_up(top, key) is not None for key in keys)


def _dereferenced(top: object, value: Any) -> Any:
    """Resolve a Hydra reference such as ${data.channels}. Other values are returned unchanged."""
    reference = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
    found = _look_up(top, reference[1]) if reference else None
    return value if found is None else found


def _look_up(config: object, dotted: str) -> Any:
    """Return the value at a dotted name such as "data.channels", or None if it is not set."""
    for key in dotted.split("."):
        config = _contents(_as_mapping(config).get(key))
    if hasattr(config, "tolist") and not isinstance(config, Mapping):
        return np.asarray(config.tolist()).squeeze().tolist()
    return None if isinstance(config, Mapping) and not config else config  # DotMap's "unset"


def _contents(value: object) -> object:
    """Return what a pickled OmegaConf or ConfigDict object wraps, or else the value itself."""
    attributes = entries(value) if isinstance(value, Inert) else {}
    return next((attributes[key] for key in CONTENT_ATTRIBUTES if key in attributes), value)


def _as_mapping(value: Any) -> Mapping[str, Any]:
    value = _contents(value)
    if not isinstance(value, Mapping) and hasattr(value, "to_dict"):  # ml_collections
        value = value.to_dict()
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
