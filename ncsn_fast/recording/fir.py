"""A recordable `upfirdn2d`, the resampling of NCSN++, whose GPU extension cannot be recorded."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NAMES = ("upfirdn2d", "upfirdn2d_native")  # in score_sde and its forks, and in diffusers
TOLERANCE = 1e-2  # relative; a GPU's convolution may be in TF32


def upfirdn2d(x: Tensor, kernel: Tensor, up: int, down: int, pad: Sequence[int]) -> Tensor:
    """Put `up - 1` zeros after each pixel, pad, filter each channel, keep every `down`-th pixel."""
    images, channels, height, width = x.shape
    spread = F.pad(x[:, :, :, None, :, None], [0, up - 1, 0, 0, 0, up - 1])
    padded = F.pad(spread.reshape(images, channels, height * up, width * up), [*pad, *pad])
    # A sum of shifted copies, since a convolution on a GPU would round the image to TF32.
    windows = padded.unfold(2, kernel.shape[0], down).unfold(3, kernel.shape[1], down)
    return (windows * kernel.flip(0, 1).to(x.dtype)).sum((4, 5))


def bound_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """This call's arguments as our `upfirdn2d` takes them, or None if they have another form."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        x, kernel, up, down, (before, after) = bound.arguments.values()
    except (TypeError, ValueError):
        return None
    are_tensors = isinstance(x, Tensor) and isinstance(kernel, Tensor)
    are_numbers = all(type(number) is int for number in (up, down, before, after))
    fits = are_tensors and are_numbers and (x.ndim, kernel.ndim) == (4, 2)
    return (x, kernel, up, down, [before, after]) if fits else None


def agrees_with_ours(
    function: Callable[..., Any], device: torch.device, kernel_shape: Sequence[int], *options: Any
) -> bool:
    """Whether `function` matches our `upfirdn2d` on a random image and kernel.

    Its name alone does not show what it computes. `options` are `up`, `down` and `pad`.
    """
    generator, (up, down, pad) = torch.Generator().manual_seed(0), options
    x, kernel = (
        torch.randn(shape, generator=generator, dtype=torch.float32).to(device)
        for shape in ((2, 3, 13, 18), kernel_shape)
    )
    x[1] *= 1000
    ours, theirs = upfirdn2d(x, kernel, up, down, pad), function(x, kernel, up, down, tuple(pad))
    if theirs.shape != ours.shape:
        return False
    errors = (theirs - ours).flatten(1).norm(dim=1) / ours.flatten(1).norm(dim=1)
    return bool((errors < TOLERANCE).all())
