"""The official sampling function, with its signature, random stream and return value."""

import math

import torch
from torch import Tensor, nn

from ncsn_fast.models.live import nominal_architecture
from ncsn_fast.models.model import Score
from ncsn_fast.models.settings import Ladder
from ncsn_fast.runtime.accelerated import Accelerated, accelerate
from ncsn_fast.sampling.module_score import ModuleScore


@torch.no_grad()
def anneal_Langevin_dynamics(
    x_mod: Tensor,
    scorenet: Score,
    sigmas: Ladder,
    n_steps_each: int = 200,
    step_lr: float = 0.000008,
    final_only: bool = False,
    verbose: bool = False,
    denoise: bool = True,
) -> list[Tensor]:
    """Run NCSNv2's official sampling function, with its arguments and torch's random stream.

    Args:
        x_mod: The starting state `[N, C, H, W]`.
        scorenet: A module, which is accelerated, or any function `scorenet(x, labels)`.
        sigmas: The noise levels, from the highest to the lowest.
        n_steps_each: The number of Langevin steps at each noise level.
        step_lr: The size of a step at the lowest level.
        final_only: Whether to return the last state alone.
        verbose: Whether to print the norms of the score, the state and the noise at each step.
        denoise: Whether to end with a step that removes the remaining noise.

    Returns:
        The state after every step, unclamped and on the CPU.
    """
    ladder = [float(sigma) for sigma in sigmas]
    if isinstance(scorenet, nn.Module):
        if not isinstance(scorenet, Accelerated):
            scorenet = accelerate(scorenet, frozen=True)  # no user code runs below
        scorenet = as_score(scorenet, x_mod, ladder)
    x, states = x_mod, []
    for level, sigma in enumerate(ladder):
        labels = torch.full((len(x),), level, device=x.device)
        step_size = step_lr * (sigma / ladder[-1]) ** 2
        for _ in range(n_steps_each):
            score, z = scorenet(x, labels), torch.randn_like(x)
            x = torch.add(x, score, alpha=step_size).add_(z, alpha=math.sqrt(2 * step_size))
            if not final_only:
                states.append(x.cpu())
            if verbose:
                norms = [tensor.flatten(1).norm(dim=1).mean().item() for tensor in (score, x, z)]
                print(
                    f"level: {level}, step_size: {step_size:.4g}, score norm: {norms[0]:.4g}, "
                    f"image norm: {norms[1]:.4g}, noise norm: {norms[2]:.4g}"
                )
        if not x.isfinite().all():
            raise FloatingPointError(f"the chain diverged at level {level} (sigma {sigma:.4g})")
    if denoise:
        labels = torch.full((len(x),), len(ladder) - 1, device=x.device)
        x = x + ladder[-1] ** 2 * scorenet(x, labels)
        states.append(x.cpu())
    return [x.cpu()] if final_only else states


def as_score(network: Accelerated, x: Tensor, ladder: list[float]) -> Score:
    """Return the network as a score function.

    If it is a fork that leaves the division by sigma to its sampler, that division is added.
    """
    architecture = nominal_architecture(network.module)
    if architecture is None or architecture.conditional or len(ladder) == 1:
        return network
    score = ModuleScore(network.module, architecture, tuple(x.shape), x.device)
    if score.ends_in_division or score.reads_labels:
        return network
    divisors = x.new_tensor(ladder) / architecture.unit
    return lambda x, labels: network(x, labels) / divisors[labels].view(-1, 1, 1, 1)
