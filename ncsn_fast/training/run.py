"""A run's folder. One file holds the whole state, so a kill leaves the old state or the new."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from ncsn_fast.checkpoint.infer import Description
from ncsn_fast.checkpoint.locate import RUN_MODEL
from ncsn_fast.checkpoint.native import read_safetensors, write_native
from ncsn_fast.files import differences
from ncsn_fast.training.learner import Learner
from ncsn_fast.training.recipe import Recipe


class Run:
    def __init__(
        self, folder: Path, recipe: Recipe, data_digest: str, init_digest: str | None
    ) -> None:
        self.folder, self.path = folder, folder / RUN_MODEL
        self.reports = folder / "reports"
        settings = asdict(recipe) | {"data": data_digest, "init": init_digest}
        del settings["steps"]  # a run may be extended
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))

    def stored(self) -> tuple[dict[str, Tensor], int] | None:
        """The tensors and the step to resume from. Refuses a folder that holds anything else."""
        if not self.path.exists():
            if any(file.name[0] != "." and file != self.reports for file in self.folder.glob("*")):
                raise FileExistsError(
                    f"{self.folder} holds files, but no run: choose another folder"
                )
            return None
        tensors, header = read_safetensors(self.path)
        if header is None or "training" not in header:
            raise FileExistsError(f"{self.path} is a model, not a run: choose another folder")
        if changed := differences(header["training"]["settings"], self.settings):
            raise FileExistsError(
                f"{self.folder} holds another run ({changed}): choose another folder"
            )
        return tensors, header["training"]["step"]

    def save(self, learner: Learner, description: Description) -> None:
        training = {"step": learner.step, "settings": self.settings}
        write_native(self.path, description, learner.tensors(), training=training)
