"""What a live module's weights and attributes say about it: ours, the official one, or a fork."""

from contextlib import suppress
from dataclasses import replace

from torch import nn

from ncsn_fast.models.architecture import ACTIVATIONS, Architecture
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.model import ScoreNetwork, convolutions
from ncsn_fast.models.recognise import recognise


class Wrapper(nn.Module):
    """A module that computes what `.module` does."""

    module: nn.Module


def unwrap(module: nn.Module) -> nn.Module:
    """The network inside DataParallel, DDP, `torch.compile` and `accelerate`."""
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | Wrapper):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def looks_like_ncsn(model: object) -> bool:
    """Whether it is NCSN, NCSNv2 or a fork, and so is called as `score(x, labels)`."""
    return isinstance(model, nn.Module) and hasattr(unwrap(model), "begin_conv")


def input_transform(module: nn.Module) -> str | None:
    if getattr(module, "rescaled", False):
        return "rescaled"
    return "logit" if getattr(module, "logit_transform", False) else None


def nominal_architecture(module: nn.Module) -> Architecture:
    """The architecture that the module is named after. Its `forward` may compute something else."""
    found = recognise(dict(module.named_parameters()))
    layers = convolutions(module).items()
    kinds: dict[type, str] = {type(make_activation(name)): name for name in ACTIVATIONS}
    return replace(
        found,
        activation=kinds.get(type(getattr(module, "act", None)), found.activation),
        input_transform=input_transform(module),
        divide_by_sigma=getattr(module, "divide_by_sigma", found.divide_by_sigma),
        circular_convs=frozenset(name for name, conv in layers if conv.padding_mode == "circular"),
        input_range=module.input_range if isinstance(module, ScoreNetwork) else (0, 1),
    )


def architecture_if_any(module: nn.Module) -> Architecture | None:
    """As `nominal_architecture`, or None if the weights fit none."""
    with suppress(ValueError):
        return nominal_architecture(module) if looks_like_ncsn(module) else None
    return None
