"""Read the architecture off a live module: ours, the official one, or a fork of it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ncsn_fast.models.architecture import ACTIVATIONS, Architecture
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.model import ScoreNetwork, before_scaling, convolutions
from ncsn_fast.models.recognise import check_finite, recognise

PROBE_NOISE = (30, 1, 0)  # a chain's states pass through all of these sizes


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
    """Whether to probe it. Anything else is some other score function."""
    return isinstance(model, nn.Module) and hasattr(unwrap(model), "begin_conv")


def input_transform(module: nn.Module) -> str | None:
    if getattr(module, "rescaled", False):
        return "rescaled"
    return "logit" if getattr(module, "logit_transform", False) else None


def read_architecture(module: nn.Module) -> Architecture:
    """The architecture that computes what `module` does, or an error that says why none does."""
    weights = dict(module.named_parameters())
    architecture = replace(
        recognise(weights),
        activation=_read_activation(module),
        input_transform=input_transform(module),
        circular_convs=_read_padding(module),
        input_range=module.input_range if isinstance(module, ScoreNetwork) else (0, 1),
    )
    check_finite(weights)
    with torch.no_grad():
        return _probe(module, architecture)


def check_odd_size(
    module: nn.Module, architecture: Architecture, leftover: tuple[int, int]
) -> None:
    """Refuse a fork that halves odd sizes in another way than by rounding down, as we do."""
    try:
        with torch.no_grad():
            _probe(module, architecture, leftover)
    except ValueError as error:
        if error.__cause__ is None:  # else the module fails at this size, as the official one does
            raise ValueError(f"at a size that does not halve evenly, {error}") from None


def _read_activation(module: nn.Module) -> str:
    act = getattr(module, "act", None)
    if act is None:
        return "elu"
    points = torch.linspace(-8, 8, 33)
    for name in ACTIVATIONS:
        if torch.allclose(act(points.clone()), make_activation(name)(points), atol=1e-6):
            return name
    raise ValueError(f"the module's activation {act} is none of {', '.join(ACTIVATIONS)}")


def _read_padding(module: nn.Module) -> frozenset[str]:
    modes = {name: conv.padding_mode for name, conv in convolutions(module).items()}
    for name, mode in modes.items():
        if mode not in ("zeros", "circular"):
            raise ValueError(f"{name} has {mode!r} padding; only zeros and circular are supported")
    return frozenset(name for name, mode in modes.items() if mode == "circular")


def _probe(
    module: nn.Module, architecture: Architecture, leftover: tuple[int, int] = (0, 0)
) -> Architecture:
    """Run the module beside our network, to see if it divides by sigma and that they agree."""
    weight = next(module.parameters())
    device, tolerance = weight.device, _tolerance(weight)
    weights = {name: weight.float() for name, weight in module.named_parameters()}
    sigmas = getattr(module, "sigmas", None)
    levels = architecture.norm_levels or (1 if sigmas is None else len(sigmas))
    labels = torch.linspace(0, levels - 1, len(PROBE_NOISE), device=device).round().long()
    # Wide enough at the coarsest stage for the outer taps of dilation 4 to land inside.
    height, width = (5 * architecture.shrinkage + extra for extra in leftover)
    generator, shape = torch.Generator().manual_seed(0), (architecture.channels, height, width)
    draw = partial(torch.rand, shape, generator=generator, device="cpu")
    x = torch.stack([draw() + noise * (2 * draw() - 1) for noise in PROBE_NOISE])
    x = (architecture.input_range[0] + architecture.unit * x).to(weight)

    undivided = replace(architecture, divide_by_sigma=False)
    with torch.autocast(device.type, enabled=False):
        ours = before_scaling(architecture, weights, x.float(), labels)
        try:
            theirs = module(x.clone(), labels)
        except Exception as error:
            raise ValueError(
                f"the module fails on a probe of shape {list(x.shape)}, "
                f"so it cannot be shown to be NCSN or NCSNv2: {error}"
            ) from error
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        raise ValueError("the module does not return one tensor of its input's shape")

    if weight.itemsize < 4 and not theirs.isfinite().all():
        raise ValueError(f"the module overflows {weight.dtype} on a probe: call .float() on it")
    theirs = theirs.float()
    candidates = {undivided: ours / architecture.unit}
    if sigmas is not None:
        divided = ours / torch.as_tensor(sigmas).to(ours)[labels].view(-1, 1, 1, 1)
        candidates[replace(architecture, divide_by_sigma=True)] = divided
    errors = {candidate: _error(theirs, score) for candidate, score in candidates.items()}
    # Where the probed sigmas are 1 the two tie, and the family's own way wins.
    best = min(errors, key=lambda candidate: (errors[candidate], candidate != architecture))
    if errors[best] < tolerance:
        return best
    cause = _likely_cause(theirs, list(candidates.values()), tolerance)
    raise ValueError(
        f"the module is not the network that its weights and attributes describe: on a probe it is "
        f"{errors[best]:.2%} off. {cause}"
    )


def _tolerance(weight: Tensor) -> float:
    """Well above the module's own rounding, and well below the 16% or more of a wrong guess."""
    if weight.dtype.itemsize < 4:
        return 8e-2
    return 1e-3 if weight.is_cpu else 2e-2  # a GPU's convolutions may be in TF32


def _error(theirs: Tensor, ours: Tensor) -> float:
    difference = (theirs - ours).flatten(1).norm(dim=1)
    return (difference / ours.flatten(1).norm(dim=1).clamp_min(1e-30)).max().item()


def _likely_cause(theirs: Tensor, scores: list[Tensor], tolerance: float) -> str:
    for squash in (torch.sigmoid, torch.tanh):
        if any(_error(theirs, squash(score)) < tolerance for score in scores):
            return f"It puts a {squash.__name__} on its output, which is not supported."
    if (
        torch.cosine_similarity(theirs.flatten(1), scores[0].flatten(1)).abs() > 1 - tolerance**2
    ).all():
        return "It scales its output by something other than 1 / .sigmas[labels]."
    return "Its forward, a block or a hook computes something that the official code does not."
