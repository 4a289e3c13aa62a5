"""diffusers' `UNet2DModel` as a score network, whether it was trained as DDPM or as NCSN++."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ncsn_fast.extras import import_extra
from ncsn_fast.models.sigma_network import SigmaArchitecture, SigmaNetwork, position_among

PREDICTIONS = ("score", "epsilon", "v_prediction", "sample")


@dataclass(frozen=True)
class DiffusersArchitecture(SigmaArchitecture):
    family: ClassVar[str] = "diffusers"
    config: dict[str, Any]  # of the `UNet2DModel`
    prediction: str  # what its output is: "score", or one of diffusers' prediction types

    def __post_init__(self) -> None:
        if self.prediction not in PREDICTIONS:
            raise ValueError(f"prediction is {self.prediction!r}; choose from {list(PREDICTIONS)}")

    def __str__(self) -> str:
        levels = "/".join(map(str, self.config["block_out_channels"]))
        kind = "NCSN++" if self.is_continuous else "DDPM"
        return f"{kind} from diffusers, {levels} channels, {self.channels}-channel input"

    @property
    def is_continuous(self) -> bool:
        return self.prediction == "score"

    @property
    def shrinkage(self) -> int:
        return 1 << (len(self.config["block_out_channels"]) - 1)

    def build(self) -> "DiffusersNetwork":
        return DiffusersNetwork(self)


class DiffusersNetwork(SigmaNetwork):
    """Wraps diffusers' own module, `unet`, and converts its prediction to a score."""

    architecture: DiffusersArchitecture

    def __init__(self, architecture: DiffusersArchitecture) -> None:
        super().__init__(architecture)
        self.unet = import_extra("diffusers", "diffusers").UNet2DModel(**architecture.config)

    def score(self, x: Tensor, sigma: Tensor) -> Tensor:
        (low, high), prediction = self.sampling.data_range or (0, 1), self.architecture.prediction
        if prediction == "score":
            return self.unet((x - low) / (high - low), sigma / (high - low)).sample / (high - low)
        # DDPM's state is signal * (the image in [-1, 1]) + noise * z, with a variance of 1.
        half_range = (high - low) / 2
        # DDPM counts its time steps up from the lowest noise level.
        steps = len(self.sigmas) - 1 - position_among(self.sigmas, sigma)
        sigma = sigma.view(-1, 1, 1, 1)
        scale = (sigma**2 + half_range**2).rsqrt()
        signal, noise, state = half_range * scale, sigma * scale, (x - (low + high) / 2) * scale
        z = self.unet(state.to(x.dtype), steps).sample
        if prediction == "v_prediction":
            z = signal * z + noise * state
        elif prediction == "sample":
            z = (state - signal * z) / noise
        return -z / sigma
