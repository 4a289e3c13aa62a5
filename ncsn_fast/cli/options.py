"""Options that several commands share, under the names of the Python arguments."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from ncsn_fast import names
from ncsn_fast.limits import MOST_EVALUATIONS, MOST_LEVELS

if TYPE_CHECKING:
    from ncsn_fast.models.sigma_network import Network

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
STEPS = click.IntRange(1, MOST_EVALUATIONS - 1)
LOAD_NAMES = (
    "ema",
    "entry",
    "shape",
    "sigmas",
    "activation",
    "padding",
    "divide_by_sigma",
    "sde",
    "snr",
)


def sizes(text: str) -> tuple[int, ...]:
    """Parse sizes that are written as 3x32x32 or 3,32,32."""
    return tuple(int(size) for size in re.split(r"[x,]", text.lower()))


def ladder(text: str) -> list[float]:
    """Parse noise levels: TOP:BOTTOM:LEVELS for a geometric series, or a list with commas."""
    if ":" not in text:
        return [float(sigma) for sigma in text.split(",")]
    top, bottom, levels = text.split(":")
    if int(levels) > MOST_LEVELS:  # refused here, before the wait for torch
        raise click.BadParameter(f"{int(levels):,} levels are over the limit of {MOST_LEVELS:,}")
    from ncsn_fast.models.settings import geometric_ladder

    return geometric_ladder(float(top), float(bottom), int(levels)).tolist()


def one_of(literal: object, *more: str) -> click.Choice[str]:
    return click.Choice([*get_args(literal), *more])


def switch(name: str, help: str) -> Callable[[Any], Any]:
    return click.option(f"--{name}/--no-{name}", default=None, help=help)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


sigmas_option = click.option(
    "--sigmas", type=ladder, help="TOP:BOTTOM:LEVELS, or a list with commas."
)
device_option = click.option("--device", help="cpu, cuda, cuda:1, ... Default: the best present.")
layout_option = click.option(
    "--layout", type=one_of(names.Layout), help="Where an array's shape leaves it open."
)
progress_option = switch("progress", "Default: a bar on terminals only.")
step_options = together(
    click.option("--steps-per-level", type=STEPS, help="Langevin steps at each noise level."),
    click.option("--step-size", type=float, help="The step at the lowest level (step_lr)."),
)
model_options = together(
    click.argument("model"),
    click.option("--config", type=PATH, help="Default: the one in or beside the checkpoint."),
    click.option("--no-config", is_flag=True, help="Read no config."),
    switch("ema", "Default: the EMA weights, if there are some."),
    click.option("--entry", help="Which set of weights, if the file holds several."),
    click.option("--shape", type=sizes, help="CxHxW or HxW."),
    sigmas_option,
    click.option("--input-transform", type=one_of(names.InputTransform, "none")),
    click.option("--activation", type=one_of(names.Activation)),
    click.option("--padding", type=one_of(names.Padding)),
    switch("divide-by-sigma", "Whether the network divides its output by sigma."),
    click.option("--sde", help="ve, for a discrete NCSN++ checkpoint."),
    click.option("--snr", type=float, help="The signal-to-noise ratio of NCSN++'s corrector."),
)
engine_options = together(
    click.option("--precision", type=one_of(names.Precision), help="Default: fp16 on a GPU."),
    click.option("--backend", type=one_of(names.BackendName), help="Default: the fastest."),
    device_option,
)
chain_options = together(
    click.option("--seed", type=int, default=0, show_default=True),
    click.option("--first", type=click.IntRange(min=0), default=0, help="The first image's index."),
    click.option("--method", type=one_of(names.Method), help="Default: the published sampler."),
    click.option("--evaluations", type=STEPS, help="Of the network, for each image."),
    step_options,
    switch("denoise", "End with a denoising step."),
    switch("clamp", "Default: for pictures only."),
    click.option("--batch-size", type=COUNT, help="Default: sized to the device."),
    engine_options,
    progress_option,
)


def take_model(options: dict[str, Any]) -> "Network":
    """Load the model, and remove `model_options` from the dict."""
    from ncsn_fast.checkpoint.load import load

    given = {name: options.pop(name) for name in LOAD_NAMES}
    if transform := options.pop("input_transform"):
        given["input_transform"] = None if transform == "none" else transform
    config, no_config = options.pop("config"), options.pop("no_config")
    return load(options.pop("model"), False if no_config else config, **given)
