"""`interpolate`: a path between two samples, by turning one's noise into the other's."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.arguments import whole_number
from ncsn_fast.backends import philox
from ncsn_fast.sampling.chain import StepInfo
from ncsn_fast.sampling.resolved_model import Model
from ncsn_fast.sampling.sampler import Sampler


def interpolate(
    model: Model, n: int = 8, *, first: int = 0, progress: bool | None = None, **options: Any
) -> Tensor:
    """n images from one start, with noise cos(t) p + sin(t) q for t from 0 to pi / 2.

    p and q are the noise of images `first` and `first + 1`. Other options are `sample`'s.
    """
    n, first = whole_number("n", n, 2), whole_number("first", first)
    sampler = Sampler(model, **options)
    steps, callback, device = sampler.schedule.steps, sampler.callback, sampler.choice.device
    key, ends = sampler.key.to(device), torch.tensor([first, first + 1], device=device)

    @lru_cache(maxsize=2)
    def draws(draw: int) -> Tensor:
        return philox.normal(key, ends, draw, math.prod(sampler.shape)).view(2, 1, -1)

    def add_noise(x: Tensor, info: StepInfo) -> Any:
        step = steps[info.step]
        p, q = step.carry * draws(info.step) + step.noise * draws(info.step + 1)
        angle = info.indices.to(x)[:, None] * (math.pi / 2 / (n - 1))
        x += (angle.cos() * p + angle.sin() * q).view_as(x)
        return callback(x, info) if callback else None

    quiet = [step._replace(noise=0.0, carry=0.0) for step in steps]
    sampler.schedule, sampler.callback = replace(sampler.schedule, steps=quiet), add_noise
    start = sampler.uniform(ends[:1])
    return sampler.collect(range(n), init=start, progress=progress)
