"""A model without its weights."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.settings import SamplingSettings, as_ladder
from ncsn_fast.models.sigma_network import SigmaArchitecture


@dataclass
class Description[Kind: Architecture | SigmaArchitecture]:
    """A model's architecture, noise levels and sampling settings, without its weights.

    `origins` says where each setting came from.
    """

    architecture: Kind
    sigmas: Tensor | None
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    origins: dict[str, str] = field(default_factory=dict)

    def set(self, origin: str, **settings: Any) -> None:
        """Set the sigmas, or fields of `sampling` or `architecture`, and note their origin."""
        for name, value in settings.items():
            if name == "sigmas":
                self.sigmas = as_ladder(value)
            elif hasattr(self.sampling, name):
                self.sampling = replace(self.sampling, **{name: value})
            else:
                self.architecture = replace(self.architecture, **{name: value})
            self.origins["padding" if name == "circular_convs" else name] = origin
