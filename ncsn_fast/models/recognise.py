"""Tell the architecture from the names and shapes of the weights."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import skeleton

# A part of a key that only another family of score or diffusion networks has.
OTHER_FAMILIES = {
    "all_modules.": "NCSN++ or DDPM++ (score_sde)",
    "temb.": "a DDPM U-Net",
    "time_embed": "a DDPM U-Net",
    "time_mlp": "a DDPM U-Net",
}


def recognise(weights: Mapping[str, Tensor]) -> Architecture:
    """The architecture that has exactly these parameters, with the official choices elsewhere."""
    first = weights.get("begin_conv.weight")
    if first is None:
        families = (name for key in weights for part, name in OTHER_FAMILIES.items() if part in key)
        family = next(families, None)
        found = f"they look like {family}" if family else f"their keys are {_some(list(weights))}"
        raise ValueError(f"these are not NCSN or NCSNv2 weights: {found}")
    if first.ndim != 4:
        raise ValueError(f"these weights are of {first.ndim - 2}-D convolutions, not of 2-D ones")
    width, channels = first.shape[:2]
    if 0 < (outputs := len(weights.get("end_conv.weight", ()))) < channels:
        raise ValueError(
            f"this network has more input channels ({channels}) than outputs ({outputs}), as "
            "forks have that append coordinates (LiDARGen) or a condition. Build the fork's own "
            "module, and pass it to `accelerate` or `sample`"
        )
    stages = {key.split(".")[0] for key in weights}
    architecture = architecture_with(
        channels, width, stages, weights.get("normalizer.embed.weight")
    )
    _check_layout(architecture, weights)
    return architecture


def architecture_with(
    channels: int, width: int, layers: Collection[str], embedding: Tensor | None
) -> Architecture:
    """`layers` are the top-level names, and `embedding` is the last norm's, if it has one."""
    return Architecture(
        channels=channels,
        width=width,
        depth="deepest" if "res31" in layers else "deeper" if "res5" in layers else "base",
        norm_levels=None if embedding is None else len(embedding),
        norm_keeps_means=embedding is None or embedding.shape[-1] != 2 * width,
        divide_by_sigma=embedding is None,
    )


def check_finite(weights: Mapping[str, Tensor]) -> None:
    # The extremes carry any NaN or infinity, and take one pass with no temporary.
    broken = [
        name
        for name, weight in weights.items()
        if not torch.stack(weight.detach().aminmax()).isfinite().all()
    ]
    if broken:
        raise ValueError(f"the weights hold NaN or infinity, in {_some(broken)}")


def _check_layout(architecture: Architecture, weights: Mapping[str, Tensor]) -> None:
    expected = {name: weight.shape for name, weight in skeleton(architecture).named_parameters()}
    faults = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected],
        "wrong shape": [
            f"{name} {list(weights[name].shape)} for {list(shape)}"
            for name, shape in expected.items()
            if name in weights and weights[name].shape != shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {_some(names)}" for kind, names in faults.items() if names)
        raise ValueError(f"the weights do not fit {architecture}: {found}")


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + rest if names else "none"
