"""`inpaint`: sample the pixels that a mask leaves open."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import passed_on, whole_number
from ncsn_fast.data.arrays import as_array
from ncsn_fast.data.images import Data, open_images
from ncsn_fast.data.ranges import UNIT, check_suits_model, suitably_scaled, survey
from ncsn_fast.limits import MOST_COMPLETIONS
from ncsn_fast.models.settings import Ladder
from ncsn_fast.names import BackendName, Layout, Method, Precision
from ncsn_fast.sampling.chain import Callback
from ncsn_fast.sampling.resolved_model import Model, ResolvedModel, resolve_model
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.schedule import Schedule

FAST_EVALUATIONS = 100


def inpaint(
    model: Model,
    images: Data,
    mask: Tensor | np.ndarray,
    *,
    completions: int = 1,
    layout: Layout | None = None,
    seed: int | None = None,
    first: int = 0,
    method: Method | None = None,
    evaluations: int | None = None,
    steps_per_level: int | None = None,
    step_size: float | None = None,
    denoise: bool | None = None,
    snr: float | None = None,
    sigmas: Ladder | None = None,
    schedule: Schedule | None = None,
    clamp: bool | None = None,
    callback: Callback | None = None,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Fill in the pixels that a mask leaves open.

    Args:
        model: What `sample` takes.
        images: `[N, C, H, W]` of any size, or any data that `train` takes.
        mask: True where a pixel is known. It is `[H, W]`, `[N, H, W]`, or broadcasts to the images.
        completions: How many completions to draw of each image.
        layout: The order of an array file's axes, as for `train`.

    The other arguments are as for `sample`.

    Returns:
        `[N * completions, C, H, W]`, with each image's completions one after another. The known
        pixels are exactly as given.
    """
    options = passed_on(locals(), "model", "images", "mask", "progress")
    resolved = resolve_model(model)
    if isinstance(images, Tensor | np.ndarray) and layout is None:
        if images.ndim not in (3, 4):
            raise ValueError(f"images must be [N, C, H, W] or [C, H, W], not {list(images.shape)}")
        if images.ndim == 3:
            is_grey = resolved.architecture and resolved.architecture.channels == 1
            images = images[:, None] if is_grey else images[None]
        options["layout"] = "nchw"
    task = Inpainting(resolved, images, mask, **options)
    return task.sampler.collect(task.indices, known=task.known, progress=progress)


class Inpainting:
    """Checked images and their mask, with the sampler that completes them a chunk at a time."""

    def __init__(
        self,
        model: Model | ResolvedModel,
        data: Data,
        mask: Tensor | np.ndarray,
        *,
        completions: int,
        first: int,
        layout: str | None = None,
        **options: Any,
    ) -> None:
        self.completions = whole_number("completions", completions, 1, MOST_COMPLETIONS + 1)
        resolved = resolve_model(model)
        if resolved.sees_sigma and options.get("method") == "fast":
            # The ODE adds no noise to the holes, so they would never fully adapt to what is known.
            budget = min(FAST_EVALUATIONS, len(resolved.ladder(options.get("sigmas"))))
            options |= {"method": "ancestral", "evaluations": options.get("evaluations") or budget}
        channels = resolved.architecture.channels if resolved.architecture else None
        images = open_images(data, channels=channels, layout=layout, shrink=False)
        if images.is_resized:
            raise ValueError("one mask cannot fit pictures of several sizes")
        first = whole_number("first", first)
        self.indices = range(first, first + len(images) * self.completions)
        settings = replace(resolved.sampling, is_complex=images.is_complex)
        resolved = replace(resolved, sampling=settings)
        self.sampler = sampler = Sampler(resolved, shape=images.shape, **options)

        parts = 2 if images.is_complex else 1  # a complex channel's two parts share their mask
        shape = torch.Size([len(images), images.shape[0] // parts, *images.shape[1:]])
        is_known = _expand_mask(torch.tensor(as_array(mask).copy(), device="cpu"), shape)
        self.is_known = is_known[:, :, None].expand(-1, -1, parts, -1, -1).flatten(1, 2)
        found = survey(images, self.is_known)
        self.images = suitably_scaled(images, found, sampler.space.data_range)
        self.digest = found.digest
        values = found.range_of(self.images)
        if self.is_known.any():
            if sampler.space.data_range or sampler.is_picture:
                check_suits_model(values, sampler.space.data_range or UNIT)
            if not sampler.space.from_data(torch.tensor(values)).isfinite().all():
                raise ValueError("the known pixels must be in the range that the model knows")

    def known(self, indices: Sequence[int]) -> Tensor:
        """The images that these completions are of, with NaN in their holes."""
        numbers = (np.asarray(indices) - self.indices.start) // self.completions
        distinct, places = np.unique(numbers, return_inverse=True)
        images = self.images.batch(distinct.tolist()).where(self.is_known[distinct], math.nan)
        return images[places]


def _expand_mask(mask: Tensor, shape: torch.Size) -> Tensor:
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only 1 or True (known) and 0 or False (to fill in)")
    if mask.ndim == 3 and len(mask) == shape[0] > 1:
        if shape[0] == shape[1]:
            raise ValueError("is this one mask for each image, or for each channel? Give it 4 axes")
        mask = mask[:, None]
    try:
        return mask.bool().expand(shape)
    except RuntimeError:
        raise ValueError(
            f"a mask of {list(mask.shape)} does not fit images of {list(shape)}"
        ) from None
