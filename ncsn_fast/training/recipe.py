"""The settings that decide a training run's weights, and their published presets."""

from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from ncsn_fast.arguments import check_flags, positive_number, whole_number
from ncsn_fast.checkpoint import score_sde
from ncsn_fast.checkpoint.published import RELEASES
from ncsn_fast.models.settings import as_ladder, as_shape
from ncsn_fast.names import Family, Loss

CHOICES = {"family": get_args(Family), "loss": get_args(Loss)}
NCSNPP_PRESETS = {"ncsnpp-cifar10": "base", "ncsnpp-cifar10-deep": "deeper"}  # and their depths


@dataclass(frozen=True)
class Recipe:
    """`train`'s settings. None leaves one to the data, or to the checkpoint that is fine-tuned."""

    family: str = "ncsnv2"
    width: int = 64
    depth: str | None = None
    image_size: tuple[int, int] | None = None
    sigmas: tuple[float, ...] | None = None
    steps_per_level: int | None = None
    step_size: float | None = None
    steps: int = 100_000
    batch_size: int = 128
    learning_rate: float | None = None
    warm_up: int | None = None  # steps over which the learning rate rises from 0
    ema: float = 0.999  # 0 keeps no average
    loss: str = "denoising"
    flip: bool = False
    dequantize: bool = False
    seed: int = 0


SETTINGS = frozenset(field.name for field in fields(Recipe))


def make_recipe(preset: str | None, given: dict[str, Any]) -> Recipe:
    """Check the given settings, and apply them over the preset or the defaults."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name in CHOICES and value not in CHOICES[name]:
            raise ValueError(f"{name} is {value!r}; choose from {list(CHOICES[name])}")
        if name in ("width", "steps_per_level", "steps", "batch_size", "warm_up", "seed"):
            given[name] = whole_number(name, value, minimum=int(name not in ("warm_up", "seed")))
        elif name in ("step_size", "learning_rate"):
            given[name] = positive_number(name, value)
        elif name in ("flip", "dequantize"):
            check_flags(**{name: value})
        elif name == "sigmas":
            given[name] = tuple(as_ladder(value).tolist())
        elif name == "image_size":
            given[name] = as_shape([value] * 2 if isinstance(value, int) else value, None)
        elif name == "ema" and not 0 <= value < 1:
            raise ValueError(f"ema is the average's decay, from 0 (none) to under 1, not {value}")
    base = Recipe() if preset is None else _published(preset)
    if preset and (base.family == "ncsnpp") != (given.get("family", base.family) == "ncsnpp"):
        raise ValueError(f"the preset {preset!r} does not suit the family {given['family']!r}")
    return replace(base, **given)


def _published(preset: str) -> Recipe:
    if preset in NCSNPP_PRESETS:
        ncsnpp = score_sde.RELEASES[preset]
        return Recipe(
            family="ncsnpp",
            width=ncsnpp.architecture.width,
            depth=NCSNPP_PRESETS[preset],
            image_size=(ncsnpp.side, ncsnpp.side),
            sigmas=tuple(ncsnpp.sigmas.tolist()),
            steps=1_300_000,
            flip=True,
        )
    if preset not in RELEASES:
        raise ValueError(f"preset is {preset!r}; choose from {[*RELEASES, *NCSNPP_PRESETS]}")
    release = RELEASES[preset]
    digits = release.channels == 1
    recipe = Recipe(
        width=64 if digits else 128,
        depth=release.depth,
        image_size=(release.side, release.side),
        sigmas=tuple(release.sigmas.tolist()),
        steps_per_level=release.steps_per_level,
        step_size=release.step_size,
        flip=not digits,
    )
    if release.conditional:
        return replace(
            recipe, family="ncsn", steps=200_000, learning_rate=1e-3, ema=0.0, dequantize=True
        )
    return replace(recipe, steps=300_000, learning_rate=1e-4)
