"""Whatever `sample` is given as a model, and what that tells about how to sample it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.checkpoint.load import load
from ncsn_fast.checkpoint.save import describe_module
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.live import nominal_architecture, unwrap
from ncsn_fast.models.model import Score
from ncsn_fast.models.settings import SamplingSettings
from ncsn_fast.runtime.accelerated import Accelerated

Model = Score | str | Path


@dataclass(frozen=True)
class ResolvedModel:
    score: Score
    architecture: Architecture | None = None  # None unless it is NCSN, NCSNv2 or a fork
    sigmas: Tensor | None = None
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    origins: dict[str, str] = field(default_factory=dict)
    device: torch.device | None = None  # where it has to run, or is already
    precision: str | None = None
    backend: str | None = None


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
    architecture = None if module is None else nominal_architecture(module)
    if module is None or architecture is None:
        sigmas = getattr(model, "sigmas", getattr(module, "sigmas", None))
        return ResolvedModel(
            model if module is None else module, sigmas=sigmas, device=device, **asked
        )
    known = describe_module(module, architecture)
    return ResolvedModel(
        module,
        known.architecture,
        known.sigmas,
        known.sampling,
        known.origins,
        device=None if weight is None or weight.is_cpu else device,
        **asked,
    )
