"""`save_images`: images in memory to one picture, or to a folder of them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import whole_number
from ncsn_fast.data.arrays import as_array
from ncsn_fast.data.pictures import SUFFIXES, save_grid
from ncsn_fast.data.ranges import UNIT, is_about
from ncsn_fast.sampling.to_disk.outputs import PngFolder
from ncsn_fast.sampling.to_disk.record import RECORD_NAME

Images = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]


def save_images(
    images: Images,
    path: str | Path,
    *,
    columns: int | None = None,
    first: int = 0,
    data_range: tuple[float, float] | None = None,
) -> None:
    """Save images as one picture that shows them in a grid, or as a folder of PNG files.

    Args:
        images: Grey or colour images `[N, C, H, W]`, as `sample` returns them. It may also be one
            image, `[C, H, W]` or `[H, W]`, or a list of such images.
        path: A picture's name, such as `"grid.png"`, which replaces any file of that name. A name
            with no suffix or a final slash, or an existing folder, gets `000000.png`, `000001.png`
            and so on. Files in a folder are never replaced.
        columns: The number of images in a row of the grid. By default the grid is about square.
        first: The number of the first file in a folder, to add to images that are there already.
        data_range: The values of black and white, which are 0 and 1 by default, or 0 and 255 for
            uint8. Values a little outside them are clamped.
    """
    pictures, ends_in_slash = _as_fractions(images, data_range), str(path).endswith("/")
    path = Path(path).expanduser()
    first = whole_number("first", first)
    if path.suffix and not ends_in_slash and not path.is_dir():
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"{path.name} is no picture's name: end it in .png, or in /")
        save_grid(pictures, path, None if columns is None else whole_number("columns", columns, 1))
        return
    if (path / RECORD_NAME).exists():
        raise FileExistsError(f"{path} belongs to `ncsn-fast sample`: choose another folder")
    folder = PngFolder(path, range(first, first + len(pictures)))
    if folder.has_images():
        raise FileExistsError(
            f"{path} holds images with these numbers: pass first= to add to them, or choose "
            "another folder"
        )
    for index, picture in zip(folder.indices, pictures, strict=True):
        folder.write(index, picture)


def _as_fractions(images: Images, data_range: tuple[float, float] | None) -> Tensor:
    """Float32 [N, C, H, W], with 0 for black and 1 for white."""
    array = _as_batch(images)
    if np.iscomplexobj(array):
        raise ValueError("these images are complex: save `images.abs()`, or their two parts")
    values = torch.from_numpy(array.astype(np.float32))
    if not values.isfinite().all():
        raise ValueError("these images hold NaN or infinity")
    ends = np.ravel(data_range or (0, 255 if array.dtype == np.uint8 else 1)).tolist()
    black, white = ends[0], ends[-1]
    if len(ends) != 2 or not -math.inf < black < white < math.inf:
        raise ValueError(f"data_range is (low, high), not {data_range}")
    fractions = (values - black) / (white - black)
    if data_range is None and not is_about((fractions.min().item(), fractions.max().item()), UNIT):
        raise ValueError(
            f"these images span {values.min():.3g} to {values.max():.3g}, far outside [0, 1]: "
            "pass data_range=(low, high), the values of black and white"
        )
    return fractions


def _as_batch(images: Images) -> np.ndarray:
    if isinstance(images, list | tuple) and images:
        batches = [_as_batch(image) for image in images]
        if len({(batch.shape[1:], batch.dtype) for batch in batches}) > 1:
            raise ValueError("the images in the list differ in shape or type")
        return np.concatenate(batches)
    if not isinstance(images, Tensor | np.ndarray):
        raise TypeError(f"images must be a tensor, an array or a list of them, not {images!r:.60}")
    array = as_array(images)
    batch = array.reshape((1,) * (4 - array.ndim) + array.shape)
    if not 2 <= array.ndim <= 4 or batch.shape[1] not in (1, 3) or not batch.size:
        raise ValueError(
            f"images must be [N, C, H, W] with 1 or 3 channels, not {list(array.shape)}: move a "
            "last axis of channels forward, or give grey images one with `images[:, None]`"
        )
    return batch
