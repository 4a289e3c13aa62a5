"""Fast sampling from noise-conditional score networks (NCSN, NCSNv2, NCSN++, DDPM)."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ncsn_fast.checkpoint.load import load as load
    from ncsn_fast.checkpoint.save import save as save
    from ncsn_fast.evaluation.metrics import evaluate as evaluate
    from ncsn_fast.runtime.accelerated import accelerate as accelerate
    from ncsn_fast.runtime.accelerated import fallback_counts as fallback_counts
    from ncsn_fast.sampling.denoiser import denoiser as denoiser
    from ncsn_fast.sampling.inpainting import inpaint as inpaint
    from ncsn_fast.sampling.interpolation import interpolate as interpolate
    from ncsn_fast.sampling.likelihood import log_likelihood as log_likelihood
    from ncsn_fast.sampling.methods import make_schedule as make_schedule
    from ncsn_fast.sampling.official_loop import (
        anneal_Langevin_dynamics as anneal_Langevin_dynamics,
    )
    from ncsn_fast.sampling.restoration import restore as restore
    from ncsn_fast.sampling.sampler import sample as sample
    from ncsn_fast.sampling.schedule import Schedule as Schedule
    from ncsn_fast.sampling.schedule import Start as Start
    from ncsn_fast.sampling.schedule import Step as Step
    from ncsn_fast.training.trainer import train as train

__version__ = "0.1.0"


class FallbackWarning(UserWarning):
    """Work runs on a slower back end, or in a wider precision, than the one that was chosen."""


# Imported on first use, so that `ncsn-fast --help` does not wait for torch.
_MODULES = {
    "load": "checkpoint.load",
    "save": "checkpoint.save",
    "accelerate": "runtime.accelerated",
    "anneal_Langevin_dynamics": "sampling.official_loop",
    "fallback_counts": "runtime.accelerated",
    "evaluate": "evaluation.metrics",
    "denoiser": "sampling.denoiser",
    "make_schedule": "sampling.methods",
    "Schedule": "sampling.schedule",
    "Start": "sampling.schedule",
    "Step": "sampling.schedule",
    "inpaint": "sampling.inpainting",
    "interpolate": "sampling.interpolation",
    "log_likelihood": "sampling.likelihood",
    "restore": "sampling.restoration",
    "sample": "sampling.sampler",
    "train": "training.trainer",
}
__all__ = ["FallbackWarning", *_MODULES]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'ncsn_fast' has no attribute {name!r}")
    return getattr(import_module(f"ncsn_fast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
