"""`interpolate`: a path between two samples, by rotating one's noise into the other's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.arguments import passed_on, whole_number
from ncsn_fast.backends import philox
from ncsn_fast.models.settings import Ladder
from ncsn_fast.names import BackendName, Method, Precision
from ncsn_fast.sampling.chain import Callback, StepInfo
from ncsn_fast.sampling.resolved_model import Model
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.schedule import Schedule


def interpolate(
    model: Model,
    n: int = 8,
    *,
    seed: int | None = None,
    first: int = 0,
    method: Method | None = None,
    evaluations: int | None = None,
    steps_per_level: int | None = None,
    step_size: float | None = None,
    denoise: bool | None = None,
    snr: float | None = None,
    sigmas: Ladder | None = None,
    schedule: Schedule | None = None,
    shape: Sequence[int] | None = None,
    clamp: bool | None = None,
    callback: Callback | None = None,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Draw a smooth path from one sample to another.

    With p and q as the noise of images `first` and `first + 1`, the images on the path get the
    noise `cos(t) * p + sin(t) * q`, for t from 0 to pi / 2. A start of normal noise is mixed in the
    same way, and a start of uniform noise is shared.

    Args:
        model: What `sample` takes.
        n: The number of images, with both ends.

    The other arguments are as for `sample`.

    Returns:
        The images `[n, C, H, W]`, as from `sample`.
    """
    options = passed_on(locals(), "model", "n", "first", "progress")
    n, first = whole_number("n", n, 2), whole_number("first", first)
    noisy = Sampler(model, **options)
    steps, start = noisy.schedule.steps, noisy.schedule.start
    ends = torch.tensor([first, first + 1], device="cpu")
    draws = lru_cache(maxsize=2)(lambda draw: noisy.noises.normal(ends, draw))

    def turned(pair: Tensor, positions: Tensor) -> Tensor:
        angle = positions.to(pair).view(-1, *[1] * len(noisy.shape)) * (math.pi / 2 / (n - 1))
        return angle.cos() * pair[0] + angle.sin() * pair[1]

    def add_noise(x: Tensor, info: StepInfo) -> Any:
        step = steps[info.step]
        ratio = (info.step_size / step.step_size) ** 0.5 if step.adapts else 1
        x += turned(step.carry * draws(info.step), info.indices)
        x += ratio * turned(step.noise * draws(info.step + 1), info.indices)
        return noisy.callback(x, info) if noisy.callback else None

    quiet = replace(noisy.schedule, steps=[step._replace(noise=0.0, carry=0.0) for step in steps])
    if start is None or start.mean is None:
        init = noisy.uniform(ends[:1])
    else:
        init = start.mean + start.deviation * turned(draws(philox.START_DRAW), torch.arange(n))
    return noisy.changed(quiet, add_noise).collect(range(n), init=init, progress=progress)
