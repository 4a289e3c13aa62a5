"""A run's folder. One file holds the whole state, so a kill leaves the old state or the new."""

import json
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ncsn_fast.arguments import whole_number
from ncsn_fast.checkpoint.description import Description
from ncsn_fast.checkpoint.locate import RUN_MODEL
from ncsn_fast.checkpoint.native import read_safetensors, write_native
from ncsn_fast.files import differences, reading_json
from ncsn_fast.training.learner import Learner
from ncsn_fast.training.recipe import Recipe

RETUNABLE = ("learning_rate", "batch_size")  # what `retune` lets a resumed run change


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    step: int
    scale: int | None  # what the data's values were divided by; None is their type's full scale


class Run:
    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        data_digest: str,
        init_digest: str | None,
        given: Collection[str],
        retune: bool,
    ) -> None:
        """Collect the settings that a run already in `folder` must match to be resumed.

        `given` names the settings that the user chose. With `retune`, those of them that are
        RETUNABLE need not match.
        """
        self.retunable = tuple(name for name in RETUNABLE if name in given)
        self.free = self.retunable if retune else ()
        self.folder, self.path = folder, folder / RUN_MODEL
        self.reports = folder / "reports"
        settings = asdict(recipe) | {"data": data_digest, "init": init_digest}
        del settings["steps"]  # a run may be extended
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))

    def stored(self) -> Stored | None:
        """Return the state to resume from, or None for a new run.

        Raises an error if the folder holds another run, or other files and no run.
        """
        if not self.path.exists():
            if any(file.name[0] != "." and file != self.reports for file in self.folder.glob("*")):
                raise FileExistsError(
                    f"{self.folder} holds files, but no run: choose another folder"
                )
            return None
        tensors, header = read_safetensors(self.path)
        if header is None or "training" not in header:
            raise FileExistsError(f"{self.path} is a model, not a run: choose another folder")
        with reading_json(self.path):
            training = header["training"]
            changed = differences(
                training["settings"], {k: v for k, v in self.settings.items() if k not in self.free}
            )
            stored = Stored(tensors, whole_number("step", training["step"]), training.get("scale"))
        if changed:
            could_retune = all(part.startswith(self.retunable) for part in changed.split("; "))
            raise FileExistsError(
                f"{self.folder} holds another run ({changed}): choose another folder"
                + ", or pass retune=True to go on with these" * could_retune
            )
        return stored

    def save(self, learner: Learner, description: Description, scale: int | None) -> None:
        training = {"step": learner.step, "settings": self.settings, "scale": scale}
        write_native(self.path, description, learner.tensors(), training=training)
