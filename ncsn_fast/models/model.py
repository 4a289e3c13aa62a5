"""The score network: an encoder of residual stages and a RefineNet decoder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.blocks import RefineBlock, ResidualBlock, conv3x3, make_activation, make_norm
from ncsn_fast.models.settings import SamplingSettings

Score = Callable[[Tensor, Tensor], Tensor]


class ScoreNetwork(nn.Module):
    """An NCSN (arXiv:1907.05600) or NCSNv2 (arXiv:2006.09011) network, in plain PyTorch.

    `model(x, labels)` returns the score of images `x` [N, C, H, W]. `labels` are indices into
    `sigmas`: one for the whole batch, or one for each image. The parameters have the names that the
    official code gives them. Print the model to see its settings and where each came from.

    Attributes:
        sigmas: The noise levels, from the largest to the smallest, or None if they are unknown.
        sampling: The `SamplingSettings` that `sample` uses by default.
        title: A one-line description of the architecture.
        origins: For each setting's name, where `load` found its value or that it was assumed.
        divide_by_sigma: Whether `forward` divides its output by `sigmas[labels]`, as in NCSNv2.
        logit_transform: Whether `forward` expects the logits of images in [0, 1].
        rescaled: Whether `forward` expects images that are already scaled to [-1, 1].
        input_range: The (low, high) that `forward` treats as [0, 1].
        stages: The layout of the encoder's and the decoder's blocks, from the finest down.
    """

    sigmas: Tensor | None

    def __init__(
        self,
        architecture: Architecture,
        sigmas: Tensor | None = None,
        sampling: SamplingSettings | None = None,
    ) -> None:
        super().__init__()
        self.title = str(architecture)
        self.sampling = sampling or SamplingSettings()
        self.origins: dict[str, str] = {}  # setting -> where `load` found it
        self.stages = architecture.stages
        self.logit_transform = architecture.input_transform == "logit"
        self.rescaled = architecture.input_transform == "rescaled"
        self.divide_by_sigma = architecture.divide_by_sigma
        self.register_buffer("sigmas", sigmas, persistent=not architecture.conditional)

        width = architecture.width
        self.act = make_activation(architecture.activation)
        self.begin_conv = conv3x3(architecture.channels, width)
        self.normalizer = make_norm(architecture, width)
        self.end_conv = conv3x3(width, architecture.channels)
        self._add_encoder(architecture)
        self._add_decoder(architecture)
        for name, conv in convolutions(self).items():
            if name in architecture.circular_convs:
                conv.padding_mode = "circular"

    def _add_encoder(self, architecture: Architecture) -> None:
        inputs = architecture.width
        for stage in self.stages:
            outputs, dilation = stage.channels * architecture.width, stage.dilation
            entry = ResidualBlock(
                architecture,
                inputs,
                outputs,
                dilation=dilation,
                halve=stage.halve,
                project=dilation > 1,
            )
            plain = ResidualBlock(architecture, outputs, outputs, dilation=dilation)
            self.add_module(stage.name, nn.ModuleList([entry, plain]))
            inputs = outputs

    def _add_decoder(self, architecture: Architecture) -> None:
        coarse: list[int] = []
        blocks = {}
        for stage in reversed(self.stages):
            inputs = [stage.channels * architecture.width, *coarse]
            outputs = stage.refine_channels * architecture.width
            units = 3 if stage is self.stages[0] else 1
            blocks[stage.refine_name] = RefineBlock(architecture, inputs, outputs, units)
            coarse = [outputs]
        for name in sorted(blocks):  # the official order, which is not the order of use
            self.add_module(name, blocks[name])

    @property
    def input_range(self) -> tuple[float, float]:
        """The (low, high) that `forward` treats as [0, 1].

        It is (0, 1) for a network with an input transform, whose caller scales the data.
        """
        is_transformed = self.logit_transform or self.rescaled
        return (not is_transformed and self.sampling.data_range) or (0, 1)

    def layers(self, h: Tensor, labels: Tensor) -> Tensor:
        """Run the layers alone, without the scaling of the input or the division by sigma."""
        h = self.begin_conv(h)
        skips = []
        for stage in self.stages:
            for block in self.get_submodule(stage.name).children():
                h = block(h, labels)
            skips.append(h)
        refined = None
        for stage in reversed(self.stages):
            refined = self.get_submodule(stage.refine_name)(skips.pop(), refined, labels)
        return self.end_conv(self.act(self.normalizer(refined, labels)))

    def forward(self, x: Tensor, labels: Tensor | int) -> Tensor:
        labels = torch.as_tensor(labels, device=x.device).reshape(-1)
        low, high = self.input_range
        is_transformed = self.logit_transform or self.rescaled
        # This is 2x - 1 for pictures. Subtracting first keeps narrow data far from zero precise.
        output = self.layers(
            x if is_transformed else (x - (low + high) / 2) * (2 / (high - low)), labels
        )
        if not self.divide_by_sigma:
            return output / (high - low)  # the chain rule; a division by sigma includes it
        if self.sigmas is None:
            raise ValueError("this network divides by sigma: set its .sigmas first")
        return output / self.sigmas[labels].view(-1, 1, 1, 1)

    def __repr__(self) -> str:
        sigmas = self.sigmas
        circular = sum(conv.padding_mode == "circular" for conv in convolutions(self).values())
        transform = "logit" if self.logit_transform else "rescaled" if self.rescaled else "none"
        values = {
            "sigmas": None if sigmas is None else describe_ladder(sigmas),
            "activation": type(self.act).__name__,
            "padding": f"circular in {circular} convolutions" if circular else "zeros",
            "input_transform": transform,
            "divide_by_sigma": self.divide_by_sigma,
            **asdict(self.sampling),
        }
        optional = "data_range", "is_complex", "snr", "variance", "clip"
        return described_settings(self, {k: v for k, v in values.items() if v or k not in optional})


def described_settings(model: Any, values: Mapping[str, object]) -> str:
    """Format the model's title, and a line for each setting with where it came from."""
    count = f"{sum(weight.numel() for weight in model.parameters()):,} parameters"
    lines = [
        f"  {name:<16} {'unknown' if value is None else value!s:<30} {model.origins.get(name, '')}"
        for name, value in {"weights": count, **values}.items()
    ]
    return "\n".join([model.title, *map(str.rstrip, lines)])


def describe_ladder(sigmas: Tensor) -> str:
    return f"{len(sigmas)} levels, {sigmas[0].item():.4g} to {sigmas[-1].item():.4g}"


def convolutions(module: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: conv for name, conv in module.named_modules() if isinstance(conv, nn.Conv2d)}


def skeleton(architecture: Architecture) -> ScoreNetwork:
    """Build the network on the meta device, so that it takes no memory and no random numbers."""
    with torch.device("meta"):
        return ScoreNetwork(architecture)


def assemble(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    sigmas: Tensor | None,
    sampling: SamplingSettings | None = None,
) -> ScoreNetwork:
    """A network on the CPU that holds float32 copies of the weights."""
    model = skeleton(architecture)
    copies = {
        name: torch.empty(blank.shape, dtype=torch.float32, device="cpu").copy_(
            weights[name].detach()
        )
        for name, blank in model.named_parameters()
    }
    model.load_state_dict(copies, assign=True)
    model.sigmas = sigmas
    model.sampling = sampling or SamplingSettings()
    return model.eval()
