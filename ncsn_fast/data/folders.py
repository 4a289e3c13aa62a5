"""Which files of a folder are its images."""

import os
import re
from collections import Counter
from pathlib import Path

from ncsn_fast.data.arrays import ARRAY_SUFFIXES, NoImages, read_array
from ncsn_fast.data.pictures import SUFFIXES, opened

# Image formats that we cannot decode. They are errors, as skipping them would lose data unseen.
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dcm", ".exr", ".nii")


def image_files(folder: Path) -> list[Path]:
    """List the image files in a folder and its subfolders, sorted by path.

    They are either all pictures or all arrays.
    """
    files = sorted(_visible_files(folder, ancestors=frozenset()))
    pictures = [file for file in files if _is_picture(file)]
    converted = {picture.with_suffix("") for picture in pictures}
    for file in files:
        if file.suffix.lower() in UNREADABLE_SUFFIXES and file.with_suffix("") not in converted:
            raise ValueError(f"cannot read the image {file}: convert it to PNG, TIFF or .npy")

    idx = [file for file in files if file.name.startswith("train-images") and not _is_picture(file)]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]
    arrays = _arrays_of_images(arrays, has_pictures=bool(pictures)) or idx[:1]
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
    return len(set(map(_series, files))) == 1


def _series(file: Path) -> str:
    """Return the file's name without its numbers, which all files of a numbered series share."""
    return re.sub(r"(_from_)?\d+", "", file.name)


def _is_picture(file: Path) -> bool:
    """Whether the file is a still picture. An animated GIF, such as `--gif` writes, is not."""
    if file.suffix.lower() != ".gif":
        return file.suffix.lower() in SUFFIXES
    with opened(file) as picture:
        return not getattr(picture, "is_animated", False)


def _visible_files(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    """List the files at any depth that are not hidden. Links are followed, unless they loop."""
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


def _arrays_of_images(files: list[Path], has_pictures: bool) -> list[Path]:
    """Return those of the array files that hold images.

    It leaves out 1-D arrays, and a lone 2-D array that is in no numbered series, as labels. A file
    with no images is skipped if it is in no series and there are other files. Beside pictures, any
    unreadable file is skipped.
    """
    members = Counter(map(_series, files))
    stacks, planes = [], []
    for file in files:
        try:
            dimensions = read_array(file).ndim
        except ValueError as error:
            is_other = has_pictures or (isinstance(error, NoImages) and members[_series(file)] == 1)
            if is_other and (has_pictures or len(files) > 1):
                continue
            raise
        stacks += [file] * (dimensions > 2)
        planes += [file] * (dimensions == 2)
    if len(planes) == 1 and members[_series(planes[0])] == 1:
        planes = []  # a table of labels
    found = sorted(stacks + planes)
    annotations = [file for file in found if re.search("mask|label|seg", file.name.lower())]
    if 0 < len(annotations) < len(found):
        raise ValueError(
            f"{annotations[0]} lies among the images, and seems to be an annotation: put the "
            "images in a folder of their own"
        )
    return found
