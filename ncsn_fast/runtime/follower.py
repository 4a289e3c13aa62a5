"""Keep up with a live module from call to call."""

from functools import cache

import torch
from torch import nn

from ncsn_fast.backends.choice import choose, default_precision
from ncsn_fast.models.live import input_transform
from ncsn_fast.runtime.engine import Adopted, Engine, adopt
from ncsn_fast.runtime.watch import Occasional


class Follower:
    """The engines of a module, renewed when its layers, hooks or flags change.

    It holds the module itself, since in a replica made by DataParallel `.module` has no parameters.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.occasional = module, Occasional()
        self.adopted: Adopted | None = None
        self.choose = cache(choose)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Follower, (self.module,)

    def engine(self, device: torch.device, backend: str | None, precision: str | None) -> Engine:
        adopted, module = self.adopted, self.module
        if (
            adopted is None
            or self.occasional.is_due
            or input_transform(module) != adopted.architecture.input_transform
        ):
            adopted = self.adopted = self.occasional.run(lambda: adopt(module))
        choice = self.choose(device, backend, precision or default_precision(device))
        return adopted.engine(module, choice)
