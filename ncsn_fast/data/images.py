"""`open_images`: the one reader of pictures, arrays, folders and data sets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from ncsn_fast.data.arrays import (
    MOST_PICTURE_CHANNELS,
    as_array,
    channels_first,
    read_array,
)
from ncsn_fast.data.folders import image_files, is_numbered_series
from ncsn_fast.data.interface import Images
from ncsn_fast.data.pictures import SUFFIXES, Form, form_of, page_forms, pixels_of, read_pages
from ncsn_fast.extras import import_extra

Data = str | Path | np.ndarray | Tensor | Dataset[Any] | DataLoader[Any]
Size = tuple[int, int]
# Chooses the shape and dtype that all pictures are converted to, given those of each.
Fit = Callable[[Sequence[Form]], Form]

TORCHVISION_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
WHOLE_SET_SAMPLERS = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)
LARGEST_KEPT_SIDE = 256
DEFAULT_SIDE = 64


def open_images(
    data: Data,
    *,
    size: Size | None = None,
    channels: int | None = None,
    layout: str | None = None,
    default_size: Size | None = None,
    shrink: bool = True,
) -> Images:
    """Open a file, a folder, an array, a data set or a torchvision data set's name as `Images`.

    Pictures are fitted to `size`, or else to `default_size`. With neither, they get their commonest
    size. With `shrink`, they instead get a small square size if the commonest is large, or if no
    more than half of them have it.

    Arrays are never resized, so they must already have any `size` and `channels` that are given.
    """
    fit = partial(_common_form, size=size or default_size, channels=channels, shrink=shrink)
    if isinstance(data, str | Path) and not Path(data).expanduser().exists():
        data = _download(str(data))
    if isinstance(data, str | Path):
        images = _from_path(Path(data).expanduser(), layout, fit)
    elif isinstance(data, np.ndarray | Tensor):
        images = _from_array(as_array(data), layout)
    else:
        images = _from_dataset(_indexable(data), layout, fit)
    wanted = (channels or images.shape[0], *(size or images.shape[1:]))
    if images.shape != wanted:
        raise ValueError(f"the data has shape {images.shape}, and {wanted} is needed")
    return images


def _from_path(path: Path, layout: str | None, fit: Fit) -> Images:
    folder, files = (path, image_files(path)) if path.is_dir() else (path.parent, [path])
    if files[0].suffix.lower() in SUFFIXES:
        return _from_pictures(folder, files, fit)
    if len(files) == 1:
        return _from_array(read_array(files[0]), layout)
    return _from_array_files(folder, files, layout)


def _from_array(array: np.ndarray, layout: str | None) -> Images:
    array = channels_first(array, layout)
    return _like(array, len(array), lambda at: array[list(at)], in_memory=True)


def _like(stack: np.ndarray, count: int, read: Callable[..., np.ndarray], **rest: Any) -> Images:
    """Build `Images` with the dtype and image shape of a stack [N, C, H, W]."""
    if count == 0:
        raise ValueError("the data holds no images")
    channels, *size = stack.shape[1:]
    shape = (channels * (2 if stack.dtype.kind == "c" else 1), *size)
    return Images(count, shape, stack.dtype, read, **rest)


def _from_pictures(folder: Path, files: list[Path], fit: Fit) -> Images:
    with ThreadPoolExecutor() as pool:
        forms = list(pool.map(page_forms, files))
    every = [form for pages in forms for form in pages.values()]
    common = fit(every)
    names, read = _across_files(folder, files, forms, partial(read_pages, form=common))
    is_resized = any(form.shape[1:] != common.shape[1:] for form in every)
    return Images(len(names), common.shape, common.dtype, read, names=names, is_resized=is_resized)


def _from_array_files(folder: Path, files: list[Path], layout: str | None) -> Images:
    first, counts = _file_as_stack(files[0], layout), []
    for file in files:
        counts.append(len(_checked_like(first, _file_as_stack(file, layout), str(file))))
    if max(counts) > 1 and not is_numbered_series(files):
        raise ValueError(f"{folder} holds several arrays of images: name one, such as {files[0]}")
    names, read = _across_files(folder, files, list(map(range, counts)), _RowReader(layout))
    return _like(first, len(names), read, names=names)


def _file_as_stack(file: Path, layout: str | None) -> np.ndarray:
    """Read one of a folder's array files, which holds one image or several, as [N, C, H, W]."""
    array = read_array(file)
    has_channels = min(array.shape[0], array.shape[-1]) <= MOST_PICTURE_CHANNELS
    if array.ndim == 3 and layout is None and not has_channels:
        raise ValueError(
            f"is {file}, of {list(array.shape)}, one image or a stack? Pass layout= with 'nchw' or "
            "'nhwc' for one image, or 'nhw' for a stack"
        )
    is_stack = array.ndim == 4 or (array.ndim == 3 and layout == "nhw")
    return channels_first(array, layout) if is_stack else _as_stack(array, layout)


class _RowReader:
    """Reads images from array files by row.

    It keeps the last file's array, since an array in an .npz file can only be read whole.
    """

    def __init__(self, layout: str | None) -> None:
        self.layout = layout
        self.last: dict[Path, np.ndarray] = {}

    def __call__(self, file: Path, rows: list[int]) -> np.ndarray:
        stack = self.last.get(file)
        if stack is None:
            stack = _file_as_stack(file, self.layout)
            self.last = {file: stack}
        return stack[rows]


