"""Which files of a folder are its images."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ncsn_fast.data.arrays import ARRAY_SUFFIXES, NoImages, read_array
from ncsn_fast.data.pictures import SUFFIXES

# Image formats that we cannot decode. To pass over them would train on a part of the data.
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dcm", ".exr", ".nii")


def image_files(folder: Path) -> list[Path]:
    """All pictures or all arrays, in a fixed order."""
    files = sorted(_visible_files(folder, ancestors=frozenset()))
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    converted = {picture.with_suffix("") for picture in pictures}
    for file in files:
        if file.suffix.lower() in UNREADABLE_SUFFIXES and file.with_suffix("") not in converted:
            raise ValueError(f"cannot read the image {file}: convert it to PNG, TIFF or .npy")

    idx = [file for file in files if file.name.startswith("train-images")][:1]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]
    dimensions = {file: _dimensions(file, may_be_other=bool(pictures)) for file in arrays}
    # A table of labels also has two dimensions, but lies alone or beside a stack of images.
    stacks = [file for file in arrays if dimensions[file] > 2]
    planes = [file for file in arrays if dimensions[file] == 2]
    arrays = stacks + planes if len(planes) > max(1, len(stacks)) else stacks
    arrays = sorted(arrays) or [file for file in idx if file.suffix.lower() not in SUFFIXES]
    if arrays and len(pictures) > 1:
        raise ValueError(
            f"{folder} holds both pictures, such as {pictures[0].name}, and arrays, such as "
            f"{arrays[0].name}: name one file, or a folder with one kind"
        )
    if not arrays and not pictures:
        raise ValueError(f"{folder} holds no images: no pictures, and no arrays of them")
    return arrays or pictures  # one picture beside arrays is their preview


def is_numbered_series(files: list[Path]) -> bool:
    """Whether the names differ only in numbers, unlike images.npy and masks.npy."""
    return len({re.sub(r"(_from_)?\d+", "", file.name) for file in files}) == 1


def _visible_files(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    """At any depth and through links, except a link back to a folder that holds it."""
    if (real := folder.resolve()) in ancestors:
        return []
    files = []
    for entry in os.scandir(folder):
        path = Path(entry.path)
        if entry.name.startswith("."):
            continue
        if entry.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which does not exist")
        files += _visible_files(path, ancestors | {real}) if entry.is_dir() else [path]
    return files


def _dimensions(file: Path, may_be_other: bool) -> int:
    """0 for a file that holds no images, such as a checkpoint beside pictures."""
    with suppress(ValueError if may_be_other else NoImages):
        return read_array(file).ndim
    return 0
