"""Noise levels, and the sampling settings that are stored with a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import check_flags, positive_number, whole_number
from ncsn_fast.limits import MOST_LEVELS

# A "ladder" is a model's noise levels: its sigmas, from the largest to the smallest.
Ladder = Tensor | np.ndarray | Sequence[float]

LAST_TIME = 1e-5  # where the predictor-corrector chain ends, as time runs from 1 towards 0
SIGMA_TOLERANCE = 1e-3  # relative; noise levels this close count as the same


@dataclass(frozen=True)
class SamplingSettings:
    """A model's defaults for sampling, which it holds as `model.sampling`.

    A field is None if it does not apply, or if neither the weights nor a config give it. The class
    is frozen, so change a setting with `dataclasses.replace`.

    Attributes:
        shape: The shape (C, H, W) of one image.
        steps_per_level: The number of Langevin steps at each noise level. For the
            predictor-corrector method, these are the corrector's steps.
        step_size: The Langevin step size at the lowest noise level. At a level `sigma`, the step is
            `step_size * (sigma / sigmas[-1]) ** 2`.
        denoise: Whether a Langevin chain ends with a denoising step, `x + sigma**2 * score`.
        data_range: The (low, high) of the training data, which the model maps to [0, 1]. None means
            that the data needed no mapping.
        is_complex: Whether the data was complex. Channels 2k and 2k + 1 are then the real and
            imaginary parts of channel k, and `shape` counts both.
        snr: The corrector's signal-to-noise ratio, for the predictor-corrector method.
        variance: The variance of a DDPM's ancestral steps, "small" or "large". Only a DDPM has one.
        clip: If set, the ancestral method clamps each denoised image to [-clip, clip], in units
            where the data's range is [-1, 1].
    """

    shape: tuple[int, int, int] | None = None
    steps_per_level: int | None = None
    step_size: float | None = None
    denoise: bool | None = None
    data_range: tuple[float, float] | None = None
    is_complex: bool | None = None
    snr: float | None = None
    variance: str | None = None
    clip: float | None = None

    def check(self) -> None:
        """Raise an error for a setting that no chain could use."""
        if self.shape is not None:
            as_shape(self.shape, None)
        if self.steps_per_level is not None:
            whole_number("steps_per_level", self.steps_per_level, 1)
        for name in ("step_size", "snr", "clip"):
            if getattr(self, name) is not None:
                positive_number(name, getattr(self, name))
        if self.variance not in (None, "small", "large"):
            raise ValueError(f"variance is {self.variance!r}; choose from 'small' and 'large'")
        check_flags(denoise=self.denoise, is_complex=self.is_complex)
        if self.data_range is not None:
            low, high = self.data_range
            positive_number("the width of data_range", high - low)


def in_units_of(
    unit: float, sigmas: Tensor | None, settings: SamplingSettings
) -> tuple[Tensor | None, SamplingSettings]:
    """Rescale noise levels and a step size from data in [0, 1] to data `unit` times as large."""
    step_size = settings.step_size and settings.step_size * unit**2
    return None if sigmas is None else sigmas * unit, replace(settings, step_size=step_size)


def geometric_ladder(top: float, bottom: float, levels: int) -> Tensor:
    return torch.from_numpy(np.geomspace(top, bottom, _within_limit(levels))).float()


def uniform_ladder(top: float, bottom: float, levels: int) -> Tensor:
    return torch.from_numpy(np.linspace(top, bottom, _within_limit(levels))).float()


def _within_limit(levels: int) -> int:
    if levels > MOST_LEVELS:
        raise ValueError(f"{levels:,} noise levels are over the limit of {MOST_LEVELS:,}")
    return levels


def same_ladder(stored: Tensor, exact: Tensor) -> bool:
    """Whether two sets of noise levels agree, allowing for `stored` being rounded to 16 bits."""
    halves = [kind for kind in (torch.float16, torch.bfloat16) if stored.to(kind).eq(stored).all()]
    tolerance = max([1e-4, *(torch.finfo(kind).eps for kind in halves)])
    return len(stored) == len(exact) and torch.allclose(stored, exact, rtol=tolerance, atol=0)


def as_ladder(sigmas: Ladder) -> Tensor:
    """Check that the noise levels are positive and descend, and return a float32 CPU copy."""
    _within_limit(len(sigmas) if isinstance(sigmas, Sequence) else math.prod(np.shape(sigmas)))
    values = sigmas.tolist() if isinstance(sigmas, Tensor | np.ndarray) else sigmas
    ladder = torch.tensor(values, dtype=torch.float32, device="cpu")
    if ladder.ndim != 1 or len(ladder) == 0 or not (ladder.isfinite() & (ladder > 0)).all():
        raise ValueError("sigmas must be a non-empty list of positive, finite noise levels")
    if (ladder.diff() > 0).any():
        raise ValueError("sigmas must descend, from the largest noise level to the smallest")
    return ladder


def as_shape(shape: Sequence[int], channels: int | None) -> tuple[int, ...]:
    """Check a shape and return it as a tuple. (H, W) becomes (C, H, W) if `channels` is given."""
    sizes = np.asarray(shape)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise ValueError(f"shape must be positive integers, such as (3, 32, 32), not {shape!r}")
    prefix = (channels,) if channels and len(sizes) == 2 else ()
    return (*prefix, *sizes.tolist())
