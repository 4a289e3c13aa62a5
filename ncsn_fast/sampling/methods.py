"""From a method's name and options to its schedule."""

from collections.abc import Sequence

import torch

from ncsn_fast.arguments import positive_number, whole_number
from ncsn_fast.limits import MOST_EVALUATIONS
from ncsn_fast.models.ladder import STEPS_PER_LEVEL, choose_step_size
from ncsn_fast.models.settings import SamplingSettings
from ncsn_fast.sampling.schedule import Schedule, annealed_langevin, denoising
from ncsn_fast.sampling.short_chains import fast_budget, short_chain

METHODS = ("langevin", "fast", "consistent")


def make_schedule(
    settings: SamplingSettings,
    sigmas: Sequence[float],
    diagonal: float,
    *,
    method: str | None,
    evaluations: int | None,
    steps_per_level: int | None,
    step_size: float | None,
    denoise: bool | None,
    why_unknown: str | None = None,
) -> Schedule:
    """`steps_per_level` and `step_size` describe the full chain, which other methods shorten."""
    method = method or "langevin"
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; choose from {list(METHODS)}")
    steps_per_level = settings.steps_per_level if steps_per_level is None else steps_per_level
    step_size = settings.step_size if step_size is None else step_size
    ending = [denoising(sigmas)] if (settings.denoise if denoise is None else denoise) else []
    if method == "langevin":
        given = {"steps_per_level": steps_per_level, "step_size": step_size}
        if missing := [f"{name}=" for name, value in given.items() if value is None]:
            why = settings.step_size is None and why_unknown
            raise ValueError(
                f"pass {' and '.join(missing)}: {why or 'neither the model nor a config tells'}"
            )
        if evaluations is not None:
            raise ValueError("evaluations= is a budget for the methods 'fast' and 'consistent'")
    steps_per_level = STEPS_PER_LEVEL if steps_per_level is None else steps_per_level
    steps_per_level = whole_number(
        "steps_per_level", steps_per_level, 1, MOST_EVALUATIONS // len(sigmas)
    )
    if step_size is None:
        step_size = choose_step_size(torch.tensor(sigmas), steps_per_level)
    step_size = positive_number("step_size", step_size)
    if method == "langevin":
        return Schedule(sigmas, annealed_langevin(sigmas, steps_per_level, step_size) + ending)

    full = steps_per_level * len(sigmas)
    if evaluations is None:
        evaluations = fast_budget(sigmas, diagonal, full) if method == "fast" else len(sigmas)
        evaluations = max(evaluations, 3)
    count = whole_number("evaluations", evaluations, 3, MOST_EVALUATIONS) - len(ending)
    time = full * step_size / sigmas[-1] ** 2
    steps = short_chain(sigmas, diagonal, count, time, shares_noise=method == "fast")
    return Schedule(sigmas, steps + ending)
