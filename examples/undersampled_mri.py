"""Reconstruct images from a quarter of the rows of their Fourier transforms, as in fast MRI.

    python examples/undersampled_mri.py --out undersampled_mri.png

The bundled model knows garments and not anatomy, so the true images are its own samples.
"""

import click
import torch
from torch import Tensor

import ncsn_fast

FREQUENCIES = [-7, -1, 0, 1, 2, 4, 11]  # the 7 of 28 rows of k-space that are measured
NOISE, SAMPLES = 0.02, 4


def scan(images: Tensor) -> Tensor:
    return torch.fft.fft2(images, norm="ortho")[:, :, FREQUENCIES]


def zero_filled(measured: Tensor, like: Tensor) -> Tensor:
    spectrum = torch.zeros_like(like, dtype=measured.dtype)
    spectrum[:, :, FREQUENCIES] = measured
    return torch.fft.ifft2(spectrum, norm="ortho").abs()


@click.command(help=__doc__)
@click.option("--out", default="undersampled_mri.png")
@click.option("--n", default=8)
def main(out: str, n: int) -> None:
    torch.manual_seed(0)
    model = ncsn_fast.load("fashion")
    truth = ncsn_fast.sample(model, n, method="fast")
    measured = scan(truth) + NOISE * torch.randn_like(scan(truth))

    drawn = ncsn_fast.restore(model, measured, scan, noise=NOISE, samples=SAMPLES)
    drawn = drawn.unflatten(0, (n, SAMPLES))

    rows = {
        "zero-filled": zero_filled(measured, truth),
        "one reconstruction": drawn[:, 0],
        f"the mean of {SAMPLES}": drawn.mean(1),
    }
    for name, images in rows.items():
        print(f"{name}: {-10 * (images - truth).square().mean((1, 2, 3)).log10().mean():.1f} dB")
    ncsn_fast.save_images(torch.cat([truth, *rows.values()]), out, columns=n)


if __name__ == "__main__":
    main()
