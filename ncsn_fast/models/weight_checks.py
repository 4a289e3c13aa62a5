"""Checks on a set of weights, which name the ones at fault."""

from collections.abc import Mapping

import torch
from torch import Tensor


class WeightsNotFinite(ValueError):
    """Some weights hold NaN or infinity."""


def check_finite(weights: Mapping[str, Tensor]) -> None:
    # Any NaN or infinity shows in the minimum or maximum, which take one pass and no temporary.
    broken = [
        name
        for name, weight in weights.items()
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all()
    ]
    if broken:
        raise WeightsNotFinite(f"the weights hold NaN or infinity, in {some_of(broken)}")


def check_layout(expected: Mapping[str, Tensor], weights: Mapping[str, Tensor], title: str) -> None:
    """Raise an error unless `weights` has exactly the names and shapes of `expected`."""
    faults = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected],
        "wrong shape": [
            f"{name} {list(weights[name].shape)} for {list(like.shape)}"
            for name, like in expected.items()
            if name in weights and weights[name].shape != like.shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {some_of(names)}" for kind, names in faults.items() if names)
        raise ValueError(f"the weights do not fit {title}: {found}")


def some_of(names: list[str]) -> str:
    """Join the first three names for a message, and say how many more there are."""
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + rest if names else "none"
