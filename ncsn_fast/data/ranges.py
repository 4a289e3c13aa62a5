"""The scale and the range of a data set's values, and whether they suit a model."""

import hashlib
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ncsn_fast.data.interface import Images

Range = tuple[float, float]

UNIT: Range = (0.0, 1.0)
# How far values may lie outside a range, as a fraction of its width. Resampling overshoots by less
# than this, and data on another scale by far more.
SLACK = 0.5
OVERSHOOT = 0.1  # how far outside [0, 1] samples that were not clamped may lie
# By an unsigned type's maximum: data that never exceeds this value is taken for counts and is not
# scaled. Examples are a 0/1 mask in 8 bits and a 12-bit scan in 16.
LARGEST_COUNT = {255: 1, 65535: 2**14 - 1}
WIDE_RANGE = 100  # a range this many times as wide as another is taken to be in other units


@dataclass(frozen=True)
class Survey:
    """The range and the hash of a data set's values. Neither depends on `Images.scale`."""

    stored: Range  # the lowest and highest value, before any scaling
    digest: str

    def range_of(self, images: Images) -> Range:
        """Return the range of the values that `images.batch` gives, after its scaling."""
        stored = torch.tensor(self.stored, dtype=torch.float32, device="cpu")
        low, high = (stored / (images.scale or images.full_scale)).tolist()
        return low, high


def survey(images: Images, is_known: Tensor | None = None) -> Survey:
    """Read every image once, and return the range and the hash of their values.

    An image that holds NaN or infinity raises an error here, before any work starts. With a mask
    `is_known` [N, C, H, W], only the values where it is true count.
    """
    low, high, digest = math.inf, -math.inf, hashlib.sha256(repr(images.shape).encode())
    unscaled = replace(images, scale=1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a Dataset may augment at random
        for part in images.parts():
            batch = values = unscaled.batch(part)
            if is_known is not None:
                known = is_known[part.start : part.stop]
                batch, values = batch.where(known, 0), batch[known]
                digest.update(known.contiguous().numpy().data)
            if (broken := ~batch.flatten(1).isfinite().all(1)).any():
                number = part[int(broken.nonzero()[0])]
                raise ValueError(f"image {number} holds NaN or infinity, and must be finite")
            if values.numel():
                low, high = min(low, values.min().item()), max(high, values.max().item())
            digest.update((batch / images.full_scale).numpy().data)
    return Survey((low, high) if low <= high else (0.0, 0.0), digest.hexdigest()[:16])


def suitably_scaled(images: Images, found: Survey, other: Range | None) -> Images:
    """Return `images` with a `scale` that maps 8-bit and 16-bit values to [0, 1], where apt.

    The values keep their own units if they are counts (see LARGEST_COUNT), or if `other` is not
    about [0, 1]. `other` is the range of the model or the data that they will be used with, if that
    is known.
    """
    are_counts = found.stored[1] <= LARGEST_COUNT.get(images.full_scale, 0)
    keeps_units = are_counts or (other is not None and not is_about(other, UNIT))
    return replace(images, scale=1 if keeps_units else images.full_scale)


def is_about(values: Range, expected: Range) -> bool:
    """Whether the values lie in the expected range, or overshoot it only a little."""
    slack = SLACK * (expected[1] - expected[0])
    return expected[0] - slack <= values[0] and values[1] <= expected[1] + slack


def check_suits_model(values: Range, trained_on: Range) -> None:
    """Raise an error if the values seem to be on another scale than the model's training data."""
    is_unit = 0 <= values[0] < values[1] <= 1
    if not is_about(values, trained_on) or (is_unit and trained_on[1] >= WIDE_RANGE):
        raise ValueError(
            f"this model's images lie in {_text(trained_on)}, and these span {_text(values)}"
        )


def check_same_range(samples: Range, reference: Range) -> None:
    """Raise an error if the samples and the reference seem to be in different units.

    The check is loose, since poor samples may be duller or noisier than the data.
    """
    narrow, wide = sorted((samples, reference), key=lambda ends: ends[1] - ends[0])
    is_unit = -OVERSHOOT <= narrow[0] <= narrow[1] <= 1 + OVERSHOOT
    widths = narrow[1] - narrow[0], wide[1] - wide[0]
    if (is_unit and not is_about(wide, UNIT)) or 0 < WIDE_RANGE * widths[0] < widths[1]:
        raise ValueError(
            f"the samples lie in {_text(samples)} and the reference in {_text(reference)}: "
            "bring them to the same range"
        )


def _text(values: Range) -> str:
    return f"[{values[0]:.4g}, {values[1]:.4g}]"
