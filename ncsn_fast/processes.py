"""This process's place among those that torchrun started."""

import os
from typing import NamedTuple

import torch

from ncsn_fast.backends.choice import resolve_device


class Place(NamedTuple):
    rank: int
    world: int
    device: torch.device


def find_place(device: torch.device | str | None, backend: str | None = None) -> Place:
    """Return this process's rank, the number of processes, and its device.

    Under torchrun, a GPU that is not named by its index is chosen by the local rank.
    """
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    resolved = resolve_device(device, backend)
    unnamed = device is None or torch.device(device).index is None
    if resolved.type != "cpu" and unnamed and "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        resolved = torch.device(resolved.type, index)
    return Place(rank, world, resolved)
