"""Imports optional dependencies, and names the extra to install if one is missing."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: it comes with ncsn_fast's [{extra}] extra"
        ) from None
