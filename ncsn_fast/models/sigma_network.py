"""Networks that take sigma itself, such as NCSN++ and DDPM. NCSN takes a noise level's index."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ncsn_fast.models.model import ScoreNetwork, describe_ladder, described_settings
from ncsn_fast.models.settings import SIGMA_TOLERANCE, SamplingSettings
from ncsn_fast.models.weight_checks import check_layout


@dataclass(frozen=True)
class SigmaArchitecture(ABC):
    """Everything but the weights that decides which function such a network computes."""

    family: ClassVar[str]  # the name of this kind of network in a safetensors file's header
    input_transform: ClassVar[None] = None
    channels: int

    @property
    def is_continuous(self) -> bool:
        """Whether it was trained on every sigma in its range, and not on its levels alone."""
        return True

    @property
    def shrinkage(self) -> int:
        """How many times smaller the coarsest feature map's sides are than the image's."""
        return 1

    @abstractmethod
    def build(self) -> "SigmaNetwork":
        """Build the network, with random weights."""

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if (
            len(shape) != 3
            or shape[0] != self.channels
            or any(n % self.shrinkage for n in shape[1:])
        ):
            sides = f", with H and W multiples of {self.shrinkage}" * (self.shrinkage > 1)
            raise ValueError(
                f"this network takes images of shape ({self.channels}, H, W){sides}, "
                f"not {tuple(shape)}"
            )

    def assemble(
        self, weights: Mapping[str, Tensor], sigmas: Tensor, sampling: SamplingSettings
    ) -> "SigmaNetwork":
        """A network on the CPU that holds float32 copies of the weights."""
        with torch.device("meta"):
            model = self.build()
        check_layout(model.weights(), weights, str(self))
        copies = {
            name: weight.detach().to("cpu", torch.float32, copy=True).contiguous()
            for name, weight in weights.items()
        }
        model.load_state_dict(copies, assign=True)
        model.sigmas, model.sampling = sigmas, sampling
        return model.eval()


class SigmaNetwork(nn.Module, ABC):
    """A network that takes the noise level itself: NCSN++, a diffusers U-Net or your own module.

    `model(x, sigma)` returns the score of images `x` [N, C, H, W]. `sigma` is one number for the
    whole batch, or one for each image. All three are in the data's units. Print the model to see
    its settings and where each came from.

    Attributes:
        sigmas: The noise levels of the model's default sampler, from the largest to the smallest.
            The first and the last bound the range of sigma that it was trained on.
        sampling: The `SamplingSettings` that `sample` uses by default.
        architecture: The network's layout. `architecture.channels` is an image's channel count.
        title: A one-line description of the architecture.
        origins: For each setting's name, where `load` found its value or that it was assumed.
    """

    sigmas: Tensor

    def __init__(self, architecture: SigmaArchitecture) -> None:
        super().__init__()
        self.architecture, self.title = architecture, str(architecture)
        self.sampling = SamplingSettings()
        self.origins: dict[str, str] = {}  # setting -> where `load` found it
        self.register_buffer("sigmas", None)

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        sigma = torch.as_tensor(sigma, device=x.device).reshape(-1)
        return self.score(x, sigma.float().expand(len(x)))

    @abstractmethod
    def score(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return the score of x [N, C, H, W] at the noise levels `sigma`, which is float32 [N]."""

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict without `sigmas`."""
        return {k: v for k, v in self.state_dict(keep_vars=True).items() if k != "sigmas"}

    def __repr__(self) -> str:
        values = {"sigmas": describe_ladder(self.sigmas), **asdict(self.sampling)}
        needed = ("shape",) if self.sampling.variance else ("shape", "snr")
        return described_settings(self, {k: v for k, v in values.items() if v or k in needed})


type Network = ScoreNetwork | SigmaNetwork  # what `load` and `train` return


def position_among(sigmas: Tensor, sigma: Tensor) -> Tensor:
    """Return each sigma's fractional index in `sigmas`, interpolating linearly in log(sigma)."""
    logs = sigmas.float().log()
    return ((logs[:-1] - sigma.log()[:, None]) / -logs.diff()).nan_to_num().clamp(0, 1).sum(1)


def check_in_range(name: str, values: Tensor, sigmas: Tensor) -> None:
    """Raise an error if any of `values` lies outside the range of the model's `sigmas`."""
    low, high = sigmas[-1].item(), sigmas[0].item()
    least, most = values.min().item(), values.max().item()
    if not low * (1 - SIGMA_TOLERANCE) <= least <= most <= high * (1 + SIGMA_TOLERANCE):
        found = f"{least:.4g}" if least == most else f"{least:.4g} to {most:.4g}"
        raise ValueError(f"{name} is {found}, outside the model's range of {low:.4g} to {high:.4g}")
