"""`sample` and `inpaint`."""

from pathlib import Path
from typing import Any

import click

import ncsn_fast
from ncsn_fast.cli.options import COUNT, PATH, chain_options, model_options, take_model

GRID_IMAGES, GIF_IMAGES = 100, 16


@click.command()
@click.option("--n", "-n", type=COUNT, required=True, help="How many images.")
@click.option("--out", type=PATH, required=True, help="A folder, or a .npz or .npy file.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["png", "npz", "npy"]),
    help="Default: png for pictures, else npy.",
)
@click.option("--grid", type=PATH, help=f"Also save the first {GRID_IMAGES} as one picture.")
@click.option("--gif", type=PATH, help=f"Also save the first {GIF_IMAGES} chains as a GIF.")
@chain_options
@model_options
def sample(
    n: int,
    out: Path,
    file_format: str | None,
    grid: Path | None,
    gif: Path | None,
    first: int,
    progress: bool | None,
    **options: Any,
) -> None:
    """Draw images to disk. Run again, it draws only what is missing.

    \b
    ncsn-fast sample fashion --n 16 --seed 0 --out samples --grid grid.png
    ncsn-fast sample fashion --n 16 --method fast --out samples.npz
    torchrun --nproc-per-node 2 -m ncsn_fast sample fashion -n 16 --out shared
    """
    from ncsn_fast.data.pictures import SUFFIXES, save_grid
    from ncsn_fast.jobs.animation import save_animation
    from ncsn_fast.jobs.to_disk import Job
    from ncsn_fast.processes import find_place
    from ncsn_fast.sampling.sampler import Sampler
    from ncsn_fast.sampling.space import Space

    if (grid and grid.suffix.lower() not in SUFFIXES) or (gif and gif.suffix.lower() != ".gif"):
        raise ValueError("--grid takes a picture's name, such as grid.png, and --gif a .gif's")
    if grid and out.resolve() in grid.resolve().parents and file_format in (None, "png"):
        raise ValueError(f"put the grid outside {out}, where FID tools would count it as a sample")
    place = find_place(options.pop("device"), options["backend"])
    model = take_model(options)
    sampler = Sampler(model, device=place.device, **options)
    job = Job(sampler, out, range(first, first + n), file_format)
    drawn, whole = job.run(place, progress if place.rank == 0 else False)
    if whole and grid:
        unit = Space(data_range=sampler.space.data_range)
        save_grid(unit.from_data(job.output.head(GRID_IMAGES)), grid)
    if gif and place.rank == 0:
        save_animation(sampler, job.indices[:GIF_IMAGES], gif)
    click.echo(f"{drawn} new images in {out}" + f" from rank {place.rank}" * (place.world > 1))
    for precision, count in ncsn_fast.fallback_counts(model).items():
        click.echo(f"{count:,} image-evaluations fell back on {precision}")


@click.command()
@model_options
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--mask",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="White or true where a pixel is known.",
)
@click.option("--out", type=PATH, required=True, help="A new folder, or a new .npy file.")
@click.option("--completions", type=COUNT, default=1, help="For each image.")
@chain_options
def inpaint(images: Path, mask: Path, out: Path, **options: Any) -> None:
    """Fill in what a mask leaves open, in a picture, a folder of them or an array.

    \b
    ncsn-fast inpaint fashion shoe.png --mask left_half.png --completions 4 --out completed
    """
    from ncsn_fast.jobs.inpaint_files import inpaint_files

    count = inpaint_files(take_model(options), images, mask, out, **options)
    click.echo(f"{count} images in {out}")
