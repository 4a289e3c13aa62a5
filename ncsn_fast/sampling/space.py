"""Between the data's own values and the space that the chain runs in."""

from dataclasses import dataclass

import torch
from torch import Tensor

LOGIT_MARGIN = 1e-6


@dataclass(frozen=True)
class ChainSpace:
    input_transform: str | None = None
    data_range: tuple[float, float] | None = None

    def from_unit(self, x: Tensor) -> Tensor:
        if self.input_transform == "logit":
            return torch.logit(LOGIT_MARGIN + (1 - 2 * LOGIT_MARGIN) * x)
        return 2 * x - 1 if self.input_transform == "rescaled" else x

    def from_data(self, x: Tensor) -> Tensor:
        if self.data_range:
            low, high = self.data_range
            x = (x - low) / (high - low)
        return self.from_unit(x)

    def to_data(self, x: Tensor, clamp: bool) -> Tensor:
        if self.input_transform:
            x = torch.sigmoid(x) if self.input_transform == "logit" else (x + 1) / 2
        if clamp:
            x = x.clamp(0, 1)
        if self.data_range:
            low, high = self.data_range
            x = low + (high - low) * x
        return x
