"""Reads what a module's layers and attributes say about it, without running it.

The module may be our network, the official one, or a fork of that.
"""

from dataclasses import replace

from torch import nn

from ncsn_fast.models.architecture import ACTIVATIONS, Architecture
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.model import ScoreNetwork, convolutions
from ncsn_fast.models.recognise import architecture_with


class Wrapper(nn.Module):
    """The base class of modules that compute the same as the `.module` that they wrap."""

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


def nominal_architecture(module: nn.Module) -> Architecture | None:
    """Guess a module's architecture from its layers' names and sizes and from its attributes.

    Returns None if it lacks NCSN's first and last convolutions. The guess is not checked: the
    module may have other layers too, and its `forward` may compute something else.
    """
    first, last = (getattr(module, name, None) for name in ("begin_conv", "end_conv"))
    if (
        not isinstance(first, nn.Conv2d)
        or not isinstance(last, nn.Conv2d)
        or first.out_channels < 2
    ):
        return None
    embedding = getattr(getattr(module, "normalizer", None), "embed", None)
    found = architecture_with(
        last.out_channels, first.out_channels, module._modules, getattr(embedding, "weight", None)
    )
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
