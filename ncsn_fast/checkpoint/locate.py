"""From what a user names to a checkpoint file and the config beside it."""

import re
from pathlib import Path

from ncsn_fast.checkpoint.config import config_sections

BUNDLED = Path(__file__).parents[1] / "models"
RUN_MODEL = "model.safetensors"
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")
CONFIG_SUFFIXES = (".yml", ".yaml")


def find_checkpoint(source: str | Path) -> Path:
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


def find_config(checkpoint: Path) -> Path | None:
    files = _visible_files(checkpoint.parent, CONFIG_SUFFIXES)
    if (official := checkpoint.with_name("config.yml")) in files:
        return official
    files = [file for file in files if config_sections(file, str(file))]
    if len(files) > 1:
        raise ValueError(
            f"several configs lie beside {checkpoint}: pass config= with one of "
            f"{_names(files)}, or config=False to use none"
        )
    return files[0] if files else None


def model_files(folder: Path) -> list[Path]:
    """Checkpoints and configs."""
    return _visible_files(folder, CHECKPOINT_SUFFIXES + CONFIG_SUFFIXES) if folder.is_dir() else []


def _visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in suffixes and not file.name.startswith(".") and file.is_file()
    )


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in files)
