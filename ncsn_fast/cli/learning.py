"""`train` and `evaluate`."""

import json
from pathlib import Path
from typing import Any

import click

import ncsn_fast
from ncsn_fast import names
from ncsn_fast.cli.options import (
    COUNT,
    PATH,
    device_option,
    layout_option,
    one_of,
    progress_option,
    sigmas_option,
    sizes,
    step_options,
    switch,
)


@click.command()
@click.argument("data")
@click.option("--out", type=PATH, required=True, help="The run's folder.")
@click.option("--preset", type=one_of(names.Preset), help="A published recipe.")
@click.option("--init", help="A model to fine-tune.")
@click.option("--family", type=one_of(names.Family), help="Default: ncsnv2.")
@click.option("--width", type=COUNT, help="Channels in the first stage. Default: 64.")
@click.option("--depth", type=one_of(names.Depth), help="Default: by the image size.")
@click.option("--steps", type=COUNT, help="Default: 100000.")
@click.option("--batch-size", type=COUNT, help="Over all processes. Default: 128.")
@click.option("--learning-rate", type=float, help="Default: by the width.")
@click.option("--warm-up", type=click.IntRange(min=0), help="Steps. Default: 5000 for ncsnpp.")
@click.option("--retune", is_flag=True, help="Go on with another learning rate or batch size.")
@click.option("--ema", type=float, help="The average's decay; 0 for none. Default: 0.999.")
@click.option("--loss", type=one_of(names.Loss), help="Default: denoising.")
@click.option("--image-size", type=sizes, help="SIDE or HxW, to fit pictures to.")
@layout_option
@switch("flip", "Mirror half of the images.")
@switch("dequantize", "Add noise of one 8-bit step.")
@sigmas_option
@step_options
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--checkpoint-every", type=COUNT, help="Steps. Default: every minute.")
@click.option("--report-every", type=int, default=5000, help="Steps; 0 for no reports.")
@click.option("--tensorboard", is_flag=True, help="Also log to OUT/reports.")
@switch("compile", "Default: for long runs on a GPU.")
@device_option
@progress_option
def train(data: str, out: Path, image_size: tuple[int, ...] | None, **options: Any) -> None:
    """Train a model. The same command resumes a stopped run.

    DATA is a folder of pictures or arrays, one such file, or mnist, fashion-mnist or cifar10.

    \b
    ncsn-fast train photos --out run --width 32 --steps 20000
    torchrun --nproc-per-node 8 -m ncsn_fast train cifar10 --out run --preset ncsnv2-cifar10
    """
    size: Any = image_size[0] if image_size and len(image_size) == 1 else image_size
    click.echo(ncsn_fast.train(data, out, image_size=size, **options))


@click.command()
@click.argument("samples")
@click.option("--reference", required=True, help="Real data, as for train, or its FID statistics.")
@click.option("--features", default="inception", help="Or a Hugging Face model's name.")
@click.option("--weights", type=PATH, help="Inception's weights, instead of downloading them.")
@layout_option
@click.option("--batch-size", type=COUNT, default=64)
@device_option
@progress_option
def evaluate(samples: str, reference: str, **options: Any) -> None:
    """Print FID, KID and Inception score as JSON.

    \b
    ncsn-fast evaluate samples --reference fashion-mnist
    ncsn-fast evaluate samples.npz --reference photos --features facebook/dinov2-small
    """
    click.echo(json.dumps(ncsn_fast.evaluate(samples, reference, **options), indent=2))