def _across_files(
    folder: Path, files: list[Path], pages: Sequence[Any], read: Callable[..., Any]
) -> tuple[list[str], Callable[[Sequence[int]], np.ndarray]]:
    """Return each image's name, and a function that reads a batch by index across all the files.

    `pages` lists each file's images: the pages of a picture, or the rows of an array.
    """
    places = [(file, page) for file, held in zip(files, pages, strict=True) for page in held]
    names = [
        file.relative_to(folder).with_suffix("").as_posix() + f"_page{page}" * (len(held) > 1)
        for file, held in zip(files, pages, strict=True)
        for page in held
    ]
    return names, partial(_read_places, places, read)


def _read_places(
    places: list[tuple[Path, int]], read: Callable[..., Any], at: Sequence[int]
) -> np.ndarray:
    """Read the images at the indices `at`, where `places` gives each one's (file, page).

    Consecutive images from the same file share one call of `read`.
    """
    runs = groupby((places[index] for index in at), lambda place: place[0])
    files, pages = zip(*((file, [page for _, page in run]) for file, run in runs), strict=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.stack(list(chain.from_iterable(pool.map(read, files, pages))))


def _common_form(
    forms: Sequence[Form], size: Size | None, channels: int | None, shrink: bool
) -> Form:
    """Choose the shape and dtype that all the pictures get, as `open_images` describes."""
    if size is None:
        size, sharing = Counter(form.shape[1:] for form in forms).most_common(1)[0]
        if shrink and (2 * sharing <= len(forms) or max(size) > LARGEST_KEPT_SIDE):
            side = min(DEFAULT_SIDE, median_low(min(form.shape[1:]) for form in forms))
            size = side, side
    dtypes = {form.dtype for form in forms}
    if len({dtype.kind for dtype in dtypes}) > 1:
        raise ValueError(
            "some of the pictures have 8 or 16 bits, and others are signed or have 32: "
            "they share no scale"
        )
    channels = channels or max(form.shape[0] for form in forms)
    return Form((channels, *size), max(dtypes))


def _indexable(data: Any) -> Any:
    if isinstance(data, DataLoader):
        data = _data_of_loader(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"the data is a {type(data).__name__}; pass a path, an array, or a Dataset that has "
            "a length and takes an index"
        )
    if len(data) == 0:
        raise ValueError("the data holds no images")
    return data


def _data_of_loader(loader: DataLoader[Any]) -> Any:
    """Return a DataLoader's data set, or the subset of it that its sampler picks."""
    if loader.collate_fn not in (default_collate, default_convert):
        raise ValueError(
            "this DataLoader has its own collate_fn, which would not be applied: pass its "
            ".dataset, or a Dataset that does that work"
        )
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(sampler, WHOLE_SET_SAMPLERS) or isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    picked = chain.from_iterable(batches or ()) if sampler is None else sampler
    return Subset(loader.dataset, sorted(set(map(int, picked))))


def _from_dataset(dataset: Any, layout: str | None, fit: Fit) -> Images:
    count, first = len(dataset), _item(dataset, 0)
    if not isinstance(first, Image.Image):
        stack = _as_stack(as_array(first), layout)
        return _like(stack, count, partial(_read_array_items, dataset, stack, layout))
    forms = [form_of(_item(dataset, index)) for index in range(count)]
    common = fit(forms)
    is_resized = any(form.shape[1:] != common.shape[1:] for form in forms)
    read = partial(_read_picture_items, dataset, common)
    return Images(count, common.shape, common.dtype, read, is_resized=is_resized)


def _item(dataset: Any, index: int) -> Any:
    """Return a data set's image at `index`, without any label that comes with it."""
    item = dataset[int(index)]
    if isinstance(item, Mapping):
        if "image" not in item:
            raise ValueError(f"the data set's items hold {list(item)}, and no 'image'")
        return item["image"]
    return item[0] if isinstance(item, tuple | list) else item


def _read_picture_items(dataset: Any, form: Form, at: Sequence[int]) -> np.ndarray:
    return np.stack([pixels_of(_item(dataset, index), form) for index in at])


def _read_array_items(
    dataset: Any, first: np.ndarray, layout: str | None, at: Sequence[int]
) -> np.ndarray:
    stacks = {k: _as_stack(as_array(_item(dataset, k)), layout) for k in at}
    return np.concatenate([_checked_like(first, stacks[k], f"item {k}") for k in at])


def _as_stack(image: np.ndarray, layout: str | None) -> np.ndarray:
    """View one image as [1, C, H, W]."""
    return channels_first(image[None], "nhw" if image.ndim == 2 else layout)


def _checked_like(first: np.ndarray, stack: np.ndarray, name: str) -> np.ndarray:
    """Return `stack`, or raise an error if its images differ from `first` in shape or dtype.

    Floats of different widths may mix. Integer types may not, since each has its own scale.
    """
    floats = first.dtype.kind == stack.dtype.kind and first.dtype.kind in "fc"
    if stack.shape[1:] != first.shape[1:] or not (floats or stack.dtype == first.dtype):
        raise ValueError(
            f"{name} is {stack.dtype} of shape {stack.shape[1:]}, and the first image is "
            f"{first.dtype} of shape {first.shape[1:]}"
        )
    return stack


def _download(name: str) -> Any:
    """Return a torchvision data set's training split, downloading it to torch's cache if needed."""
    spellings = {key.replace("-", ""): value for key, value in TORCHVISION_SETS.items()}
    class_name = spellings.get(name.lower().replace("-", "").replace("_", ""))
    if class_name is None:
        raise FileNotFoundError(f"{name} is no file or folder, nor {', '.join(TORCHVISION_SETS)}")
    datasets = import_extra("torchvision.datasets", "datasets")
    return getattr(datasets, class_name)(Path(torch.hub.get_dir()) / "datasets", download=True)
