"""Notice when a module's weights change, for much less than an evaluation costs."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

HEAD_VALUES = 8
TIME_SHARE = 1 / 300
LONGEST_WAIT = 5.0  # seconds

Result = TypeVar("Result")


class Occasional:
    """Rations a slow check: it is due again once it would take only TIME_SHARE of the time."""

    def __init__(self) -> None:
        self.next_time = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_time

    def run(self, check: Callable[[], Result]) -> Result:
        start = time.monotonic()
        result = check()
        end = time.monotonic()
        self.next_time = end + min((end - start) / TIME_SHARE, LONGEST_WAIT)
        return result


class WeightWatch:
    """Every look compares addresses, version counters and each tensor's first values.

    That sees optimizer steps, `load_state_dict` and whole tensors swapped through `.data`. An edit
    to a part of a tensor through `.data` leaves only a checksum changed, so all values are
    occasionally summed.
    """

    def __init__(self, module: nn.Module) -> None:
        self.occasional = Occasional()
        self._remember(module)

    def changed(self, module: nn.Module, *, thorough: bool = False) -> bool:
        """Whether the weights differ from those at the last look."""
        same = self._marks() == self.marks and torch.equal(torch.cat(self.heads), self.head_values)
        if same and (thorough or self.occasional.is_due):
            same = torch.equal(self.occasional.run(self._checksums), self.checksums)
        if not same:
            self._remember(module)
        return not same

    def _remember(self, module: nn.Module) -> None:
        self.slots = [
            (part._parameters, name)
            for part in module.modules()
            for name, weight in part._parameters.items()
            if weight is not None
        ]
        self.parameters = dict(module.named_parameters())
        weights = [weight.detach() for weight in self.parameters.values()]
        self.versioned = [
            weight for weight in self.parameters.values() if not weight.is_inference()
        ]
        self.heads = [
            weight.as_strided([min(HEAD_VALUES, weight.numel())], [1]) for weight in weights
        ]
        self.marks, self.head_values = self._marks(), torch.cat(self.heads)
        self.checksums = self._checksums()

    def _marks(self) -> tuple[list[int], list[int]]:
        addresses = [owner[name].data_ptr() for owner, name in self.slots]  # type: ignore[union-attr]
        return addresses, [weight._version for weight in self.versioned]

    def _checksums(self) -> Tensor:
        bits = (
            weight.detach().view(torch.int16 if weight.itemsize == 2 else torch.int32)
            for weight in self.parameters.values()
        )
        return torch.stack([words.sum(dtype=torch.int32) for words in bits]).cpu()
