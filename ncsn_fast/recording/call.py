"""A module's arguments, and what makes two calls alike enough to share a recording."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

NUMBERS = (int, float, np.int32, np.int64, np.float32, np.float64)
PLAIN_VALUES = (type(None), bool, str, torch.dtype, torch.device, *NUMBERS)


class Call:
    """The flattened arguments of one call to a module.

    With `in_float32`, the graph reads every floating-point weight as float32. Without `has_values`,
    the tensors give only shapes, and the graph must hold for any values.
    """

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], in_float32: bool, has_values: bool = True
    ) -> None:
        self.has_values = has_values
        self.in_float32, self.has_gradients = in_float32, torch.is_grad_enabled()
        self.values, self.structure = [*args, *kwargs.values()], None
        if not all(isinstance(value, (Tensor, *PLAIN_VALUES)) for value in self.values):
            self.values, self.structure = tree_flatten(self.values)  # slow, so only if nested
        self.keywords = tuple(kwargs)
        # A tensor that is given twice is one input.
        self.tensors = list({id(v): v for v in self.values if isinstance(v, Tensor)}.values())
        self.numbers = [value for value in self.values if type(value) in NUMBERS]
        largest = max(self.tensors, key=lambda t: (t.ndim, t.numel()), default=None)
        self.device = torch.device("cpu") if largest is None else largest.device

    def signature(self) -> Hashable:
        """A key that two calls share if they differ only in the values of tensors and numbers."""
        kinds = tuple(map(self._kind_of, self.values))
        modes = self.in_float32, self.has_gradients, torch.get_default_dtype()
        return kinds, self.structure, self.keywords, self.device, modes

    def _kind_of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            position = [*map(id, self.tensors)].index(id(value))
            traits = value.shape, value.dtype, value.layout, value.requires_grad
            return position, type(value), *traits, is_channels_last(value)
        is_plain = isinstance(value, PLAIN_VALUES) and type(value) not in NUMBERS
        return type(value), value if is_plain else None

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords, with these values in place of the flattened ones."""
        values = values if self.structure is None else self.structure.unflatten(values)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.ndim != 4 or tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return tensor.is_contiguous(memory_format=torch.channels_last)
