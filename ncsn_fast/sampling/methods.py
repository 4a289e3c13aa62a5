"""From a method's name and options to its schedule."""

from collections.abc import Sequence

from ncsn_fast.arguments import positive_number, whole_number
from ncsn_fast.sampling.schedule import Schedule, annealed_langevin, denoising
from ncsn_fast.sampling.subject import Subject


def make_schedule(
    subject: Subject,
    sigmas: Sequence[float],
    values: int,
    *,
    method: str | None,
    evaluations: int | None,
    steps_per_level: int | None,
    step_size: float | None,
    denoise: bool | None,
) -> Schedule:
    settings = subject.sampling
    steps_per_level = settings.steps_per_level if steps_per_level is None else steps_per_level
    step_size = settings.step_size if step_size is None else step_size
    denoise = settings.denoise if denoise is None else denoise
    given = {"steps_per_level": steps_per_level, "step_size": step_size}
    if missing := [f"{name}=" for name, value in given.items() if value is None]:
        raise ValueError(f"pass {' and '.join(missing)}: neither the model nor a config tells")
    steps = annealed_langevin(
        sigmas,
        whole_number("steps_per_level", steps_per_level, 1),
        positive_number("step_size", step_size),
    )
    return Schedule(sigmas, [*steps, denoising(sigmas)] if denoise else steps)
