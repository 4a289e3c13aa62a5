"""Fast sampling from noise-conditional score networks (NCSN, NCSNv2, NCSN++, DDPM).

`load` reads a checkpoint, `sample` draws images from it, and `save_images` writes them as pictures.
`accelerate` speeds up any module for a loop of your own. Images are `[N, C, H, W]`. Every image,
score and noise level (sigma) is in the data's own units, which are [0, 1] for pictures.

In signatures, `Network` is a `ScoreNetwork` or a `SigmaNetwork`, `Model` is anything that `sample`
takes, `Ladder` is a sequence of noise levels, and `Forward` is a function of a batch of images.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ncsn_fast import score_matching as score_matching
    from ncsn_fast.checkpoint.load import load as load
    from ncsn_fast.checkpoint.save import save as save
    from ncsn_fast.evaluation.metrics import evaluate as evaluate
    from ncsn_fast.models.model import ScoreNetwork as ScoreNetwork
    from ncsn_fast.models.settings import SamplingSettings as SamplingSettings
    from ncsn_fast.models.sigma_network import SigmaNetwork as SigmaNetwork
    from ncsn_fast.runtime.accelerated import Accelerated as Accelerated
    from ncsn_fast.runtime.accelerated import accelerate as accelerate
    from ncsn_fast.runtime.accelerated import fallback_counts as fallback_counts
    from ncsn_fast.sampling.chain import StepInfo as StepInfo
    from ncsn_fast.sampling.denoiser import Denoiser as Denoiser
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
    from ncsn_fast.sampling.to_disk.save_images import save_images as save_images
    from ncsn_fast.training.trainer import train as train

__version__ = "0.2.0"


class FallbackWarning(UserWarning):
    """Work runs on a slower back end, or in a wider precision, than the one that was chosen."""


# Imported on first use, so that `ncsn-fast --help` does not wait for torch.
_MODULES = {
    "load": "checkpoint.load",
    "save": "checkpoint.save",
    "sample": "sampling.sampler",
    "save_images": "sampling.to_disk.save_images",
    "inpaint": "sampling.inpainting",
    "interpolate": "sampling.interpolation",
    "restore": "sampling.restoration",
    "denoiser": "sampling.denoiser",
    "log_likelihood": "sampling.likelihood",
    "accelerate": "runtime.accelerated",
    "anneal_Langevin_dynamics": "sampling.official_loop",
    "fallback_counts": "runtime.accelerated",
    "train": "training.trainer",
    "evaluate": "evaluation.metrics",
    "make_schedule": "sampling.methods",
    "Schedule": "sampling.schedule",
    "Step": "sampling.schedule",
    "Start": "sampling.schedule",
    "StepInfo": "sampling.chain",
    "ScoreNetwork": "models.model",
    "SigmaNetwork": "models.sigma_network",
    "SamplingSettings": "models.settings",
    "Accelerated": "runtime.accelerated",
    "Denoiser": "sampling.denoiser",
}
__all__ = [*_MODULES, "FallbackWarning", "score_matching"]


def __getattr__(name: str) -> object:
    if name == "score_matching":
        return import_module(f"ncsn_fast.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'ncsn_fast' has no attribute {name!r}")
    return getattr(import_module(f"ncsn_fast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
