"""`accelerate`: the fused engine behind the interface of the module that it replaces."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from ncsn_fast.backends.choice import choose, resolve_device
from ncsn_fast.checkpoint.weights import without_prefixes
from ncsn_fast.models.live import unwrap
from ncsn_fast.runtime.engine import adopt, engines_of
from ncsn_fast.runtime.evaluator import evaluate_network, is_capturing
from ncsn_fast.runtime.follower import Follower
from ncsn_fast.runtime.gradients import WithGradients

# Attributes that are the module's own, to read and to assign.
SHARED = ("sigmas", "logit_transform", "rescaled", "divide_by_sigma", "config", "sampling")


class Accelerated(nn.Module):
    """`score(x, labels)` as `module` computes it, with the weights and sigmas that it has now."""

    def __init__(self, module: nn.Module, precision: str | None, backend: str | None) -> None:
        super().__init__()
        self.module = module
        self.precision: str | None = precision
        self.backend: str | None = backend
        self.training = module.training
        adopt(module)  # refuses another function now, and `choose` a bad option
        choose(resolve_device(None, backend), backend, precision)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name) if name in SHARED else super().__getattr__(name)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """With or without the "module." that our `state_dict` puts on each key."""
        return self.module.load_state_dict(without_prefixes(state_dict), *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sigmas":
            held = getattr(self.module, "sigmas", None)
            like = held if isinstance(held, Tensor) else next(self.module.parameters())
            self.module.sigmas = torch.as_tensor(value, dtype=torch.float32, device=like.device)
            return
        if name in SHARED:
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)
        # DataParallel's replicas hold no parameters, so they go on following the original module.
        if name in (*SHARED, "module") and not getattr(self, "_is_replica", False):
            self._follower = Follower(self.module)

    def forward(self, x: Tensor, labels: Tensor | int) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._score)(x, labels)  # type: ignore[no-any-return]
        return self._score(x, labels)

    def _score(self, x: Tensor, labels: Tensor | int) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point():
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be a real floating-point tensor [N, C, H, W], not {found}")
        if _needs_plain_pytorch(x):
            return self.module(x, torch.as_tensor(labels, device=x.device).expand(len(x)))  # type: ignore[no-any-return]
        engine = self._follower.engine(x.device, self.backend, self.precision)
        architecture = engine.architecture
        sigmas = torch.as_tensor(engine.module.sigmas) if architecture.divide_by_sigma else None
        levels = architecture.norm_levels or (None if sigmas is None else len(sigmas))
        labels = _checked_labels(0 if levels is None else labels, x, levels or 1)
        if sigmas is not None and sigmas.device != x.device and is_capturing(x):
            raise RuntimeError(f"move the module to {x.device} before capturing a CUDA graph")

        if torch.is_grad_enabled():
            output = WithGradients.apply(engine, x.clone(), labels, *engine.current_parameters())
        else:
            output = evaluate_network(engine, x, labels)
        if sigmas is None:
            return output
        return output / sigmas.to(x.device, torch.float32)[labels].view(-1, 1, 1, 1)


def accelerate(
    model: nn.Module, *, precision: str | None = None, backend: str | None = None
) -> Accelerated:
    """A fast `score(x, labels)` for your own loop, from our model or a live official module.

    The module is compared with our network on a probe, and refused if they differ. Each call runs
    on the device of its `x`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, not {type(model).__name__}; see `load`")
    if isinstance(model, Accelerated):
        precision, backend = precision or model.precision, backend or model.backend
        model = model.module
    return Accelerated(unwrap(model), precision, backend)


def fallback_counts(model: nn.Module) -> dict[str, int]:
    """How many image-evaluations of this model ran in a wider precision than the chosen one.

    The result is such as `{"fp32": 200}`, and is empty if all went as chosen. It covers every call
    of `sample` and `accelerate` since the model's layers last changed.
    """
    module = unwrap(model)
    engines = engines_of(module.module if isinstance(module, Accelerated) else module)
    return dict(sum((engine.fallback_counts for engine in engines), Counter[str]()))


def _needs_plain_pytorch(x: Tensor) -> bool:
    """`torch.func` and forward-mode derivatives have to see every operation."""
    return torch._C._are_functorch_transforms_active() or unpack_dual(x).tangent is not None


def _checked_labels(given: Tensor | int, x: Tensor, levels: int) -> Tensor:
    """int64 [N] or [1], on x's device."""
    labels = torch.as_tensor(given).reshape(-1)
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"labels are integer indices into sigmas, not {labels.dtype}")
    if len(labels) not in (1, len(x)):
        raise ValueError(f"{len(labels)} labels for {len(x)} images: give one, or one an image")
    if is_capturing(labels):
        return labels.long().clamp(0, levels - 1)  # a capture cannot read them, nor raise
    values = labels.tolist()
    if values and not 0 <= min(values) <= max(values) < levels:
        raise ValueError(
            f"labels must be in 0..{levels - 1}, and span {min(values)}..{max(values)}"
        )
    if labels.is_cpu and len(values) == 1:  # a fill can be captured, where a copy cannot
        return torch.full((1,), values[0], device=x.device)
    return labels.to(x.device, torch.int64)
