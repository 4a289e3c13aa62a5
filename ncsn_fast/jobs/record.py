"""The record of what a folder's images are, which keeps runs from mixing."""

import hashlib
import json
from pathlib import Path
from typing import Any

from torch import nn

from ncsn_fast.checkpoint.save import weights_digest
from ncsn_fast.files import atomic_write, differences, remove_partials
from ncsn_fast.sampling.sampler import Sampler

RECORD_NAME = "ncsn_fast.json"
FORMAT_VERSION = 1


def settings_of(sampler: Sampler) -> dict[str, Any]:
    """All that decides image k beyond rounding. The device and the batch size do not."""
    module, architecture = sampler.subject.score, sampler.subject.architecture
    assert isinstance(module, nn.Module)
    assert architecture is not None
    schedule = sampler.schedule
    lowest = max(schedule.steps, key=lambda step: step.level)  # the first at the last level
    rounded = [
        f"{value:.5g}" for step in schedule.steps for value in (*step, schedule.sigmas[step.level])
    ]
    return {
        "format_version": FORMAT_VERSION,
        "model": weights_digest(module),
        "activation": architecture.activation,
        "input_transform": architecture.input_transform,
        "divide_by_sigma": architecture.divide_by_sigma,
        "circular_convs": sorted(architecture.circular_convs),
        "seed": sampler.seed,
        "shape": sampler.shape,
        "evaluations": len(schedule.steps),
        "step_size": float(f"{lowest.step_size:.5g}"),
        "chain": hashlib.sha256(" ".join(rounded).encode()).hexdigest()[:16],
        "clamp": sampler.clamp,
        "data_range": sampler.space.data_range,
        "precision": sampler.choice.precision,
    }


def claim(record: Path, settings: dict[str, Any], occupied: bool) -> None:
    """Write the record, or check the one that is there. Call it under the folder's lock."""
    remove_partials(record.parent, record.name.__eq__)
    text = json.dumps(settings, indent=2)
    if record.exists():
        if changed := differences(json.loads(record.read_bytes()), json.loads(text)):
            raise FileExistsError(f"{record} records another run ({changed}): choose another --out")
    elif occupied:
        raise FileExistsError(f"the output exists, without {record.name}: choose another --out")
    else:
        with atomic_write(record) as file:
            file.write(text.encode())
