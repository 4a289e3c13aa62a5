"""Inpainting and interpolation with the bundled model.

python examples/editing.py --out pictures
"""

from pathlib import Path

import click
import torch

import ncsn_fast


@click.command(help=__doc__)
@click.option("--out", type=Path, default=".")
@click.option("--rows", default=4)
def main(out: Path, rows: int) -> None:
    model = ncsn_fast.load("fashion")
    images = ncsn_fast.sample(model, rows, seed=1)
    left_half = torch.arange(28) < 14
    completed = ncsn_fast.inpaint(model, images, left_half, completions=7, seed=0)
    given = torch.where(left_half, images, 0.5)
    sheet = torch.cat([given[:, None], completed.unflatten(0, (rows, 7))], dim=1)
    ncsn_fast.save_images(sheet.flatten(0, 1), out / "inpainting.png", columns=8)
    paths = [ncsn_fast.interpolate(model, 8, seed=seed) for seed in range(rows)]
    ncsn_fast.save_images(torch.cat(paths), out / "interpolation.png", columns=8)


if __name__ == "__main__":
    main()
