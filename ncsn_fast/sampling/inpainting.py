"""`inpaint`: sample the pixels that a mask leaves open."""

import math
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.arguments import whole_number
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.subject import Model

RANGE_SLACK = 0.5  # resampling overshoots [0, 1] a little; another scale overshoots it by far


def inpaint(
    model: Model,
    images: Tensor,
    mask: Tensor,
    *,
    completions: int = 1,
    first: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Tensor:
    """Complete images [N, C, H, W] of any size. `mask` is true where a pixel is known.

    Returns [N * completions, C, H, W], each image's completions in a row, with the known pixels
    exactly as given. The mask is [H, W], [N, H, W], or broadcasts to the images. Other options are
    `sample`'s.
    """
    images = torch.as_tensor(images).detach().cpu()
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    if images.ndim not in (3, 4):
        raise ValueError(f"images must be [N, C, H, W] or [C, H, W], not {list(images.shape)}")
    images = images.reshape(-1, *images.shape[-3:])
    is_known = _expand_mask(torch.as_tensor(mask).cpu(), images.shape)
    completions, first = whole_number("completions", completions, 1), whole_number("first", first)
    sampler = Sampler(model, shape=images.shape[1:], **options)
    given = images[is_known]
    if not sampler.space.from_data(given).isfinite().all():
        raise ValueError("the known pixels must be finite, and in the range that the model knows")
    if sampler.is_picture and ((given - 0.5).abs() > 0.5 + RANGE_SLACK).any():
        raise ValueError(
            f"pictures lie in [0, 1], and these span {given.min():g} to {given.max():g}"
        )
    partial = images.masked_fill(~is_known, math.nan)

    def known(part: slice) -> Tensor:
        return partial[torch.arange(part.start, part.stop) // completions]

    indices = range(first, first + len(images) * completions)
    result = sampler.collect(indices, known=known, progress=progress)
    by_image = result.view(len(images), completions, *images.shape[1:])
    torch.where(is_known[:, None], images[:, None], by_image, out=by_image)
    return result


def _expand_mask(mask: Tensor, shape: torch.Size) -> Tensor:
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only 1 or True (known) and 0 or False (to fill in)")
    if mask.ndim == 3 and len(mask) == shape[0] > 1:
        if shape[0] == shape[1]:
            raise ValueError("is this a mask an image, or a channel? Give it four dimensions")
        mask = mask[:, None]
    try:
        return mask.bool().expand(shape)
    except RuntimeError:
        raise ValueError(
            f"a mask of {list(mask.shape)} does not fit images of {list(shape)}"
        ) from None
