"""`sample` and `inpaint`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ncsn_fast
from ncsn_fast.cli.options import (
    PATH,
    chain_options,
    layout_option,
    model_options,
    take_model,
)
from ncsn_fast.limits import MOST_COMPLETIONS, MOST_IMAGES_A_COMMAND

if TYPE_CHECKING:
    from ncsn_fast.models.sigma_network import Network
    from ncsn_fast.processes import Place
    from ncsn_fast.sampling.to_disk.job import Job

GRID_IMAGES, GIF_IMAGES = 100, 16


@click.command()
@click.option(
    "--n",
    "-n",
    type=click.IntRange(1, MOST_IMAGES_A_COMMAND),
    required=True,
    help="How many images.",
)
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
    from ncsn_fast.data.arrays import complex_as_channels
    from ncsn_fast.data.pictures import SUFFIXES, encode_grid
    from ncsn_fast.processes import find_place
    from ncsn_fast.sampling.methods import version_1_fast_budget
    from ncsn_fast.sampling.sampler import Sampler
    from ncsn_fast.sampling.to_disk.animation import encode_animation
    from ncsn_fast.sampling.to_disk.sample_files import record_of, sampling_job, write_preview

    if (grid and grid.suffix.lower() not in SUFFIXES) or (gif and gif.suffix.lower() != ".gif"):
        raise ValueError("--grid takes a picture's name, such as grid.png, and --gif a .gif's")
    if grid and out.resolve() in grid.resolve().parents and file_format in (None, "png"):
        raise ValueError(f"put the grid outside {out}, where FID tools would count it as a sample")
    place = find_place(options.pop("device"), options["backend"])
    model = take_model(options)
    if (
        options["method"] == "fast"
        and options["evaluations"] is None
        and record_of(out).is_version_1()
    ):
        options["evaluations"] = version_1_fast_budget(model, options["steps_per_level"])
    sampler = Sampler(model, device=place.device, **options)
    indices, previews = range(first, first + n), [path for path in (grid, gif) if path]
    job = sampling_job(sampler, out, indices, file_format, previews)
    whole = _run(job, model, place, out, progress)
    if whole and grid:
        images = sampler.space.data_to_fractions(complex_as_channels(job.output.head(GRID_IMAGES)))
        write_preview(job.record, grid, lambda file: encode_grid(images, file, grid.suffix))
    if gif and place.rank == 0:
        write_preview(job.record, gif, partial(encode_animation, sampler, indices[:GIF_IMAGES]))


@click.command()
@model_options
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--mask",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="White or true where a pixel is known. A transparent part is the hole.",
)
@click.option("--out", type=PATH, required=True, help="A folder, or a .npy file.")
@click.option(
    "--completions", type=click.IntRange(1, MOST_COMPLETIONS), default=1, help="For each image."
)
@layout_option
@chain_options
def inpaint(images: Path, mask: Path, out: Path, progress: bool | None, **options: Any) -> None:
    """Fill in what a mask leaves open. Run again, it draws only what is missing.

    IMAGES is a picture, an array, or a folder of either.

    \b
    ncsn-fast inpaint fashion shoe.png --mask left_half.png --completions 4 --out completed
    """
    from ncsn_fast.processes import find_place
    from ncsn_fast.sampling.inpainting import Inpainting
    from ncsn_fast.sampling.to_disk.inpaint_files import inpainting_job, read_mask

    if images.is_dir() and out.resolve().is_relative_to(images.resolve()):
        raise ValueError(f"put --out outside {images}, where its images would count as input")
    place = find_place(options.pop("device"), options["backend"])
    model = take_model(options)
    task = Inpainting(model, images, read_mask(mask), device=place.device, **options)
    _run(inpainting_job(task, out), model, place, out, progress)


def _run(job: "Job", model: "Network", place: "Place", out: Path, progress: bool | None) -> bool:
    """Draw this process's share, and say what it did. Returns whether the output is whole."""
    drawn, whole = job.run(place, progress)
    click.echo(f"{drawn} new images in {out}" + f" from rank {place.rank}" * (place.world > 1))
    for precision, count in ncsn_fast.fallback_counts(model).items():
        click.echo(f"{count:,} image-evaluations fell back on {precision}")
    return whole
