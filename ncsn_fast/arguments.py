"""Checks on the values that users pass."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 0, limit: int = 2**62) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not minimum <= number < limit:
        bound = f"at least {minimum}" if number < minimum else f"under {limit}"
        raise ValueError(f"{name} must be {bound}, not {number}")
    return number


def positive_number(name: str, value: Any) -> float:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Real) or not 0 < float(number) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(number)


def check_flags(**flags: object) -> None:
    """Refuse anything but True, False or None, such as the string "False", which is true."""
    for name, value in flags.items():
        if value not in (None, True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}")


def refuse_options(subject: str, **options: object) -> None:
    """Refuse any of these options that was given, since it would have no effect on the subject."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}= is no option for {subject}")


def passed_on(arguments: Mapping[str, Any], *kept: str) -> dict[str, Any]:
    """Return a function's `locals()` without those named in `kept`, to forward as options.

    This saves listing the options twice.
    """
    return {name: value for name, value in arguments.items() if name not in kept}
