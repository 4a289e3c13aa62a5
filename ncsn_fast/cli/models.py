"""`info`, `convert` and `bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import ncsn_fast
from ncsn_fast.cli.options import (
    COUNT,
    PATH,
    engine_options,
    model_options,
    step_options,
    switch,
    take_model,
)

# The side for a model with no image size. Every released network can halve it as often as needed.
STAND_IN_SIDE = 128


@click.command()
@model_options
@engine_options
def info(precision: str | None, backend: str | None, device: str | None, **options: Any) -> None:
    """Show what was read and assumed, the back end that would run, and the fused plan.

    \b
    ncsn-fast info fashion
    """
    from ncsn_fast.backends.choice import choose, resolve_device
    from ncsn_fast.checkpoint.save import describe_exactly
    from ncsn_fast.compiler.summary import listing
    from ncsn_fast.models.score_graph import score_plan

    model = take_model(options)
    click.echo(
        f"{model}\n\nback end: {choose(resolve_device(device, backend), backend, precision)}"
    )
    height, width = model.sampling.shape[1:] if model.sampling.shape else (STAND_IN_SIDE,) * 2
    plan = score_plan(model, (1, describe_exactly(model).architecture.channels, height, width))
    click.echo(f"\nplan at {height}x{width}:\n{listing(plan)}")


@click.command()
@model_options
@click.argument("out", type=PATH)
@step_options
@switch("denoise", "End the chain with a denoising step.")
def convert(out: Path, **options: Any) -> None:
    """Write MODEL as one .safetensors file or, to a .pth, in the official layout.

    \b
    ncsn-fast convert fashion official/checkpoint.pth
    ncsn-fast convert official model.safetensors
    """
    if out.exists():
        raise FileExistsError(f"{out} exists: choose another name")
    model = take_model(options)
    given = {name: value for name, value in options.items() if value is not None}
    model.sampling = replace(model.sampling, **given)
    ncsn_fast.save(model, out)
    click.echo(f"wrote {out}")


@click.command()
@model_options
@click.option("--batch-size", type=COUNT, help="Default: sized to the device.")
@click.option("--seconds", type=click.FloatRange(min=0), default=3.0, help="To time each side for.")
@engine_options
def bench(**options: Any) -> None:
    """Time a few steps of the chain against the eager PyTorch loop, on this machine.

    \b
    ncsn-fast bench fashion --batch-size 16 --seconds 1
    """
    from ncsn_fast.cli.race import race

    click.echo(race(take_model(options), **options))
