"""`accelerate`: the fused kernels behind the interface of the module that it replaces."""

import copy
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ncsn_fast.arguments import check_flags
from ncsn_fast.backends.choice import Choice, choose, default_precision, resolve_device
from ncsn_fast.checkpoint.weights import without_prefixes
from ncsn_fast.compiler.summary import fused_share
from ncsn_fast.models.live import Wrapper, looks_like_ncsn, nominal_architecture, unwrap
from ncsn_fast.names import BackendName, Precision
from ncsn_fast.recording.call import Call
from ncsn_fast.recording.record import is_recording
from ncsn_fast.runtime.compiled import running_on
from ncsn_fast.runtime.evaluation import is_capturing, run_plan
from ncsn_fast.runtime.gradients import DifferentiableCall, WithGradients
from ncsn_fast.runtime.ncsn_call import with_labels_in_range, with_tensor_labels
from ncsn_fast.runtime.registry import (
    CHANGES_TOO_OFTEN,
    MOST_RECORDINGS,
    CompiledCall,
    compiled_forms,
    known_module,
)

HIDES_GRADIENTS = "it has its own way with gradients, such as checkpoints, hooks or `no_grad`"
# Assignments to these attributes go to the wrapped module, even if it does not have them yet.
SETTINGS = ("sigmas", "logit_transform", "rescaled", "divide_by_sigma", "config", "sampling")
SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


class _Lookups:
    """An `Accelerated`'s caches, and a record of how its last call ran. A copy starts empty."""

    def __init__(self) -> None:
        self.choose = cache(choose)
        self.frozen: dict[Hashable, CompiledCall] = {}  # by signature and precision
        self.last: CompiledCall | str = "it has not been called yet"  # or why it was not compiled

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Lookups, ()


class Accelerated(Wrapper):
    """The result of `accelerate`. It shares the weights and attributes of the module that it wraps.

    Print it to see the back end, the precision, and how much of the arithmetic is fused.

    Attributes:
        module: The wrapped module.
        precision: As given to `accelerate`.
        backend: As given to `accelerate`.
        frozen: As given to `accelerate`.
    """

    precision: Precision | None
    backend: BackendName | None
    frozen: bool
    _lookups: _Lookups

    def __init__(
        self,
        module: nn.Module,
        precision: Precision | None,
        backend: BackendName | None,
        frozen: bool,
    ) -> None:
        super().__init__()
        vars(self).update(precision=precision, backend=backend, frozen=frozen)
        self.module = module
        choose(resolve_device(None, backend), backend, precision)  # refuses a bad option now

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
        elif name == "sigmas" and looks_like_ncsn(self.module):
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
        """Load the weights, with or without the "module." that DataParallel puts before keys."""
        is_ambiguous = "module" in self._modules  # the name of one of its own layers
        own = [key for key in state_dict if key.startswith(prefix) and not is_ambiguous]
        bare = without_prefixes({key.removeprefix(prefix): state_dict.pop(key) for key in own})
        state_dict.update({prefix + name: value for name, value in bare.items()})
        self.module._load_from_state_dict(state_dict, prefix, *rest)

    def _save_to_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        self.module._save_to_state_dict(*args)

    def __repr__(self) -> str:
        choices = [compiled.choice for compiled in compiled_forms(self.module)]
        default = choose(resolve_device(None, self.backend), self.backend, self.precision)
        last, title = self._lookups.last, f"Accelerated {type(self.module).__name__}"
        lines = [title + ", frozen" * self.frozen, *map(str, choices or [default])]
        lines.append(
            f"nothing is fused, as {last}" if isinstance(last, str) else fused_share(last.plans[0])
        )
        lines += [
            f"{count:,} fall-backs on {name}" for name, count in fallback_counts(self).items()
        ]
        return "\n  ".join(lines)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Accelerated.forward)(self, *args, **kwargs)
        labelled = with_tensor_labels(args, kwargs) if looks_like_ncsn(self.module) else None
        args, kwargs = (labelled, {}) if labelled else (args, kwargs)
        if is_recording():  # as a part of another accelerated module
            return self.module(*args, **kwargs)
        return self._call(args, kwargs, labelled=bool(labelled))

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], labelled: bool) -> Any:
        """Run the call on the fused kernels if possible, and else in plain PyTorch.

        `labelled` says that the arguments are those of NCSN's `score(x, labels)`.
        """
        if _sees_every_operation():
            return self._as_plain_pytorch(args, kwargs)
        call = Call((args[0].float(), args[1]) if labelled else args, kwargs, in_float32=labelled)
        choice = self._lookups.choose(
            call.device, self.backend, self.precision or default_precision(call.device)
        )
        if is_capturing(call.device) and any(
            w.device != call.device for w in self.module.parameters()
        ):
            raise RuntimeError(f"move the module to {call.device} before capturing a CUDA graph")
        found = self._compiled_call(call, choice)
        graph, plan = found and found.recording.graph, found and found.plan
        if not (found and graph and plan):
            reason = (found.recording.refusal if found else CHANGES_TOO_OFTEN) or ""
            is_lasting = (
                not (found and found.recording.may_pass_later) or self._lookups.last == reason
            )
            self._lookups.last = reason or "it has no convolution that the kernels compute"
            return self._as_plain_pytorch(args, kwargs, reason if is_lasting else "")

        inputs = with_labels_in_range(plan, found.recording.inputs(call), not labelled)
        compiled = known_module(self.module).compiled_for(choice)
        self._lookups.last = found
        weights = [weight.tensor for weight in graph.weights] if call.has_gradients else []
        if not call.has_gradients or not any(t.requires_grad for t in (*inputs, *weights)):
            return graph.result_from(run_plan(compiled, plan, inputs, self.frozen))
        if graph.hides_gradients:
            self._lookups.last = HIDES_GRADIENTS
            return self._as_plain_pytorch(args, kwargs, HIDES_GRADIENTS)
        copies = [tensor.clone() for tensor in inputs]  # the caller may go on to change them
        differentiable = DifferentiableCall(found, graph, plan, compiled, self.frozen)
        return graph.result_from(WithGradients.apply(differentiable, *copies, *weights))

    def _compiled_call(self, call: Call, choice: Choice) -> CompiledCall | None:
        """Find the recording and plan for this call, or make them.

        Returns None if the module changes too often to be recorded again now.
        """
        key = (call.signature(), choice) if self.frozen else None
        if (found := self._lookups.frozen.get(key)) and found.recording.serves(call):
            return found
        known = known_module(self.module)
        if (found := known.current(self.module, call)) is None:
            if is_capturing(call.device):
                raise RuntimeError(
                    "call the score once with this shape before capturing a CUDA graph, and again "
                    "if the module has changed"
                )
            found = known.record(self.module, call, False) if known.can_afford(call) else None
        if key and found and found.plan and not is_capturing(call.device):
            with running_on(choice):  # a frozen model's weights are packed at its first call
                (compiled := known.compiled_for(choice)).follow(found.plan)
                compiled.refresh()
            self._lookups.frozen = dict(
                [*self._lookups.frozen.items(), (key, found)][-MOST_RECORDINGS:]
            )
        return found

    def _as_plain_pytorch(
        self, args: Sequence[Any], kwargs: dict[str, Any], reason: str = ""
    ) -> Any:
        """Call the wrapped module itself. If that succeeds, warn of `reason` if there is one."""
        module = self.module
        if "_is_replica" in vars(self):  # DataParallel has put copies of the weights here
            module = copy.copy(module)
            is_copied = lambda name, value: name in SHARED_TABLES or isinstance(value, Tensor)  # noqa: E731
            vars(module).update({n: v for n, v in vars(self).items() if is_copied(n, v)})
        try:
            result = module(*args, **kwargs)
        except RuntimeError:
            _check_shape(module, args)
            raise
        if reason:
            known_module(self.module).warn_of_plain_pytorch(reason)
        return result


