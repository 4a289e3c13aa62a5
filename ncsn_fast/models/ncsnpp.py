"""NCSN++ (arXiv:2011.13456), as the released checkpoints of its variance-exploding SDE have it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncsn_fast.models.ncsnpp_layers import (
    NEAR_ZERO,
    ConditionedBlock,
    FourierAngles,
    InputPath,
    SelfAttention,
    convolution,
    group_norm,
    initialised,
    resample,
)
from ncsn_fast.models.sigma_network import SigmaArchitecture, SigmaNetwork, position_among

# A discrete network embeds a level's index with frequencies from 1 down to 1 / LONGEST_PERIOD.
LONGEST_PERIOD = 10_000


@dataclass(frozen=True)
class NcsnppArchitecture(SigmaArchitecture):
    family: ClassVar[str] = "ncsnpp"
    level_channels: tuple[int, ...]  # at each resolution, from the image's own down
    width: int
    blocks: int  # at each resolution
    attention_levels: tuple[int, ...]  # the indices of the resolutions that have attention
    is_pyramid: bool = False  # whether the image enters and leaves at every resolution
    is_discrete: bool = False  # whether it was trained on a level's index, and not on sigma

    def __str__(self) -> str:
        traits = ["discrete"] * self.is_discrete + ["pyramid"] * self.is_pyramid
        levels = "/".join(map(str, self.level_channels))
        sizes = f"{levels} channels", f"{self.blocks} blocks a level"
        return ", ".join(["NCSN++", *traits, *sizes, f"{self.channels}-channel input"])

    @property
    def is_continuous(self) -> bool:
        return not self.is_discrete

    @property
    def shrinkage(self) -> int:
        return 1 << (len(self.level_channels) - 1)

    def build(self) -> "Ncsnpp":
        return Ncsnpp(self)


class Ncsnpp(SigmaNetwork):
    """The NCSN++ U-Net.

    `all_modules` holds every layer in the order of use, as in score_sde. `actions` lists the steps
    that `score` takes with them.
    """

    architecture: NcsnppArchitecture

    def __init__(self, architecture: NcsnppArchitecture) -> None:
        super().__init__(architecture)
        width, embedded = architecture.width, 4 * architecture.width
        angles = [] if architecture.is_discrete else [FourierAngles(width)]
        dense = nn.Linear(width * (1 + len(angles)), embedded), nn.Linear(embedded, embedded)
        self.all_modules = nn.ModuleList([*angles, *map(initialised, dense)])
        self.actions: list[tuple[str, int]] = []  # (action, the index of its first layer)
        kept = self._add_encoder()
        self._add("block", ConditionedBlock(kept[-1], kept[-1], embedded))
        self._add("layer", SelfAttention(kept[-1]))
        self._add("block", ConditionedBlock(kept[-1], kept[-1], embedded))
        self._add_decoder(kept)

    def _add(self, action: str, *layers: nn.Module) -> None:
        self.actions.append((action, len(self.all_modules)))
        self.all_modules.extend(layers)

    def _add_encoder(self) -> list[int]:
        """Add the encoder's layers, and return the channel count of each skip connection."""
        layout, embedded = self.architecture, 4 * self.architecture.width
        self._add("layer", convolution(layout.channels, layout.width))
        self._add("keep")
        kept, bypass = [layout.width], layout.channels
        for level, channels in enumerate(layout.level_channels):
            if level:
                self._add("block", ConditionedBlock(kept[-1], kept[-1], embedded, "down"))
                self._add("input", InputPath(bypass, kept[-1], layout.is_pyramid))
                self._add("keep")
                kept.append(kept[-1])
                bypass = bypass if layout.is_pyramid else kept[-1]
            for _ in range(layout.blocks):
                self._add("block", ConditionedBlock(kept[-1], channels, embedded))
                if level in layout.attention_levels:
                    self._add("layer", SelfAttention(channels))
                self._add("keep")
                kept.append(channels)
        return kept

    def _add_decoder(self, kept: list[int]) -> None:
        layout, embedded, inputs = self.architecture, 4 * self.architecture.width, kept[-1]
        for level, channels in reversed(list(enumerate(layout.level_channels))):
            for _ in range(layout.blocks + 1):
                self._add("join", ConditionedBlock(inputs + kept.pop(), channels, embedded))
                inputs = channels
            if level in layout.attention_levels:
                self._add("layer", SelfAttention(channels))
            if layout.is_pyramid or not level:
                head = convolution(channels, layout.channels, gain=NEAR_ZERO)
                self._add("output", group_norm(channels), head)
            if level:
                self._add("block", ConditionedBlock(channels, channels, embedded, "up"))

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Return the score. A discrete network also takes integer labels, as score_sde's does."""
        sigma = torch.as_tensor(sigma, device=x.device)
        if self.architecture.is_discrete and not sigma.is_floating_point():
            sigma = self.sigmas[sigma.reshape(-1)]
        return super().forward(x, sigma)

    def score(self, x: Tensor, sigma: Tensor) -> Tensor:
        low, high = self.sampling.data_range or (0, 1)
        embedding = self._embedding(sigma, high - low)
        h = bypass = (x - (low + high) / 2) * (2 / (high - low))
        layers, kept, output = self.all_modules, list[Tensor](), None
        for action, index in self.actions:
            match action:
                case "layer":
                    h = layers[index](h)
                case "block":
                    h = layers[index](h, embedding)
                case "join":
                    h = layers[index](torch.cat([h, kept.pop()], 1), embedding)
                case "keep":
                    kept.append(h)
                case "input":
                    bypass, h = layers[index](bypass, h)
                case "output":
                    head = layers[index + 1](F.silu(layers[index](h)))
                    output = head if output is None else resample(output, "up") + head
        assert output is not None
        return output / sigma.view(-1, 1, 1, 1)

    def _embedding(self, sigma: Tensor, unit: float) -> Tensor:
        """Embed sigma [N] as [N, 4 * width]. `unit` is the width of the data's range."""
        *fourier, first, second = (self.all_modules[k] for k in range(self.actions[0][1]))
        if fourier:
            angles = fourier[0](sigma / unit)
        else:
            exponents = torch.linspace(0, 1, self.architecture.width // 2, device=sigma.device)
            angles = position_among(self.sigmas, sigma).outer(
                (-math.log(LONGEST_PERIOD) * exponents).exp()
            )
        features = torch.cat([angles.sin(), angles.cos()], 1).to(first.weight.dtype)  # type: ignore[arg-type]
        return F.silu(second(F.silu(first(features))))
