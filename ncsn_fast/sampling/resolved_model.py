"""Turns whatever `sample` is given as a model into a score and its sampling settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.arguments import whole_number
from ncsn_fast.backends.choice import resolve_device
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.load import load
from ncsn_fast.checkpoint.save import describe_exactly, describe_module
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import nominal_architecture, unwrap
from ncsn_fast.models.model import Score, convolutions
from ncsn_fast.models.settings import Ladder, SamplingSettings, as_ladder, as_shape
from ncsn_fast.models.sigma_network import SigmaArchitecture, SigmaNetwork, check_in_range
from ncsn_fast.names import BackendName, Precision
from ncsn_fast.runtime.accelerated import Accelerated, accelerate
from ncsn_fast.sampling.space import ChainSpace

NARROWEST_PICTURE_RANGE = 0.1  # less than that would be only a few of a PNG's 256 levels
BATCH_VALUES = {"cpu": 2**17}  # a backward pass keeps every layer's map for each image
GPU_BATCH_VALUES = 2**19

Model = Score | str | Path


@dataclass(frozen=True)
class ResolvedModel:
    score: Score
    architecture: Architecture | SigmaArchitecture | None = None  # None if we know nothing of it
    sigmas: Tensor | None = None
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    origins: dict[str, str] = field(default_factory=dict)
    device: torch.device | None = None  # where it has to run, or is already
    precision: Precision | None = None
    backend: BackendName | None = None

    @property
    def sees_sigma(self) -> bool:
        """Whether the network takes sigma itself, and not the index of a noise level."""
        return isinstance(self.score, SigmaNetwork)

    @property
    def space(self) -> ChainSpace:
        transform = self.architecture.input_transform if self.architecture else None
        return ChainSpace(transform, self.sampling.data_range)

    def ladder(self, given: Ladder | None) -> Tensor:
        """The noise levels to use: those given, once checked, or else its own."""
        ladder = self._required("sigmas", self.sigmas if given is None else given)
        if isinstance(self.architecture, Architecture):
            self.architecture.check_levels(len(ladder))
        ladder = as_ladder(ladder)
        if self.sees_sigma and self.sigmas is not None:
            check_in_range("sigmas", ladder, self.sigmas)
        return ladder

    def shape(self, given: Sequence[int] | None) -> tuple[int, ...]:
        """An image's shape: the one given, once checked, or else its own."""
        shape = self._required("shape", self.sampling.shape if given is None else given)
        return as_shape(shape, self.architecture.channels if self.architecture else None)

    def draws_pictures(self, shape: Sequence[int]) -> bool:
        low, high = self.sampling.data_range or (0, 1)
        fills_pictures = low >= 0 and high <= 1 and high - low >= NARROWEST_PICTURE_RANGE
        return bool(self.architecture) and shape[0] in (1, 3) and fills_pictures

    def device_for(
        self, given: torch.device | str | None, backend: BackendName | None, sigmas: Ladder | None
    ) -> torch.device:
        """Choose the device: the one given, or else the one that the model is tied to.

        Failing both, a known architecture runs on the best device present, and any other score
        where its sigmas are.
        """
        device, sigmas = given or self.device, self.sigmas if sigmas is None else sigmas
        if device is None and self.architecture is None:
            device = sigmas.device if isinstance(sigmas, Tensor) else "cpu"
        return resolve_device(device, backend or self.backend)

    def accelerated(
        self, precision: Precision | None, backend: BackendName | None, frozen: bool
    ) -> Score:
        """Return the score through `accelerate`.

        A function, or a module with no convolution, is returned as it is.
        """
        if not isinstance(module := self.score, nn.Module) or not convolutions(module):
            return module
        precision, backend = precision or self.precision, backend or self.backend
        return accelerate(module, precision=precision, backend=backend, frozen=frozen)

    def _required(self, name: str, value: Any) -> Any:
        if value is None:
            why = self.origins.get(name, "neither the model nor a config tells it")
            raise ValueError(f"pass {name}=: {why}")
        return value


def batch_limit(given: int | None, shape: Sequence[int], device: torch.device) -> int:
    """The most images for one call of a network whose gradient may be taken."""
    if given is not None:
        return whole_number("batch_size", given, 1)
    return max(1, BATCH_VALUES.get(device.type, GPU_BATCH_VALUES) // math.prod(shape))


def resolve_model(model: Model | ResolvedModel) -> ResolvedModel:
    if isinstance(model, ResolvedModel):
        return model
    if isinstance(model, str | Path):
        model = load(model)
    if not callable(model):
        raise TypeError(
            f"model is a module, a path or a score(x, labels), not {type(model).__name__}"
        )
    asked: dict[str, Any] = {}
    if isinstance(model, Accelerated):
        asked = {"precision": model.precision, "backend": model.backend}
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    device = None if weight is None else weight.device
    module = unwrap(model) if isinstance(model, nn.Module) else None
    known: Description[Any]
    if isinstance(module, SigmaNetwork):
        known = describe_exactly(module)
    elif module is not None and (architecture := nominal_architecture(module)):
        known = describe_module(module, architecture)
    else:
        sigmas = getattr(model, "sigmas", getattr(module, "sigmas", None))
        return ResolvedModel(
            model if module is None else module, sigmas=sigmas, device=device, **asked
        )
    return ResolvedModel(
        module,
        known.architecture,
        known.sigmas,
        known.sampling,
        known.origins,
        device=None if weight is None or (weight.is_cpu and convolutions(module)) else device,
        **asked,
    )
