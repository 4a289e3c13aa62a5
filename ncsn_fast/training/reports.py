"""How a run is doing: the held-out loss at each noise level, and a grid of samples."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import complex_as_channels
from ncsn_fast.data.pictures import grid, save_grid
from ncsn_fast.files import atomic_write
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.runtime.accelerated import accelerate
from ncsn_fast.sampling.sampler import sample
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.score_matching import ladder_loss

HELD_OUT_EVALUATIONS = 2048
GRID_IMAGES = 16


def _backend(model: ScoreNetwork) -> str | None:
    """A fault in a GPU kernel can end the process, which is too much to risk for a report."""
    return None if model.begin_conv.weight.is_cpu else "torch"


@torch.no_grad()
def held_out_losses(model: ScoreNetwork, x: Tensor) -> list[float]:
    """A value's share of the denoising loss at each level: 0.5 for a score of zero."""
    sigmas, score = model.sigmas, accelerate(model, backend=_backend(model), frozen=True)
    assert sigmas is not None
    x = x[: max(1, HELD_OUT_EVALUATIONS // len(sigmas))].to(sigmas.device)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    levels = torch.arange(len(sigmas), device=x.device)[:, None]
    losses = [ladder_loss(score, x, sigmas, labels=level, noise=noise) for level in levels]
    return (torch.stack(losses) / x[0].numel()).tolist()


def write_report(
    folder: Path, step: int, model: ScoreNetwork, held_out: Tensor | None, board: Any
) -> None:
    """`board` is a TensorBoard writer, or None."""
    assert model.sigmas is not None
    if held_out is not None:
        losses = held_out_losses(model, held_out)
        rows = [
            f"{level},{model.sigmas[level]:.6g},{loss:.6g}" for level, loss in enumerate(losses)
        ]
        with atomic_write(folder / f"held_out_{step:06}.csv") as file:
            file.write("\n".join(["level,sigma,loss", *rows, ""]).encode())
        if board:
            board.add_scalar("held_out/mean", np.mean(losses), step)
            for level, loss in enumerate(losses):
                board.add_scalar(f"held_out_levels/{level:04}", loss, step)
    try:
        images = sample(
            model, GRID_IMAGES, seed=0, method="fast", backend=_backend(model), progress=False
        )
    except FloatingPointError:
        return  # an untrained model's chain may diverge, which is no reason to stop training
    images = ChainSpace(data_range=model.sampling.data_range).data_to_fractions(
        complex_as_channels(images)
    )
    save_grid(images, folder / f"samples_{step:06}.png")
    if board:
        board.add_image("samples", np.asarray(grid(images).convert("RGB")), step, dataformats="HWC")
