"""`accelerate`: the fused engine behind the interface of the module that it replaces."""

from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.backends.choice import choose, default_precision, resolve_device
from ncsn_fast.dropin.evaluator import evaluate_network
from ncsn_fast.dropin.gradients import WithGradients
from ncsn_fast.engine.engine import Engine, adopt
from ncsn_fast.network.live import input_transform, unwrap


class Accelerated(nn.Module):
    """`score(x, labels)` as `module` computes it, with the weights and sigmas that it has now."""

    def __init__(self, module: nn.Module, precision: str | None, backend: str | None) -> None:
        super().__init__()
        self.module = module
        self.precision: str | None = precision
        self.backend: str | None = backend
        self.training = module.training
        self._adopt()
        choose(resolve_device(None, backend), backend, precision)  # refuses a bad option now

    def _adopt(self) -> None:
        self._architecture = adopt(self.module).architecture
        self._engines: dict[tuple[torch.device, str], Engine] = {}

    @property
    def sigmas(self) -> Any:
        return self.module.sigmas

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "sigmas":
            super().__setattr__(name, value)
        elif isinstance(held := getattr(self.module, "sigmas", None), Tensor):
            self.module.sigmas = torch.as_tensor(value, dtype=held.dtype, device=held.device)
        else:
            self.module.sigmas = torch.as_tensor(value, dtype=torch.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engines": {}}

    def forward(self, x: Tensor, labels: Tensor | int) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point():
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be a real floating-point tensor [N, C, H, W], not {found}")
        if input_transform(self.module) != self._architecture.input_transform:
            self._adopt()
        engine, architecture = self._engine(x.device), self._architecture
        sigmas = torch.as_tensor(self.sigmas) if architecture.divide_by_sigma else None
        levels = architecture.norm_levels or (None if sigmas is None else len(sigmas))
        labels = _checked_labels(0 if levels is None else labels, x, levels or 1)

        if torch.is_grad_enabled():
            weights = engine.parameters.values()
            output = WithGradients.apply(engine, x.clone(), labels, *weights)
        else:
            output = evaluate_network(engine, x, labels)
        if sigmas is None:
            return output
        return output / sigmas.to(x.device, torch.float32)[labels].view(-1, 1, 1, 1)

    def _engine(self, device: torch.device) -> Engine:
        key = device, self.precision or default_precision(device)
        if key not in self._engines:
            choice = choose(device, self.backend, key[1])
            self._engines[key] = adopt(self.module).engine(self.module, choice)
        return self._engines[key]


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


def _checked_labels(given: Tensor | int, x: Tensor, levels: int) -> Tensor:
    """int64 [N] or [1], on x's device."""
    labels = torch.as_tensor(given).reshape(-1)
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"labels are integer indices into sigmas, not {labels.dtype}")
    if len(labels) not in (1, len(x)):
        raise ValueError(f"{len(labels)} labels for {len(x)} images: give one, or one an image")
    if labels.is_cuda and torch.cuda.is_current_stream_capturing():
        return labels.long().clamp(0, levels - 1)  # a capture cannot read them, nor raise
    values = labels.tolist()
    if values and not 0 <= min(values) <= max(values) < levels:
        raise ValueError(
            f"labels must be in 0..{levels - 1}, and span {min(values)}..{max(values)}"
        )
    if labels.is_cpu and len(values) == 1:  # a fill can be captured, where a copy cannot
        return torch.full((1,), values[0], device=x.device)
    return labels.to(x.device, torch.int64)
