"""Converts between the data's own values and those of the chain's state."""

from dataclasses import dataclass

import torch
from torch import Tensor

LOGIT_MARGIN = 1e-6


@dataclass(frozen=True)
class ChainSpace:
    """The units of a chain's state: the data's own, unless the network has an input transform."""

    input_transform: str | None = None
    data_range: tuple[float, float] | None = None

    @property
    def unit(self) -> float:
        """The length, in the state's units, that the network sees as 1."""
        low, high = (not self.input_transform and self.data_range) or (0, 1)
        return high - low

    def data_to_fractions(self, x: Tensor) -> Tensor:
        """Map the data's range to [0, 1]."""
        low, high = self.data_range or (0, 1)
        return (x - low) / (high - low)

    def fractions_to_data(self, x: Tensor) -> Tensor:
        low, high = self.data_range or (0, 1)
        return low + (high - low) * x

    def from_data(self, x: Tensor) -> Tensor:
        if not self.input_transform:
            return x
        x = self.data_to_fractions(x)
        if self.input_transform == "logit":
            return torch.logit(LOGIT_MARGIN + (1 - 2 * LOGIT_MARGIN) * x)
        return 2 * x - 1

    def to_data(self, x: Tensor, clamp: bool) -> Tensor:
        if self.input_transform:
            x = self.fractions_to_data(
                x.sigmoid() if self.input_transform == "logit" else (x + 1) / 2
            )
        return x.clamp(*self.data_range or (0, 1)) if clamp else x
