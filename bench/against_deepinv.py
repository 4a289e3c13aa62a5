"""`restore` against deepinv's DiffPIR and DPS, on the bundled model and Fashion-MNIST.

    python -m bench.against_deepinv DATA

DATA holds Fashion-MNIST's .gz files. Each peer's options are tuned for each operator on other
images, and it is timed on the plain module. `restore` runs with its defaults.
"""

import json
import time
from functools import partial
from itertools import product
from pathlib import Path

import click
import deepinv
import torch
import torch.nn.functional as F
from torch import nn

import ncsn_fast
from bench import machine
from bench.judge import read_split
from ncsn_fast.data.pictures import save_grid

NOISE, SCORED, TUNED_ON, DPS_STEPS = 0.03, 16, 6, 200
PICTURE = Path(__file__).parents[1] / "docs/images/restore.png"
ROWS_OF_K_SPACE = [-7, -1, 0, 1, 2, 4, 11]
STREAK = torch.eye(7)[None, None] / 7


class PlainDenoiser(nn.Module):
    """NCSNv2 estimates the noise without being told its level, so any sigma will do."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, sigma, **_):
        sigma = torch.as_tensor(sigma, dtype=x.dtype).view(-1, 1, 1, 1)
        return x + sigma * self.network.sigmas[0] * self.network(x, 0)


def operators():
    mask = torch.zeros(1, 1, 28, 28)
    mask[:, :, ROWS_OF_K_SPACE] = 1
    physics = deepinv.physics

    def scan(x, **_):
        spectrum = mask * torch.fft.fft2(x, norm="ortho")
        return torch.cat([spectrum.real, spectrum.imag], 1)

    def unscan(y, **_):
        return torch.fft.ifft2(mask * torch.complex(y[:, :1], y[:, 1:]), norm="ortho").real

    found = {
        "enlargement by 4": physics.Downsampling((1, 28, 28), "bilinear", factor=4),
        "motion blur": physics.BlurFFT((1, 28, 28), STREAK),
        "a quarter of k-space": physics.LinearPhysics(A=scan, A_adjoint=unscan),
        "saturated blur": physics.Physics(
            A=lambda x, **_: torch.tanh(4 * F.conv2d(x, STREAK, padding=3))
        ),
    }
    for each in found.values():
        each.set_noise_model(physics.GaussianNoise(NOISE))
    return found


def diffpir(denoiser, measured, physics, **options):
    solver = deepinv.sampling.DiffPIR(denoiser, deepinv.optim.L2(), NOISE, **options)
    return solver(measured, physics, seed=1, x_init=torch.full([len(measured), 1, 28, 28], 0.5))


def dps(denoiser, measured, physics, **options):
    solver = deepinv.sampling.DPS(
        denoiser, num_steps=DPS_STEPS, dtype=torch.float32, rng=torch.Generator(), **options
    )
    return solver(measured, physics, x_init=(len(measured), 1, 28, 28), seed=1)


PEERS = {
    "DiffPIR": (diffpir, {"lambda_": (0.5, 1, 2.5), "zeta": (1,)}),  # less zeta only loses
    "DPS": (dps, {"weight": (60, 150, 400)}),
}


def psnr(found, truth):
    errors = (found.detach().clamp(0, 1) - truth).square().mean((1, 2, 3))
    return -10 * errors.log10().mean().nan_to_num(0).item()


def tuned(solve, grid, denoiser, physics, truth):
    measured, scores = physics(truth), {}
    for values in product(*grid.values()):
        options = dict(zip(grid, values, strict=True))
        scores[psnr(solve(denoiser, measured, physics, **options), truth)] = options
    print({round(score, 1): options for score, options in scores.items()}, flush=True)
    return scores[max(scores)]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@torch.no_grad()
def main(data):
    torch.manual_seed(0)
    truth, others = read_split(data, "t10k")[0][: SCORED + TUNED_ON].split(SCORED)
    model = ncsn_fast.load("fashion")
    plain = PlainDenoiser(
        ncsn_fast.load("fashion").requires_grad_(False).to(memory_format=torch.channels_last)
    )
    fast, rows, pictures = PlainDenoiser(ncsn_fast.accelerate(model)), [], [truth]
    for name, physics in operators().items():
        measured = physics(truth)
        solvers = {"restore": (partial(ncsn_fast.restore, model, seed=1), {})}
        for peer, (solve, grid) in PEERS.items():
            if peer == "DPS" or isinstance(physics, deepinv.physics.LinearPhysics):
                solvers[peer] = partial(solve, plain), tuned(solve, grid, fast, physics, others)
        for solver, (solve, options) in solvers.items():
            start = time.perf_counter()
            found = solve(measured, physics, **options)
            figures = {
                "seconds": round(time.perf_counter() - start, 1),
                "dB": round(psnr(found, truth), 2),
            }
            rows.append({"operator": name, "solver": solver, **options, **figures})
            pictures += [found] * (solver == "restore")
            print(rows[-1], flush=True)
    lines = ",\n  ".join(map(json.dumps, rows))
    described = json.dumps(machine.describe() | {"deepinv": deepinv.__version__})
    (machine.RESULTS / "against_deepinv.json").write_text(
        f'{{"machine": {described},\n "rows": [\n  {lines}\n]}}\n'
    )
    save_grid(torch.cat(pictures), PICTURE, SCORED)


if __name__ == "__main__":
    main()
