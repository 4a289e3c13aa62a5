"""A GIF of chains on their way from noise to pictures."""

from typing import IO

import torch
from torch import Tensor

from ncsn_fast.data.pictures import grid
from ncsn_fast.sampling.chain import StepInfo
from ncsn_fast.sampling.sampler import Sampler

FRAMES, FRAME_MS, LAST_FRAME_MS = 60, 60, 2000


def encode_animation(sampler: Sampler, indices: range, file: IO[bytes]) -> None:
    """Sample these images again with the same noise, and write their progress as a GIF grid."""
    space, steps = sampler.space, len(sampler.schedule.steps)
    shown = range(steps - 1, -1, -max(1, steps // FRAMES))
    states: dict[int, dict[int, Tensor]] = {step: {} for step in sorted(shown)}

    def keep(x: Tensor, info: StepInfo) -> None:
        if info.step in states:
            states[info.step].update(
                zip(
                    info.indices.tolist(),
                    space.data_to_fractions(space.to_data(x, True)).cpu(),
                    strict=True,
                )
            )

    sampler.changed(sampler.schedule, keep).collect(indices, progress=False)
    first, *rest = (grid(torch.stack(list(state.values()))) for state in states.values())
    durations = [FRAME_MS] * len(rest) + [LAST_FRAME_MS]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
