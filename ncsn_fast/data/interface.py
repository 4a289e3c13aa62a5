"""One interface to every kind of data set: a length, a shape, and batches of float32."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import (
    complex_as_channels,
)

SCAN_VALUES = 2**24  # how many values to read at a time, in a pass over all the data


@dataclass(frozen=True)
class Images:
    """A set of images of one shape, which are read on demand by index."""

    count: int
    shape: tuple[int, ...]  # (C, H, W), where a complex channel counts as two
    dtype: np.dtype
    read: Callable[[Sequence[int]], np.ndarray]  # from N indices to [N, C, H, W], unscaled
    in_memory: bool = False
    names: Sequence[str] | None = None  # of each image's file in its folder, without the suffix
    is_resized: bool = False  # whether any picture has another size than `shape`
    scale: int | None = None  # what `batch` divides by; None is `full_scale`

    def __len__(self) -> int:
        return self.count

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def full_scale(self) -> int:
        """The value that stands for white: 255 or 65535 for unsigned 8 or 16 bits, else 1."""
        return (
            np.iinfo(self.dtype).max if self.dtype.kind == "u" and self.dtype.itemsize <= 2 else 1
        )

    def batch(self, indices: Sequence[int]) -> Tensor:
        """Read these images as float32 [N, C, H, W], divided by `scale`."""
        stored = self.read(indices).astype(
            np.complex64 if self.is_complex else np.float32, order="C"
        )
        return complex_as_channels(torch.from_numpy(stored)) / (self.scale or self.full_scale)

    def parts(self, size: int | None = None) -> Iterator[range]:
        """Split the indices into ranges of `size` images, or else of about SCAN_VALUES values."""
        size = size or max(1, SCAN_VALUES // math.prod(self.shape))
        return (range(self.count)[start : start + size] for start in range(0, self.count, size))

    def cached(self, most_bytes: int) -> "Images":
        """Return the images decoded into memory, or `self` if that would exceed `most_bytes`."""
        first = self.read([0])
        if self.in_memory or first.nbytes * self.count > most_bytes:
            return self
        array = np.empty((self.count, *first.shape[1:]), self.dtype)
        for part in self.parts():
            array[part] = self.read(part)
        return replace(self, read=lambda indices: array[list(indices)], in_memory=True)
