"""Tell the architecture from the names and shapes of the weights."""

from collections.abc import Collection, Mapping

from torch import Tensor

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import skeleton
from ncsn_fast.models.weight_checks import check_layout, some_of

# Parts of keys that only other families of networks have, and what the error then calls them.
OTHER_FAMILIES = {
    "down_blocks.": "a network from diffusers, so name its pipeline's folder",
    "temb.": "a DDPM U-Net",
    "time_embed": "a DDPM U-Net",
    "time_mlp": "a DDPM U-Net",
}


def recognise(weights: Mapping[str, Tensor]) -> Architecture:
    """Return the NCSN or NCSNv2 architecture that has exactly these weights, or raise an error.

    Options that the weights do not show, such as the activation, get their official values.
    """
    first = weights.get("begin_conv.weight")
    if first is None:
        families = (name for key in weights for part, name in OTHER_FAMILIES.items() if part in key)
        family = next(families, None)
        found = f"they look like {family}" if family else f"their keys are {some_of(list(weights))}"
        raise ValueError(f"these are not NCSN, NCSNv2 or NCSN++ weights: {found}")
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
    check_layout(dict(skeleton(architecture).named_parameters()), weights, str(architecture))
    return architecture


def architecture_with(
    channels: int, width: int, layers: Collection[str], embedding: Tensor | None
) -> Architecture:
    """Infer the depth and the kind of norm, and return the architecture.

    `layers` are the names of the top-level modules. `embedding` is the last norm's table of weights
    for each noise level, which only NCSN has.
    """
    return Architecture(
        channels=channels,
        width=width,
        depth="deepest" if "res31" in layers else "deeper" if "res5" in layers else "base",
        norm_levels=None if embedding is None else len(embedding),
        norm_keeps_means=embedding is None or embedding.shape[-1] != 2 * width,
        divide_by_sigma=embedding is None,
    )
