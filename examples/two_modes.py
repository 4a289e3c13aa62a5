"""Why anneal? Song & Ermon's two-mode mixture (arXiv:1907.05600).

python examples/two_modes.py --out two_modes.png
"""

import click
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import ncsn_fast
from ncsn_fast.score_matching import energy_score, langevin_dynamics, sliced_loss

WEIGHTS = torch.tensor([0.8, 0.2])
CENTRES = torch.tensor([[5.0, 5.0], [-5.0, -5.0]])
SIGMAS = 20 ** torch.linspace(1, 0, 10)
POINTS, STEP_SIZE, REACH = 1280, 0.05, 8


def draw(count: int) -> Tensor:
    return CENTRES[torch.multinomial(WEIGHTS, count, replacement=True)] + torch.randn(count, 2)


def true_score(x: Tensor, sigma: Tensor | float = 1.0) -> Tensor:
    def energy(x: Tensor) -> Tensor:
        squares = (x[:, None] - CENTRES).square().sum(2)
        return -(WEIGHTS.log() - squares / (2 * sigma**2)).logsumexp(1)

    return energy_score(energy)(x)


def start() -> Tensor:
    return REACH * (2 * torch.rand(POINTS, 2) - 1)


def plain() -> Tensor:
    return langevin_dynamics(true_score, start(), 1000, STEP_SIZE)


def annealed() -> Tensor:
    return ncsn_fast.sample(
        lambda x, labels: true_score(x, SIGMAS[labels, None]),
        POINTS,
        init=start(),
        sigmas=SIGMAS,
        steps_per_level=100,
        step_size=STEP_SIZE,
    )


def heavy_share(points: Tensor) -> float:
    return (points.sum(1) > 0).float().mean().item()


def learn_score(steps: int) -> nn.Module:
    network = nn.Sequential(
        nn.Linear(2, 128), nn.Softplus(), nn.Linear(128, 128), nn.Softplus(), nn.Linear(128, 2)
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        sliced_loss(network, draw(128)).backward()
        optimizer.step()
    return network.requires_grad_(False)


@click.command(help=__doc__)
@click.option("--out", default="two_modes.png")
@click.option("--steps", default=10_000, help="Training steps of the learned score.")
def main(out: str, steps: int) -> None:
    torch.manual_seed(0)
    fields = {"true score": true_score, "learned score": learn_score(steps)}
    clouds = {"data": draw(POINTS), "plain Langevin": plain(), "annealed": annealed()}
    figure = Figure(figsize=(15, 3.2), layout="constrained")
    panels = figure.subplots(1, 5, sharex=True, sharey=True, subplot_kw={"aspect": "equal"})
    grid = torch.cartesian_prod(*[torch.linspace(-REACH, REACH, 17)] * 2)
    for panel, (title, score) in zip(panels[:2], fields.items(), strict=True):
        panel.scatter(*clouds["data"].T, s=1, color="orange")
        panel.quiver(*grid.T, *score(grid).detach().T, scale=150)
        panel.set_title(title)
    for panel, (title, points) in zip(panels[2:], clouds.items(), strict=True):
        panel.scatter(*points.T, s=1)
        panel.set_title(f"{title}\n{heavy_share(points):.2f} in the heavy mode", size=11)
    figure.savefig(out, dpi=70)


if __name__ == "__main__":
    main()
