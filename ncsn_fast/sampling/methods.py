"""`make_schedule`: builds the schedule for a model, a method and the method's options."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import check_flags, positive_number, refuse_options, whole_number
from ncsn_fast.limits import MOST_EVALUATIONS, MOST_LEVELS
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.ladder import STEPS_PER_LEVEL, choose_step_size, step_size_for_new_ladder
from ncsn_fast.models.settings import SIGMA_TOLERANCE, Ladder, SamplingSettings
from ncsn_fast.models.sigma_network import SigmaNetwork
from ncsn_fast.names import Method
from ncsn_fast.sampling import ode
from ncsn_fast.sampling.published_chains import (
    ancestral,
    annealed_langevin,
    denoising,
    predictor_corrector,
)
from ncsn_fast.sampling.resolved_model import Model, ResolvedModel, resolve_model
from ncsn_fast.sampling.schedule import Schedule, Start, Step
from ncsn_fast.sampling.short_chains import fast_budget, short_chain, starts_low

LANGEVIN_METHODS = ("langevin", "fast", "consistent")
# For networks that see sigma, with the options that each takes beside `evaluations`.
SIGMA_METHODS = {
    "predictor_corrector": ("snr", "steps_per_level"),
    "ancestral": (),
    "fast": (),
}


class MethodOptions(NamedTuple):
    evaluations: int | None
    steps_per_level: int | None
    step_size: float | None
    denoise: bool | None
    snr: float | None


def make_schedule(
    model: Model | ResolvedModel,
    *,
    method: Method | None = None,
    evaluations: int | None = None,
    steps_per_level: int | None = None,
    step_size: float | None = None,
    denoise: bool | None = None,
    snr: float | None = None,
    sigmas: Ladder | None = None,
    shape: Sequence[int] | None = None,
    start_sigma: float | None = None,
) -> Schedule:
    """Return the steps that `sample` would take, to look at or to change.

    The arguments are as for `sample`. With none, it is the published sampler's schedule.
    """
    check_flags(denoise=denoise)
    resolved = resolve_model(model)
    ladder, options = (
        resolved.ladder(sigmas),
        MethodOptions(evaluations, steps_per_level, step_size, denoise, snr),
    )
    levels = ladder.tolist()
    first = 0 if start_sigma is None else _first_level(levels, start_sigma)
    methods = {*LANGEVIN_METHODS, *(SIGMA_METHODS if resolved.sees_sigma else ())}
    method = method or _published_method(resolved)
    if method not in methods:
        raise ValueError(f"method is {method!r}; for this model choose from {sorted(methods)}")

    clip = None
    if isinstance(resolved.score, SigmaNetwork) and method in SIGMA_METHODS:
        steps = _sigma_steps(resolved.score, resolved.sampling, levels[first:], method, options)
        clip = _clip(resolved.sampling) if method == "ancestral" else None
    else:
        steps = _langevin_steps_from(first, resolved, ladder, shape, method, options)
    start = prior(resolved.sampling, levels[0]) if resolved.sees_sigma else None
    return Schedule(
        steps, start if start_sigma is None else Start(None, levels[first]), clip, tuple(levels)
    )


def version_1_fast_budget(model: Model, steps_per_level: int | None) -> int:
    """The evaluations that "fast" took by default in outputs of format version 1."""
    resolved = resolve_model(model)
    ladder = resolved.ladder(None)
    full = len(ladder) * (steps_per_level or resolved.sampling.steps_per_level or STEPS_PER_LEVEL)
    return max(3, fast_budget(_is_low(resolved, ladder, None), full, share_of_levels=0))


def _is_low(resolved: ResolvedModel, ladder: Tensor, shape: Sequence[int] | None) -> bool:
    diagonal = resolved.space.unit * math.sqrt(math.prod(resolved.shape(shape)))
    return starts_low(ladder.tolist(), diagonal)


def _published_method(resolved: ResolvedModel) -> Method:
    if not resolved.sees_sigma:
        return "langevin"
    return "ancestral" if resolved.sampling.variance else "predictor_corrector"


def _langevin_steps_from(
    first: int,
    resolved: ResolvedModel,
    ladder: Tensor,
    shape: Sequence[int] | None,
    method: str,
    options: MethodOptions,
) -> list[Step]:
    """The steps of a Langevin method for this model, from noise level `first` down."""
    refuse_options(f"the method {method!r}", snr=options.snr)
    own, architecture, step_size = resolved.sigmas, resolved.architecture, options.step_size
    if isinstance(architecture, Architecture) and own is not None and step_size is None:
        step_size = step_size_for_new_ladder(
            resolved.sampling, own, ladder, architecture.conditional
        )
    steps = langevin_steps(
        resolved.sampling,
        ladder[first:].tolist(),
        _is_low(resolved, ladder, shape),
        method=method,
        evaluations=options.evaluations,
        steps_per_level=options.steps_per_level,
        step_size=step_size,
        denoise=options.denoise,
        share_of_levels=1 - first / len(ladder),
        why_unknown=resolved.origins.get("step_size"),
    )
    return [step._replace(level=(step.level or 0) + first) for step in steps] if first else steps


def langevin_steps(
    settings: SamplingSettings,
    sigmas: Sequence[float],
    is_low: bool,
    *,
    method: str,
    evaluations: int | None,
    steps_per_level: int | None,
    step_size: float | None,
    denoise: bool | None,
    share_of_levels: float = 1.0,
    why_unknown: str | None = None,
) -> list[Step]:
    """The steps of the method "langevin", "fast" or "consistent" over these noise levels.

    `steps_per_level` and `step_size` describe the full chain, which the last two shorten. `is_low`
    is the result of `starts_low`.
    """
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
        return annealed_langevin(sigmas, steps_per_level, step_size) + ending

    full = steps_per_level * len(sigmas)
    if evaluations is None:
        evaluations = (
            fast_budget(is_low, full, share_of_levels) if method == "fast" else len(sigmas)
        )
        evaluations = max(evaluations, 3)
    count = whole_number("evaluations", evaluations, 3, MOST_EVALUATIONS) - len(ending)
    time = full * step_size / sigmas[-1] ** 2
    return short_chain(sigmas, is_low, count, time, shares_noise=method == "fast") + ending


def _sigma_steps(
    network: SigmaNetwork,
    settings: SamplingSettings,
    sigmas: list[float],
    method: str,
    options: MethodOptions,
) -> list[Step]:
    """The steps of one of the `SIGMA_METHODS`, for a network that takes sigma itself."""
    given = {name: value for name, value in options._asdict().items() if value is not None}
    evaluations = given.pop("evaluations", None)
    others = {name: value for name, value in given.items() if name not in SIGMA_METHODS[method]}
    refuse_options(f"this model's method {method!r}", **others)
    settings = replace(settings, **given)
    settings.check()
    low, high = settings.data_range or (0, 1)
    if method == "fast":
        count = ode.EVALUATIONS if evaluations is None else evaluations
        count = whole_number("evaluations", count, 2, MOST_LEVELS + 1)
        count = count if sigmas[0] > sigmas[-1] else 1  # at the lowest level it can only denoise
        return ode.solver_steps(sigmas[0], sigmas[-1], count, high - low)
    if method == "ancestral":
        return ancestral(
            _thinned(sigmas, evaluations, 1), settings.variance or "small", (high - low) / 2
        )
    if settings.snr is None:
        raise ValueError(
            "pass snr=, the corrector's signal-to-noise ratio, or use method='fast': this is none "
            "of the released checkpoints, whose values lie between 0.075 and 0.17"
        )
    corrections = whole_number(
        "steps_per_level", settings.steps_per_level or 1, 1, MOST_EVALUATIONS // len(sigmas)
    )
    sigmas = _thinned(sigmas, evaluations, corrections + 1)
    return predictor_corrector(
        sigmas, settings.snr, corrections, network.architecture.is_continuous
    )


def _clip(settings: SamplingSettings) -> tuple[float, float] | None:
    """The range that denoised images are clamped to, in the data's units, or None.

    `settings.clip` is in DDPM's units, in which the data lies in [-1, 1].
    """
    low, high = settings.data_range or (0, 1)
    middle, reach = (low + high) / 2, (settings.clip or 0) * (high - low) / 2
    return (middle - reach, middle + reach) if reach else None


def prior(settings: SamplingSettings, top: float) -> Start:
    """The normal distribution of the chain's first state, at the highest noise level `top`.

    In each one's own units, DDPM's state starts as a standard normal, and score_sde's as noise
    alone.
    """
    low, high = settings.data_range or (0, 1)
    if settings.variance:
        return Start((low + high) / 2, math.hypot(top, (high - low) / 2))
    return Start(low, top)


def _thinned(sigmas: list[float], evaluations: int | None, a_level: int) -> list[float]:
    """Pick evenly spaced noise levels, as many as `evaluations` pays for at `a_level` each."""
    if evaluations is None:
        return sigmas
    count = whole_number("evaluations", evaluations, 2 * a_level, a_level * len(sigmas) + 1)
    return [sigmas[round(place)] for place in np.linspace(0, len(sigmas) - 1, count // a_level)]


def _first_level(sigmas: list[float], start_sigma: float) -> int:
    most = positive_number("start_sigma", start_sigma) * (1 + SIGMA_TOLERANCE)
    if most < sigmas[-1]:
        raise ValueError(f"start_sigma is under the lowest noise level, {sigmas[-1]:.4g}")
    return next(level for level, sigma in enumerate(sigmas) if sigma <= most)
