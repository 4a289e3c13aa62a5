"""Finds the checkpoint file that a user's path or name means, and the config beside it."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ncsn_fast.checkpoint.config import NCSN_ONLY, is_ncsn_config, read_config
from ncsn_fast.checkpoint.yaml_file import read_head, read_yaml

BUNDLED = Path(__file__).parents[1] / "models"
RUN_MODEL = "model.safetensors"
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")
CONFIG_SUFFIXES = (".yml", ".yaml")
HUB_NAME = re.compile(r"[\w-]+/[\w-]+")
# A YAML file with none of these keys belongs to some other program.
NCSN_KEYS = re.compile("|".join(key.partition(".")[2] for key in NCSN_ONLY).encode())


def find_checkpoint(source: str | Path) -> Path:
    """Return the checkpoint that a file, a folder or a bundled model's name stands for.

    In a folder, that is checkpoint.pth, else the checkpoint_N with the highest N, else
    model.safetensors, else the only checkpoint there.
    """
    path = Path(source).expanduser()
    bundled = {file.stem: file for file in BUNDLED.glob("*.safetensors")}
    if path.is_file():
        return path
    files = _visible_files(path, CHECKPOINT_SUFFIXES) if path.is_dir() else []
    if not files:
        if str(source) in bundled:
            return bundled[str(source)]
        if path.is_dir():
            raise FileNotFoundError(f"{path} holds no {', '.join(CHECKPOINT_SUFFIXES)} file")
        raise FileNotFoundError(
            f"{path} is no file, folder or bundled model (those are: {', '.join(bundled)})"
            + f". For the Hugging Face Hub, write hf://{source}"
            * bool(HUB_NAME.fullmatch(str(source)))
        )
    if path / "checkpoint.pth" in files:
        return path / "checkpoint.pth"
    steps = {
        int(match[1]): file
        for file in files
        if (match := re.fullmatch(r"checkpoint_(\d+)", file.stem))
    }
    if steps:
        return steps[max(steps)]
    if path / RUN_MODEL in files:
        return path / RUN_MODEL
    if len(files) > 1:
        raise ValueError(f"{path} holds several checkpoints; name one of {_names(files)}")
    return files[0]


def find_config(
    checkpoint: Path, fits: Callable[[Mapping[str, Any]], bool], skipped: Collection[str]
) -> Path | None:
    """Return the NCSN config in the checkpoint's folder, or None if there is none.

    Only configs whose fields `fits` accepts count. config.yml wins; without it, several are an
    error.
    """
    files = _visible_files(checkpoint.parent, CONFIG_SUFFIXES)
    files.sort(key=lambda file: file.name != "config.yml")
    fitting = []
    for file in files:
        text = read_head(file).replace(b"\0", b"")  # so that the search works on UTF-16 too
        if not NCSN_KEYS.search(text) or not is_ncsn_config(content := read_yaml(file)):
            continue
        if fits(read_config(content, file.name, skipped)):
            if file.name == "config.yml":
                return file
            fitting.append(file)
    if len(fitting) > 1:
        raise ValueError(
            f"several configs lie beside {checkpoint}: pass config= with one of "
            f"{_names(fitting)}, or config=False to use none"
        )
    return fitting[0] if fitting else None


def model_files(folder: Path) -> list[Path]:
    """List the checkpoints and configs in a folder, which need not exist."""
    return _visible_files(folder, CHECKPOINT_SUFFIXES + CONFIG_SUFFIXES) if folder.is_dir() else []


def _visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in suffixes and not file.name.startswith(".") and file.is_file()
    )


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in files)
