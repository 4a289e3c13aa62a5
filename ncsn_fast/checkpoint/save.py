"""`save`: a model as our one-file format, or in the official layout."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ncsn_fast.checkpoint.config import is_config, read_config
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.infer import apply_config, apply_published, describe
from ncsn_fast.checkpoint.native import is_safetensors, read_safetensors, write_native
from ncsn_fast.checkpoint.official import write_official
from ncsn_fast.checkpoint.score_sde import write_score_sde
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.equivalence import read_architecture
from ncsn_fast.models.live import nominal_architecture, unwrap
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.models.settings import as_ladder
from ncsn_fast.models.sigma_network import SigmaNetwork


def save(model: nn.Module, path: str | Path) -> None:
    """Save a model's weights, noise levels and sampling settings.

    Args:
        model: A result of `load`, `train` or `accelerate`, or an NCSN or NCSNv2 module.
        path: The file, which is replaced atomically. A name that ends in `.pth` or `.pt` gets the
            official layout, with a `config.yml` beside it for NCSN and NCSNv2. Any other gets one
            safetensors file.
    """
    module, path = unwrap(model), Path(path).expanduser()
    if path.is_file() and is_safetensors(path) and "training" in (read_safetensors(path)[1] or {}):
        raise FileExistsError(f"{path} holds a training run's state: save under another name")
    is_official = path.suffix in (".pth", ".pt")
    description = describe_exactly(module)
    description.sampling.check()
    write = write_score_sde if isinstance(module, SigmaNetwork) else write_official
    (write if is_official else write_native)(path, description, stored_weights(module))


def stored_weights(module: nn.Module) -> dict[str, Tensor]:
    return module.weights() if isinstance(module, SigmaNetwork) else dict(module.named_parameters())


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, weight in sorted(stored_weights(module).items(), key=lambda item: item[0]):
        digest.update(weight.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def describe_exactly(module: nn.Module) -> Description[Any]:
    """Describe the module, and raise an error if it computes anything but the network described."""
    if isinstance(module, SigmaNetwork):
        ladder = as_ladder(module.sigmas)
        return Description(module.architecture, ladder, module.sampling, module.origins)
    named = nominal_architecture(module)
    shape = (named and describe_module(module, named).sampling.shape) or (0, 0, 0)
    return describe_module(module, read_architecture(module, shape[-2:]))


def describe_module(module: nn.Module, architecture: Architecture) -> Description[Architecture]:
    """Describe the module, taking `architecture` on trust.

    Our own model carries its settings. An official module's come from its config and its noise
    levels.
    """
    sigmas = getattr(module, "sigmas", None)
    if isinstance(module, ScoreNetwork):
        ladder = None if sigmas is None else as_ladder(sigmas)
        return Description(architecture, ladder, module.sampling, module.origins)
    description = describe(architecture, sigmas)
    config, name = getattr(module, "config", None), "the module's config"
    if is_config(config):
        apply_config(description, read_config(config, name), name)
        description.architecture = architecture  # the module's attributes outrank its config
    apply_published(description)
    return description
