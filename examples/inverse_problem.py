"""Recover an image from a quarter as many random measurements, y = A x, in two ways.

Both add a multiple of the likelihood's score, A'(y - A x) / sigma^2, to the network's.

    python examples/inverse_problem.py --out inverse_problem.png
"""

import click
import torch
from torch import Tensor

import ncsn_fast
from ncsn_fast.data.pictures import save_grid

TRUST = 8  # in the measurements; with the step of about sigma^2 / 10, a step nearly meets them


class Measurement:
    def __init__(self, truth: Tensor) -> None:
        values = truth[0].numel()
        self.matrix = torch.linalg.qr(torch.randn(values, values // 4)).Q.T
        self.y = truth.flatten(1) @ self.matrix.T

    def residual(self, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """A'(y - A x)."""
        matrix = self.matrix.to(x)
        return ((self.y[rows].to(x) - x.flatten(1) @ matrix.T) @ matrix).view_as(x)


def with_a_callback(model: torch.nn.Module, measurement: Measurement) -> Tensor:
    def pull(x: Tensor, info) -> Tensor:
        return x + TRUST * info.step_size / info.sigma**2 * measurement.residual(x, info.indices)

    return ncsn_fast.sample(model, len(measurement.y), callback=pull)


@torch.no_grad()
def with_your_own_loop(model: torch.nn.Module, measurement: Measurement) -> Tensor:
    score = ncsn_fast.accelerate(model)  # the one line that changes
    settings, sigmas = model.sampling, score.sigmas
    x = torch.rand(len(measurement.y), *settings.shape, device=sigmas.device)
    for level, sigma in enumerate(sigmas):
        size = settings.step_size * (sigma / sigmas[-1]) ** 2
        for _ in range(settings.steps_per_level):
            drift = score(x, level) + TRUST * measurement.residual(x) / sigma**2
            x = x + size * drift + (2 * size).sqrt() * torch.randn_like(x)
    return x.clamp(0, 1).cpu()


@click.command(help=__doc__)
@click.option("--out", default="inverse_problem.png")
@click.option("--n", default=8)
def main(out: str, n: int) -> None:
    torch.manual_seed(0)
    model = ncsn_fast.load("fashion", device="cuda" if torch.cuda.is_available() else "cpu")
    truth = ncsn_fast.sample(model, n)
    measurement = Measurement(truth)
    rows = {
        "least squares": measurement.residual(torch.zeros_like(truth)),
        "callback": with_a_callback(model, measurement),
        "own loop": with_your_own_loop(model, measurement),
    }
    for name, images in rows.items():
        print(f"{name}: rms error {(images - truth).square().mean().sqrt():.3f}")
    save_grid(torch.cat([truth, *rows.values()]), out, columns=n)


if __name__ == "__main__":
    main()
