"""One interface to every kind of data set: a length, a shape, and batches of float32."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ncsn_fast.data.arrays import channels_first, read_array
from ncsn_fast.data.pictures import find_pictures, picture_shape, picture_to_array, read_picture
from ncsn_fast.extras import import_extra

Data = str | Path | np.ndarray | Tensor | Dataset[Any]
Size = tuple[int, int]

TORCHVISION_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
LARGEST_KEPT_SIDE = 256
DEFAULT_SIDE = 64
SCAN_VALUES = 2**24


@dataclass(frozen=True)
class Images:
    count: int
    shape: tuple[int, ...]  # (C, H, W)
    read: Callable[[Sequence[int]], np.ndarray]  # [len, C, H, W], as stored
    in_memory: bool = False

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int]) -> Tensor:
        """8-bit and 16-bit unsigned values are scaled to [0, 1]; others keep their own."""
        stored = self.read(indices)
        values = torch.from_numpy(stored.astype(np.float32, order="C"))
        is_scaled = stored.dtype.kind == "u" and stored.itemsize <= 2
        return values / np.iinfo(stored.dtype).max if is_scaled else values

    def parts(self, size: int | None = None) -> Iterator[range]:
        size = size or max(1, SCAN_VALUES // math.prod(self.shape))
        return (range(self.count)[start : start + size] for start in range(0, self.count, size))

    def cached(self, most_bytes: int) -> "Images":
        """Decoded once into memory, if that takes no more than `most_bytes`."""
        first = self.read([0])
        if self.in_memory or first.nbytes * self.count > most_bytes:
            return self
        array = np.empty((self.count, *self.shape), first.dtype)
        for part in self.parts():
            array[part] = self.read(part)
        return replace(self, read=lambda indices: array[list(indices)], in_memory=True)


def open_images(
    data: Data,
    *,
    size: Size | None = None,
    channels: int | None = None,
    layout: str | None = None,
    default_size: Size | None = None,
) -> Images:
    """Pictures are fitted to `size` or else `default_size`; an array must have `size` already."""
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        if path.is_dir() and (files := find_pictures(path)):
            return _from_pictures(files, size or default_size, channels)
        if path.is_dir():
            data = read_array(_only_array_file(path))
        elif path.exists():
            data = read_array(path)
        else:
            data = _download(str(data))
    if len(data) == 0:  # type: ignore[arg-type]
        raise ValueError("the data holds no images")
    if isinstance(data, np.ndarray | Tensor):
        array = channels_first(_as_array(data), layout)
        images = Images(len(array), array.shape[1:], lambda at: array[list(at)], in_memory=True)
    else:
        images = _from_dataset(data, size or default_size, channels, layout)
    wanted = (channels or images.shape[0], *(size or images.shape[1:]))
    if images.shape != wanted:
        raise ValueError(f"the data has shape {images.shape}, and {wanted} is needed")
    return images


def _as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _common_shape(
    shapes: Sequence[tuple[int, int, int]], size: Size | None, channels: int | None
) -> tuple[int, int, int]:
    if size is None:
        size, sharing = Counter(shape[1:] for shape in shapes).most_common(1)[0]
        if 2 * sharing <= len(shapes) or max(size) > LARGEST_KEPT_SIDE:
            side = min(DEFAULT_SIDE, median_low(min(shape[1:]) for shape in shapes))
            size = side, side
    return channels or max(shape[0] for shape in shapes), *size


def _from_pictures(files: list[Path], size: Size | None, channels: int | None) -> Images:
    with ThreadPoolExecutor() as pool:
        shape = _common_shape(list(pool.map(picture_shape, files)), size, channels)
    return Images(len(files), shape, partial(_read_pictures, files, shape))


def _read_pictures(files: list[Path], shape: tuple[int, ...], at: Sequence[int]) -> np.ndarray:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.stack(list(pool.map(lambda index: read_picture(files[index], shape), at)))


def _from_dataset(
    dataset: Any, size: Size | None, channels: int | None, layout: str | None
) -> Images:
    first = _item(dataset, 0)
    if isinstance(first, Image.Image):
        found = (1 if Image.getmodebase(first.mode) == "L" else 3, first.height, first.width)
        shape: tuple[int, ...] = _common_shape([found], size, channels)
    else:
        shape = channels_first(_as_array(first)[None], layout).shape[1:]
    return Images(len(dataset), shape, partial(_read_items, dataset, shape, layout))


def _item(dataset: Any, index: int) -> Any:
    item = dataset[index]
    if isinstance(item, Mapping):
        if "image" not in item:
            raise ValueError(f"the data set's items hold {list(item)}, and no 'image'")
        return item["image"]
    return item[0] if isinstance(item, tuple | list) else item


def _read_items(
    dataset: Any, shape: tuple[int, ...], layout: str | None, at: Sequence[int]
) -> np.ndarray:
    arrays = []
    for index in at:
        item = _item(dataset, int(index))
        if isinstance(item, Image.Image):
            item = picture_to_array(item, shape)
        else:
            item = channels_first(_as_array(item)[None], layout)[0]
        if item.shape != shape:
            raise ValueError(f"item {index} has shape {item.shape}, and item 0 has {shape}")
        arrays.append(item)
    return np.stack(arrays)


def _only_array_file(folder: Path) -> Path:
    files = [*folder.glob("train-images*"), *folder.glob("*.np[yz]")]
    if len({file.name.removesuffix(".gz") for file in files}) != 1:
        raise ValueError(f"{folder} holds no images, nor exactly one array of them")
    return files[0]


def _download(name: str) -> Any:
    """The training split, in torch's cache folder."""
    spellings = {key.replace("-", ""): value for key, value in TORCHVISION_SETS.items()}
    class_name = spellings.get(name.lower().replace("-", "").replace("_", ""))
    if class_name is None:
        raise FileNotFoundError(f"{name} is no file or folder, nor {', '.join(TORCHVISION_SETS)}")
    datasets = import_extra("torchvision.datasets", "datasets")
    return getattr(datasets, class_name)(Path(torch.hub.get_dir()) / "datasets", download=True)
