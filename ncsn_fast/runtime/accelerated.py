"""`accelerate`: the fused kernels behind the interface of the module that it replaces."""

from collections import Counter
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from ncsn_fast.arguments import check_flags
from ncsn_fast.backends.choice import choose, default_precision, resolve_device
from ncsn_fast.checkpoint.weights import without_prefixes
from ncsn_fast.models.live import Wrapper, unwrap
from ncsn_fast.runtime.compiled import CompiledModule, running_on
from ncsn_fast.runtime.evaluation import evaluate_network, is_capturing
from ncsn_fast.runtime.gradients import WithGradients
from ncsn_fast.runtime.registry import compiled_forms, inspect_module

# These reach the module even if it does not have them yet.
SETTINGS = ("sigmas", "logit_transform", "rescaled", "divide_by_sigma", "config", "sampling")
SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


class _Lookups:
    """What an `Accelerated` has looked up, by device, precision and size. A copy starts empty."""

    def __init__(self) -> None:
        self.choose = cache(choose)
        self.frozen: dict[tuple[torch.device, str, torch.Size], CompiledModule] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Lookups, ()


class Accelerated(Wrapper):
    """`score(x, y)` as `module` computes it. It shares the module's weights and attributes."""

    precision: str | None
    backend: str | None
    frozen: bool
    _lookups: _Lookups

    def __init__(
        self, module: nn.Module, precision: str | None, backend: str | None, frozen: bool
    ) -> None:
        super().__init__()
        vars(self).update(precision=precision, backend=backend, frozen=frozen)
        self.module = module
        inspect_module(module)  # refuses another function now, and `choose` a bad option
        choose(resolve_device(None, backend), backend, precision)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "module" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module":
            shared = {table: vars(value)[table] for table in SHARED_TABLES}
            vars(self).update(shared, module=value, training=value.training, _lookups=_Lookups())
        elif not self._is_the_modules(name):
            super().__setattr__(name, value)
        elif name == "sigmas":
            held = getattr(self.module, "sigmas", None)
            like = held if isinstance(held, Tensor) else next(self.module.parameters())
            self.module.sigmas = torch.as_tensor(value, dtype=torch.float32, device=like.device)
        else:
            setattr(self.module, name, value)

    def _is_the_modules(self, name: str) -> bool:
        # DataParallel fills each replica with tensors of its own.
        if "module" not in vars(self) or "_is_replica" in vars(self) or name.startswith("_"):
            return False
        is_own = name in vars(self) or hasattr(type(self), name)
        return not is_own and (name in SETTINGS or hasattr(self.module, name))

    def train(self, mode: bool = True) -> Self:
        self.training = self.module.train(mode).training
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Takes keys with or without the "module." that DataParallel puts before them."""
        own = [key for key in state_dict if key.startswith(prefix)]
        bare = without_prefixes({key.removeprefix(prefix): state_dict.pop(key) for key in own})
        state_dict.update({prefix + name: value for name, value in bare.items()})
        self.module._load_from_state_dict(state_dict, prefix, *rest)

    def __repr__(self) -> str:
        choices = [compiled.choice for compiled in compiled_forms(self.module)]
        default = choose(resolve_device(None, self.backend), self.backend, self.precision)
        lines = [str(inspect_module(self.module).architecture), *map(str, choices or [default])]
        lines += [
            f"{count:,} fall-backs on {name}" for name, count in fallback_counts(self).items()
        ]
        return "\n  ".join(["Accelerated" + ", frozen" * self.frozen, *lines])

    def forward(
        self, x: Tensor, y: Tensor | int | None = None, *, labels: Tensor | int | None = None
    ) -> Tensor:
        """The labels may be named `y`, as in the official networks, or `labels`."""
        given = labels if y is None else y
        if given is None:
            raise TypeError(
                "the score needs the labels of the noise levels, as its second argument"
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._score)(x, given)  # type: ignore[no-any-return]
        return self._score(x, given)

    def _score(self, x: Tensor, labels: Tensor | int) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point():
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be a real floating-point tensor [N, C, H, W], not {found}")
        if _needs_plain_pytorch(x):
            return self.module(x, torch.as_tensor(labels, device=x.device).expand(len(x)))  # type: ignore[no-any-return]
        compiled = self._compiled(x)
        architecture = compiled.architecture
        sigmas = torch.as_tensor(self.module.sigmas) if architecture.divide_by_sigma else None
        levels = architecture.norm_levels or (None if sigmas is None else len(sigmas))
        labels = _checked_labels(0 if levels is None else labels, x, levels or 1)
        if is_capturing(x) and next(iter(compiled.weights.values())).device != x.device:
            raise RuntimeError(f"move the module to {x.device} before capturing a CUDA graph")

        if torch.is_grad_enabled():
            weights = compiled.weights.values()
            output = WithGradients.apply(compiled, self.frozen, x.clone(), labels, *weights)
        else:
            output = evaluate_network(compiled, x, labels, self.frozen)
        if sigmas is None:
            return output if architecture.unit == 1 else output / architecture.unit
        return output / sigmas.to(x.device, torch.float32)[labels].view(-1, 1, 1, 1)

    def _compiled(self, x: Tensor) -> CompiledModule:
        precision = self.precision or default_precision(x.device)
        key = x.device, precision, x.shape[2:]
        if self.frozen and (compiled := self._lookups.frozen.get(key)):
            return compiled
        known = inspect_module(self.module, may_run=not is_capturing(x))
        compiled = known.compiled_for(
            self._lookups.choose(x.device, self.backend, precision), x.shape[2:]
        )
        if self.frozen and not is_capturing(x):  # the promise begins with the first call
            with running_on(compiled.choice):
                compiled.refresh()
            self._lookups.frozen[key] = compiled
        return compiled


def accelerate(
    model: nn.Module,
    *,
    precision: str | None = None,
    backend: str | None = None,
    frozen: bool = False,
) -> Accelerated:
    """A fast `score(x, labels)` for your own loop, from our model or a live official module.

    The module is compared with our network on a probe, and refused if they differ. Each call runs
    on the device of its `x`, and first looks for changes to the module. `frozen=True` is your
    promise that there are none after the first call, and skips that check.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, not {type(model).__name__}; see `load`")
    check_flags(frozen=frozen)
    if isinstance(model, Accelerated):
        precision, backend = precision or model.precision, backend or model.backend
    return Accelerated(unwrap(model), precision, backend, frozen)


def fallback_counts(model: nn.Module) -> dict[str, int]:
    """How many image-evaluations of this model ran in a wider precision than the chosen one.

    The result is such as `{"fp32": 200}`, and is empty if all went as chosen. It covers every call
    of `sample` and `accelerate` since the model's architecture last changed.
    """
    counts = (compiled.fallback_counts for compiled in compiled_forms(unwrap(model)))
    return dict(sum(counts, Counter[str]()))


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
