"""Noise ladders, and the sampling settings that travel with a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Ladder = Tensor | np.ndarray | Sequence[float]


@dataclass(frozen=True)
class SamplingSettings:
    """A field is None where neither the weights nor a config tell it."""

    shape: tuple[int, int, int] | None = None
    steps_per_level: int | None = None
    step_size: float | None = None
    denoise: bool | None = None
    # The data's own (low, high), which training mapped to [0, 1]; None if it needed no mapping.
    data_range: tuple[float, float] | None = None


def geometric_ladder(top: float, bottom: float, levels: int) -> Tensor:
    return torch.from_numpy(np.geomspace(top, bottom, levels)).float()


def as_ladder(sigmas: Ladder) -> Tensor:
    """A checked float32 copy on the CPU."""
    values = sigmas.tolist() if isinstance(sigmas, Tensor | np.ndarray) else sigmas
    ladder = torch.tensor(values, dtype=torch.float32, device="cpu")
    if ladder.ndim != 1 or len(ladder) == 0 or not (ladder.isfinite() & (ladder > 0)).all():
        raise ValueError("sigmas must be a non-empty list of positive, finite noise levels")
    if (ladder.diff() > 0).any():
        raise ValueError("sigmas must descend, from the largest noise level to the smallest")
    return ladder


def as_shape(shape: Sequence[int], channels: int | None) -> tuple[int, ...]:
    """(C, H, W) from (C, H, W), or from (H, W) where the channel count is known."""
    sizes = np.asarray(shape)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise ValueError(f"shape must be positive integers, such as (3, 32, 32), not {shape!r}")
    prefix = (channels,) if channels and len(sizes) == 2 else ()
    return (*prefix, *sizes.tolist())
