"""Arrays of images: .npy, .npz, .pt and IDX files."""

import gzip
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.checkpoint.torch_file import named_tensors, read_torch_file

NUMPY_SUFFIXES, TORCH_SUFFIXES = (".npy", ".npz"), (".pt", ".pth")
ARRAY_SUFFIXES = NUMPY_SUFFIXES + TORCH_SUFFIXES
LAYOUTS = ("nchw", "nhwc")  # of a 4-D array; a 3-D stack is "nhw"
USUAL_KEYS = ("arr_0", "x_train", "images", "image")
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MOST_PICTURE_CHANNELS = 4
# What NumPy, zipfile and gzip raise on a damaged file.
DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
)


class NoImages(ValueError):
    """A file is readable, but no single array in it can be identified as the images."""


def read_array(path: Path) -> np.ndarray:
    """Return the array of images in a file. A .npy or .pt file is memory-mapped if it can be."""
    suffix = path.suffix.lower()
    try:
        if suffix in TORCH_SUFFIXES:
            return as_array(_only_images(named_tensors(read_torch_file(path))))
        if suffix not in NUMPY_SUFFIXES:
            return _read_idx(path)
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            return _only_images(stored)  # type: ignore[no-any-return]
    except DAMAGE as error:
        kind = NoImages if isinstance(error, NoImages) else ValueError
        raise kind(f"cannot read {path}: {error}") from None


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    if values.is_floating_point() and values.dtype not in (torch.half, torch.float, torch.double):
        values = values.float()  # NumPy has no bfloat16
    return values.numpy(force=True)


def _only_images(archive: Mapping[str, Any]) -> Any:
    """Pick the array of images from a file's named arrays, or raise `NoImages`."""
    if {"mu", "sigma"} <= archive.keys() and not archive.keys() & set(USUAL_KEYS):
        raise NoImages("it holds FID statistics, which serve only as the reference of `evaluate`")
    keys = [key for key in USUAL_KEYS if key in archive][:1] or list(archive)
    if len(keys) > 1:
        shapes = {key: tuple(archive[key].shape) for key in keys if archive[key].ndim > 1}
        # If there is a stack of images, a 2-D array of another size is taken for labels.
        sizes = {shape[-2:] for shape in shapes.values() if len(shape) > 2}
        keys = [key for key, shape in shapes.items() if not sizes or shape[-2:] in sizes]
    if len(keys) == 1:
        return archive[keys[0]]
    raise NoImages(f"it holds {', '.join(list(archive)[:9])}; name the images 'images'")


def _read_idx(path: Path) -> np.ndarray:
    content = path.read_bytes()
    if path.suffix.lower() == ".gz":
        content = gzip.decompress(content)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise ValueError("it is no picture, and no .npy, .npz, .pt or IDX file")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    values = np.frombuffer(content, IDX_TYPES[content[2]], offset=4 + shape.nbytes)
    return values.reshape(shape.tolist())


def channels_first(array: np.ndarray, layout: str | None) -> np.ndarray:
    """View an array [N, H, W], [N, C, H, W] or [N, H, W, C] as [N, C, H, W].

    With no `layout`, the sizes decide which it is, and ambiguous sizes are an error.
    """
    if array.dtype.kind not in "buifc":
        raise ValueError(f"images must be numbers, not {array.dtype}")
    if array.ndim not in (3, 4):
        raise ValueError(f"images must be [N, H, W] or [N, C, H, W], not {list(array.shape)}")
    if array.ndim == 3:
        if array.shape[2] > MOST_PICTURE_CHANNELS or min(array.shape[:2]) <= MOST_PICTURE_CHANNELS:
            return array[:, None]
        if layout is None:
            raise ValueError(
                f"is {list(array.shape)} one colour image or a stack of narrow ones? Pass layout= "
                "with 'nhwc' or 'nhw'"
            )
        return array[None].transpose(0, 3, 1, 2) if layout == "nhwc" else array[:, None]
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


def complex_as_channels(images: Tensor) -> Tensor:
    """Turn complex [..., C, H, W] into real [..., 2C, H, W]. Real images are returned unchanged.

    Channel k becomes channels 2k and 2k + 1, its real and imaginary parts.
    """
    if not images.is_complex():
        return images
    return torch.stack([images.real, images.imag], dim=-3).flatten(-4, -3)


def channels_as_complex(images: Tensor) -> Tensor:
    return torch.complex(images[..., 0::2, :, :], images[..., 1::2, :, :])
