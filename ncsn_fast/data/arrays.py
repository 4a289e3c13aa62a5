"""Arrays of images: .npy, .npz and IDX files."""

import gzip
import zipfile
import zlib
from pathlib import Path

import numpy as np

LAYOUTS = ("nchw", "nhwc")
USUAL_KEYS = ("arr_0", "x_train", "images")
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MOST_PICTURE_CHANNELS = 4


def read_array(path: Path) -> np.ndarray:
    """A .npy file is mapped, not read."""
    try:
        if path.suffix.lower() not in (".npy", ".npz"):
            return _read_idx(path)
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            return _only_images(stored)
    except (ValueError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _only_images(archive: np.lib.npyio.NpzFile) -> np.ndarray:
    for key in USUAL_KEYS:
        if key in archive:
            return archive[key]
    found = [array for array in archive.values() if array.ndim > 2]
    if len(found) != 1:
        raise ValueError(f"it holds {', '.join(archive.files)}; name the images 'images'")
    return found[0]


def _read_idx(path: Path) -> np.ndarray:
    content = path.read_bytes()
    if path.suffix.lower() == ".gz":
        content = gzip.decompress(content)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise ValueError("it is no .npy, .npz or IDX file")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)


def channels_first(array: np.ndarray, layout: str | None) -> np.ndarray:
    """A view [N, C, H, W] of [N, H, W], [N, C, H, W] or [N, H, W, C]."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"images must be real numbers, not {array.dtype}; use one channel a part")
    if array.ndim not in (3, 4):
        raise ValueError(f"images must be [N, H, W] or [N, C, H, W], not {list(array.shape)}")
    if array.ndim == 3:
        return array[:, None]
    if layout is None:
        first, middle, last = array.shape[1:]
        if first < min(middle, last):
            layout = "nchw"
        elif last <= MOST_PICTURE_CHANNELS < min(first, middle):
            layout = "nhwc"
        else:
            raise ValueError(f"which axis of {list(array.shape)} is the channel? Pass layout=")
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; choose from {list(LAYOUTS)}")
    return array if layout == "nchw" else array.transpose(0, 3, 1, 2)
