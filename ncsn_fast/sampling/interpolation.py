"""`interpolate`: a path between two samples, by turning one's noise into the other's."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.arguments import refuse_options, whole_number
from ncsn_fast.backends import philox
from ncsn_fast.sampling.chain import StepInfo
from ncsn_fast.sampling.resolved_model import Model
from ncsn_fast.sampling.sampler import Sampler


def interpolate(
    model: Model, n: int = 8, *, first: int = 0, progress: bool | None = None, **options: Any
) -> Tensor:
    """n images whose noise is cos(t) p + sin(t) q, for t from 0 to pi / 2.

    p and q are the noise of images `first` and `first + 1`. A normal start is turned in the same
    way, and a uniform one is shared. Other options are `sample`'s.
    """
    n, first = whole_number("n", n, 2), whole_number("first", first)
    refuse_options("interpolate", start_sigma=options.get("start_sigma"))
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
