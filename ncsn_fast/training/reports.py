"""How a run is doing: the held-out loss at each noise level, and a grid of samples."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import complex_as_channels
from ncsn_fast.data.pictures import grid, save_grid
from ncsn_fast.files import atomic_write
from ncsn_fast.models.sigma_network import Network, SigmaNetwork
from ncsn_fast.names import BackendName
from ncsn_fast.runtime.accelerated import accelerate
from ncsn_fast.sampling.sampler import sample
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.score_matching import denoising_loss

HELD_OUT_EVALUATIONS = 2048
GRID_IMAGES, GRID_EVALUATIONS = 16, 50
SIGMA_LEVELS = 32  # the most levels to report for a `SigmaNetwork`, which has a thousand or so


def _backend(model: Network) -> BackendName | None:
    """Choose the back end for a report: the default on the CPU, and plain torch elsewhere.

    A fault in a GPU kernel can end the process, which is too much to risk for a report.
    """
    return None if next(model.parameters()).is_cpu else "torch"


def reported_levels(model: Network) -> list[int]:
    assert model.sigmas is not None
    count = (
        min(len(model.sigmas), SIGMA_LEVELS)
        if isinstance(model, SigmaNetwork)
        else len(model.sigmas)
    )
    return np.linspace(0, len(model.sigmas) - 1, count).round().astype(int).tolist()


@torch.no_grad()
def held_out_losses(model: Network, x: Tensor) -> list[float]:
    """Return the denoising loss per value of x, at each reported noise level.

    A network whose score is zero gets about 0.5.
    """
    sigmas, score = model.sigmas, accelerate(model, backend=_backend(model), frozen=True)
    assert sigmas is not None
    levels = torch.tensor(reported_levels(model), device=sigmas.device)[:, None]
    x = x[: max(1, HELD_OUT_EVALUATIONS // len(levels))].to(sigmas.device)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    labels = sigmas[levels] if isinstance(model, SigmaNetwork) else levels
    losses = [
        denoising_loss(lambda y, label=label: score(y, label), x, sigmas[level], noise=noise)  # type: ignore[misc]
        for level, label in zip(levels, labels, strict=True)
    ]
    return (torch.stack(losses) / x[0].numel()).tolist()


def write_report(
    folder: Path, step: int, model: Network, held_out: Tensor | None, board: Any
) -> None:
    """Write a step's held-out losses as a CSV file, and a grid of samples as a PNG.

    They also go to `board`, a TensorBoard writer, unless that is None.
    """
    assert model.sigmas is not None
    if held_out is not None:
        losses = dict(zip(reported_levels(model), held_out_losses(model, held_out), strict=True))
        rows = [f"{level},{model.sigmas[level]:.6g},{loss:.6g}" for level, loss in losses.items()]
        with atomic_write(folder / f"held_out_{step:06}.csv") as file:
            file.write("\n".join(["level,sigma,loss", *rows, ""]).encode())
        if board:
            board.add_scalar("held_out/mean", np.mean([*losses.values()]), step)
            for level, loss in losses.items():
                board.add_scalar(f"held_out_levels/{level:04}", loss, step)
    chain: dict[str, Any] = {"method": "fast"}
    # For a `SigmaNetwork`, "fast" solves an ODE, which leaves noise until it is well trained.
    if isinstance(model, SigmaNetwork):
        chain = {"method": "ancestral", "evaluations": min(GRID_EVALUATIONS, len(model.sigmas))}
    try:
        images = sample(
            model, GRID_IMAGES, seed=0, backend=_backend(model), progress=False, **chain
        )
    except FloatingPointError:
        return  # an untrained model's chain may diverge, which is no reason to stop training
    images = ChainSpace(data_range=model.sampling.data_range).data_to_fractions(
        complex_as_channels(images)
    )
    save_grid(images, folder / f"samples_{step:06}.png")
    if board:
        board.add_image("samples", np.asarray(grid(images).convert("RGB")), step, dataformats="HWC")
