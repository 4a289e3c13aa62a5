"""Times `sample` against the plain module in an eager loop, on the user's model and machine."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ncsn_fast.models.sigma_network import Network
from ncsn_fast.sampling.methods import make_schedule
from ncsn_fast.sampling.resolved_model import resolve_model
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.schedule import Schedule, Step
from ncsn_fast.score_matching import langevin_dynamics

STEPS, STEP_SIZE = 4, 1e-6


def race(model: Network, batch_size: int | None, seconds: float, **options: Any) -> str:
    """Time a few steps both ways, and return the results as a table.

    The steps are at the top noise level, and cost what any other step does.
    """
    resolved = resolve_model(model)
    top, step_size = resolved.ladder(None)[0].item(), STEP_SIZE * resolved.space.unit**2
    schedule = Schedule([Step(top, step_size)] * STEPS)
    sampler = Sampler(resolved, seed=0, schedule=schedule, batch_size=batch_size, **options)
    batch, device = batch_size or sampler.steppers.chunk_size, sampler.choice.device
    eager, x = copy.deepcopy(model).to(device), torch.rand(batch, *sampler.shape, device=device)
    labels = torch.full((batch,), top if resolved.sees_sigma else 0, device=device)
    runs: dict[str, Callable[[], object]] = {
        "ncsn_fast": lambda: sampler.collect(range(batch), progress=False),
        "eager loop": lambda: langevin_dynamics(
            lambda y: eager(y, labels), x, STEPS, step_size
        ).cpu(),
    }
    each = {name: _fastest(run, seconds) / (STEPS * batch) for name, run in runs.items()}
    lines = [f"{model.title}, batch {batch} of {sampler.shape}, {sampler.steppers.choice}"]
    for name, taken in each.items():
        line = f"{name:<11} {1000 * taken:10.3f} ms an image-evaluation"
        with suppress(ValueError):  # the model may not tell its published chain
            chain = len(make_schedule(resolved).steps)
            line += f", so about {1 / (taken * chain):.3g} images/s over {chain} steps"
        lines.append(line)
    return "\n".join([*lines, f"{each['eager loop'] / each['ncsn_fast']:.1f}x faster"])


def _fastest(run: Callable[[], object], seconds: float) -> float:
    run()  # set-up is not timed
    best, end = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or best == math.inf:
        run()
        best = min(best, time.perf_counter() - start)
    return best
