"""A user's own module as a model that can be trained, stored and sampled like ours."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ncsn_fast.models.settings import SamplingSettings
from ncsn_fast.models.sigma_network import SigmaArchitecture, SigmaNetwork
from ncsn_fast.models.weight_checks import check_layout


@dataclass(frozen=True)
class OwnArchitecture(SigmaArchitecture):
    """Describes a user's module by its class name alone, since our files hold no code."""

    family: ClassVar[str] = "own"
    name: str

    def __str__(self) -> str:
        return f"{self.name}, {self.channels}-channel input"

    def build(self) -> SigmaNetwork:
        raise ValueError(
            f"these weights are of your own {self.name}: pass one as module=, "
            "or to `train` as init="
        )

    def around(
        self,
        module: nn.Module,
        weights: Mapping[str, Tensor] | None,
        sigmas: Tensor,
        sampling: SamplingSettings,
    ) -> "OwnNetwork":
        """Wrap a float32 CPU copy of `module` in an `OwnNetwork`, and load `weights` if given."""
        model = OwnNetwork(self, copy.deepcopy(module).cpu().float())
        if weights is not None:
            check_layout(model.weights(), weights, self.name)
            model.load_state_dict(weights)
        model.sigmas, model.sampling = sigmas, sampling
        return model.eval()


class OwnNetwork(SigmaNetwork):
    """Wraps the user's module, which is called as `network(x, sigma)` with float32 sigma [N]."""

    def __init__(self, architecture: OwnArchitecture, network: nn.Module) -> None:
        super().__init__(architecture)
        self.network = network

    def score(self, x: Tensor, sigma: Tensor) -> Tensor:
        score = self.network(x, sigma)
        if not isinstance(score, torch.Tensor) or score.shape != x.shape:
            found = list(score.shape) if isinstance(score, Tensor) else type(score).__name__
            raise ValueError(
                f"module(x, sigma) must return a score of {list(x.shape)}, not {found}"
            )
        return score
