"""Lets one graph serve every value of an int or float argument, such as a time step."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.recording.shapes import found_in, replaced

ARITHMETIC = {"add", "sub", "mul", "div", "__rsub__", "__rtruediv__", "__rdiv__"}
READ_BY_PYTHON = "bool int float index complex hash repr str format round neg abs eq ne lt le gt ge"
OPERATORS = "add sub mul truediv floordiv mod pow"


class NeedsValue(BaseException):
    """The module uses a number in Python, so it has to be recorded with the number's value."""


class Number:
    """A stand-in for an int or float argument, while a call is recorded.

    It may become a tensor, or scale or shift one. Other uses raise `NeedsValue`.
    """

    def __init__(self, kind: type, placeholder: Tensor) -> None:
        self.kind, self.placeholder = kind, placeholder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind  # so that `isinstance` takes it for an int or a float

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """Decline the call. Defining this makes torch pass it to the recorder's function mode."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.kind, name):
            raise NeedsValue
        raise AttributeError(name)


def _needs_value(*_: Any) -> NoReturn:
    raise NeedsValue


def _operator(_: Number, other: Any) -> Any:
    return NotImplemented if isinstance(other, Tensor) else _needs_value()


for _name in READ_BY_PYTHON.split():
    setattr(Number, f"__{_name}__", _needs_value)
for _name in OPERATORS.split():
    setattr(Number, f"__{_name}__", _operator)
    setattr(Number, f"__r{_name}__", _operator)


def as_tensor(number: float) -> Tensor:
    """The graph's input for a number: an int64 or float64 tensor, so that no digit is lost."""
    kind = torch.int64 if isinstance(number, int | np.integer) else torch.float64
    return torch.tensor(number, dtype=kind, device="cpu")


def with_numbers_as_tensors(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a torch function with each `Number` replaced by its placeholder tensor.

    Raises `NeedsValue` unless the function makes a tensor of the number, or does arithmetic on it
    with a floating-point tensor.
    """
    number, *others = found_in([args, kwargs], Number)
    natural = torch.as_tensor(number.kind(0)).dtype
    if not others and function in (torch.tensor, torch.as_tensor, torch.full):
        given: Any = args[-1] if args else None
        is_listed = type(given) in (list, tuple) and len(given) == 1 and given[0] is number
        if is_listed or given is number:
            shape = args[0] if function is torch.full else [1] * is_listed
            return number.placeholder.to(kwargs.get("dtype") or natural).expand(shape).clone()
    tensors = found_in(args, Tensor)
    # Next to a floating-point tensor, a 0-d tensor follows the same dtype rules as a number.
    if function.__name__ in ARITHMETIC and tensors and tensors[0].is_floating_point():
        operands = replaced(args, Number, lambda number: number.placeholder)
        return function(*operands, **kwargs).to(tensors[0].dtype)
    raise NeedsValue
