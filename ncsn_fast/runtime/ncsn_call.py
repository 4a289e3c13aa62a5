"""Normalises the arguments of a score call, and checks that its labels are in range.

NCSN and NCSNv2 modules take any floating-point x and any form of labels, and give float32.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.compiler.plan import Plan
from ncsn_fast.runtime.evaluation import is_capturing


def with_tensor_labels(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """(x, int64 labels [N]) if the call is `score(x, labels)` on a floating-point x, else None.

    The labels may be named `y`, as in the official networks, or `labels`. They may be an int, one
    label, or one for each image.
    """
    given = [*args, *(kwargs[name] for name in ("x", "y", "labels") if name in kwargs)]
    if len(given) != 2 or len(args) + len(kwargs) != 2:
        return None
    x, labels = given
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if not isinstance(labels, Tensor | np.ndarray | np.integer | int | list | tuple):
        return None
    is_tensor, labels = isinstance(labels, Tensor), torch.as_tensor(labels)
    if labels.ndim > 1:
        return None
    if labels.is_floating_point() or labels.dtype == torch.bool:
        if is_tensor:
            return None  # a fork may take sigma itself
        raise ValueError(f"labels are integer indices into sigmas, not {labels.dtype}")
    if x.ndim != 4:
        raise ValueError(f"x must be a tensor [N, C, H, W], not {list(x.shape)}")
    if labels.numel() not in (1, len(x)):
        raise ValueError(f"{labels.numel()} labels for {len(x)} images: give one, or one an image")
    if labels.numel() == 1 and labels.device != x.device:
        return x, torch.full((len(x),), int(labels), device=x.device)  # a fill can be captured
    return x, labels.reshape(-1).to(x.device, torch.int64).expand(len(x))


def with_labels_in_range(plan: Plan, inputs: list[Tensor], may_be_negative: bool) -> list[Tensor]:
    """Return the inputs, after checking that each label is a valid index into its tables.

    On a GPU a bad index would make CUDA unusable for the whole process. During the capture of a
    CUDA graph, the labels are clamped instead.
    """
    checked = list(inputs)
    for position, node in enumerate(plan.inputs):
        if (valid := plan.index_ranges.get(node)) is None or 0 in node.shape:
            continue
        labels, lowest, levels = inputs[position], valid.start * may_be_negative, valid.stop
        if is_capturing(labels.device):  # a graph can neither read the labels nor raise
            checked[position] = labels.clamp(lowest, levels - 1)
        elif not lowest <= min(values := labels.flatten().tolist()) <= max(values) < levels:
            raise ValueError(
                f"labels must be in {lowest}..{levels - 1}, and span {min(values)}..{max(values)}"
            )
    return checked
