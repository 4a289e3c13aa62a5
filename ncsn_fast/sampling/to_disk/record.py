"""The JSON record of an output's settings, which keeps different runs' images from mixing."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from torch import nn

from ncsn_fast.checkpoint.save import weights_digest
from ncsn_fast.files import atomic_write, differences, reading_json, remove_partials
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.sampling.sampler import Sampler

RECORD_NAME = "ncsn_fast.json"
FORMAT_VERSION = 2
ALIKE_PRECISIONS = ("fp16", "fp32")  # the defaults on a GPU and a CPU, which give the same pictures


def settings_of(sampler: Sampler) -> dict[str, Any]:
    """Return the settings that determine each image, up to rounding.

    The device and the batch size are left out, since they change only the rounding.
    """
    module, architecture = sampler.resolved.score, sampler.resolved.architecture
    assert isinstance(module, nn.Module)
    assert architecture is not None
    schedule = sampler.schedule
    lowest = min(schedule.steps, key=lambda step: step.sigma)  # the first at the last level
    numbers: list[float] = [*(schedule.start or ()), *(schedule.clip or ())]  # type: ignore[list-item]
    for step, level in zip(schedule.steps, sampler.levels.tolist(), strict=True):
        numbers += level, step.step_size, step.noise, step.carry, step.sigma
        numbers += () if step.is_langevins else (step.keep, step.adapts, *step.denoised)
    rounded = [f"{number or 0:.5g}" for number in numbers]
    if isinstance(architecture, Architecture):
        network = {
            "activation": architecture.activation,
            "input_transform": architecture.input_transform,
            "divide_by_sigma": sampler.divisors is not None,
            "circular_convs": sorted(architecture.circular_convs),
        }
    else:
        network = {"architecture": asdict(architecture)}  # type: ignore[dict-item]
    return {
        "format_version": FORMAT_VERSION,
        "model": weights_digest(module),
        **network,
        "seed": sampler.seed,
        "shape": sampler.shape,
        "evaluations": len(schedule.steps),
        "step_size": float(f"{lowest.step_size:.5g}"),
        "chain": hashlib.sha256(" ".join(rounded).encode()).hexdigest()[:16],
        "clamp": sampler.clamp,
        "data_range": sampler.space.data_range,
        "precision": sampler.choice.precision,
    }


class Record:
    """A JSON file of settings. Under "files" it lists the arrays, grids and GIFs that we wrote.

    Hold `lock` to call `claim` or `writing`, which change the record.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, FileLock(path.with_name(f".{path.name}.lock"))

    def claim(self, settings: Mapping[str, Any], occupied: bool, any_precision: bool) -> None:
        """Write the settings to a new record, or raise an error if an existing one differs.

        `occupied` says that images exist already, which is an error if there is no record. With
        `any_precision`, the precision is not compared if the record's is fp16 or fp32.
        """
        remove_partials(self.path.parent, self.path.name.__eq__)
        asked = json.loads(json.dumps(settings))
        if not self.path.exists():
            if occupied:
                raise FileExistsError(
                    f"some of this output exists, but {self.path.name} does not, so it was drawn "
                    "from other inputs or settings: choose another --out"
                )
            self._store(asked | {"files": []})
            return
        stored = self._stored()
        with reading_json(self.path):
            stored = _as_current_version(stored, asked)
        if any_precision and stored.get("precision") in ALIKE_PRECISIONS:
            del asked["precision"]
        if changed := differences(stored, asked):
            raise FileExistsError(
                f"{self.path} records another run ({changed}): choose another --out"
            )

    def is_version_1(self) -> bool:
        return self.path.exists() and self._stored().get("format_version") == 1

    def lists(self, path: Path) -> bool | None:
        """Whether the record lists this file with its present contents, so that we wrote it.

        Returns None if that is unknown, because the record began without a list of files.
        """
        stored = self._stored() if self.path.exists() else {"files": []}
        versions = [entry for entry in stored.get("files", ()) if entry.startswith(f"{path.name} ")]
        if not versions and ("files" not in stored or stored.get("began_unlisted")):
            return None
        with path.open("rb") as file:
            return _fingerprint(path, file) in versions

    @contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        """Write a file as `atomic_write` does, and list it in the record before it is renamed."""
        with atomic_write(path) as file:
            yield file
            file.seek(0)
            stored, entries = self._stored(), {_fingerprint(path, file)}
            if path.exists():  # list the old file too, since a kill before the rename leaves it
                with path.open("rb") as old:
                    entries.add(_fingerprint(path, old))
            if "files" not in stored:
                stored |= {"files": [], "began_unlisted": True}
            self._store(stored | {"files": sorted(entries.union(stored["files"]))})

    def _stored(self) -> dict[str, Any]:
        with reading_json(self.path):
            stored: dict[str, Any] = json.loads(self.path.read_bytes())
            if not all(isinstance(entry, str) for entry in stored.get("files", ())):
                raise TypeError("files must be a list of strings")
        return stored

    def _store(self, contents: Mapping[str, Any]) -> None:
        with atomic_write(self.path) as file:
            file.write(json.dumps(contents, indent=2).encode())


def _as_current_version(stored: dict[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a version 1 record to the current format. Others are returned unchanged.

    For a model with a data range, version 1 holds the chain in fractions of that range.
    """
    if stored.get("format_version") != 1:
        return stored
    stored = stored | {"format_version": FORMAT_VERSION}
    if stored["data_range"] and not stored["input_transform"]:
        low, high = stored["data_range"]
        stored["step_size"] *= (high - low) ** 2
        # The chain's hash cannot be converted, so it is taken to match if the step size does.
        if math.isclose(stored["step_size"], asked["step_size"], rel_tol=2e-4):
            stored |= {name: asked[name] for name in ("step_size", "chain")}
    return stored


def _fingerprint(path: Path, file: Any) -> str:
    return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
