"""The part of `load` that builds a `SigmaNetwork`, from each kind of file that holds one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ncsn_fast.arguments import positive_number, refuse_options
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.diffusers_folder import describe_pipeline, read_unet_weights
from ncsn_fast.checkpoint.native import describe_sigma_network, group
from ncsn_fast.checkpoint.score_sde import describe_ncsnpp
from ncsn_fast.checkpoint.weights import Weights, WeightSet, split_off_sigmas
from ncsn_fast.models.own_network import OwnArchitecture
from ncsn_fast.models.settings import Ladder, as_ladder, as_shape
from ncsn_fast.models.sigma_network import SigmaNetwork
from ncsn_fast.models.weight_checks import check_finite


class Given(NamedTuple):
    """The options of `load` that apply to a `SigmaNetwork`."""

    shape: Sequence[int] | None
    sigmas: Ladder | None
    snr: float | None
    module: nn.Module | None


def load_pipeline(folder: Path, given: Given) -> SigmaNetwork:
    description, (weights, path) = describe_pipeline(folder), read_unet_weights(folder)
    return _build(description, weights, f"from {path.name}", given)


def load_score_sde(chosen: WeightSet, path: Path, sde: str | None, given: Given) -> SigmaNetwork:
    sigmas, weights = split_off_sigmas(chosen.weights)
    return _build(describe_ncsnpp(weights, sigmas, sde), weights, chosen.origin(path), given)


def load_native(
    tensors: Mapping[str, Tensor],
    header: Mapping[str, Any],
    path: Path,
    ema: bool | None,
    given: Given,
) -> SigmaNetwork:
    (sigmas, raw), average = split_off_sigmas(group(tensors)), group(tensors, "ema")
    if ema and not average:
        raise ValueError(f"ema=True, but {path} holds one set of weights only")
    is_average = bool(average) and ema is not False
    chosen = WeightSet("", average if is_average else raw, is_average)
    description = describe_sigma_network(header, sigmas, path)
    return _build(description, chosen.weights, chosen.origin(path), given)


def _build(description: Description, weights: Weights, origin: str, given: Given) -> SigmaNetwork:
    """Apply the caller's options to the description, check it, and build the network."""
    architecture = description.architecture
    if given.sigmas is not None:
        if description.sigmas is not None:
            raise ValueError(
                "this file's noise levels cannot be replaced; in Python, `sample` takes others"
            )
        description.set("given", sigmas=given.sigmas)
    if description.sigmas is None:
        raise ValueError("the weights do not give the noise levels: pass sigmas=")
    if given.shape is not None:
        description.set("given", shape=as_shape(given.shape, architecture.channels))
    if given.snr is not None:
        description.set("given", snr=positive_number("snr", given.snr))
    description.sampling.check()
    if description.sampling.shape:
        architecture.check_shape(description.sampling.shape)
    check_finite(weights)

    parts = weights, as_ladder(description.sigmas), description.sampling
    model: SigmaNetwork
    if isinstance(architecture, OwnArchitecture) and given.module is not None:
        model = architecture.around(given.module, *parts)
    else:
        refuse_options(str(architecture), module=given.module)
        model = architecture.assemble(*parts)
    model.origins = description.origins | {"weights": origin}
    return model