def accelerate(
    model: nn.Module,
    *,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    frozen: bool = False,
) -> Accelerated:
    """Wrap a module so that it runs faster, for use in your own loop.

    The first call with each shape of arguments records the operations of the model's `forward`.
    Layers that our kernels know are fused, and the rest run in PyTorch. Each call runs on the
    device of its largest argument, and sees any change to the model.

    Args:
        model: Any module.
        precision: As for `sample`.
        backend: As for `sample`.
        frozen: Your promise that the model will not change after the first call, which saves the
            time that it takes to check.

    Returns:
        A module that takes `model`'s own arguments, and returns what it returns.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, not {type(model).__name__}; see `load`")
    check_flags(frozen=frozen)
    if isinstance(model, Accelerated):
        precision, backend = precision or model.precision, backend or model.backend
    return Accelerated(unwrap(model), precision, backend, frozen)


def fallback_counts(model: nn.Module) -> dict[str, int]:
    """Count the work that ran in a wider precision, because the chosen one could not hold it.

    Args:
        model: The model that `sample` or `accelerate` was given.

    Returns:
        The number of image-evaluations in each wider precision, such as `{"fp32": 200}`, over all
        calls. It is empty if all went as chosen.
    """
    counts = (compiled.fallback_counts for compiled in compiled_forms(unwrap(model)))
    return dict(sum(counts, Counter[str]()))


def _sees_every_operation() -> bool:
    """Whether `torch.func`, forward-mode derivatives or `torch.jit.trace` are at work."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transformed or torch.jit.is_tracing()


def _check_shape(module: nn.Module, args: Sequence[Any]) -> None:
    """Raise a clear error for a wrong image shape, in place of that of the layer that failed."""
    architecture = nominal_architecture(module)
    if architecture and args and isinstance(args[0], Tensor):
        architecture.check_shape(args[0].shape[1:])
