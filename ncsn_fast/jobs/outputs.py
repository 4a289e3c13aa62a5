"""Where finished images go. Each is first a file of its own, so what is done is what exists."""

import os
import re
import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.pictures import WHITE, read_picture, to_bytes, to_picture
from ncsn_fast.files import atomic_write, remove_partials


class Output(ABC):
    """A folder with a file for each index."""

    suffix: str

    def __init__(self, folder: Path, indices: range) -> None:
        self.folder, self.indices = folder, indices

    def path(self, index: int) -> Path:
        return self.folder / f"{index:06}{self.suffix}"

    def index(self, name: str) -> int:
        """-1 for a name that is no image's."""
        return int(match[1]) if (match := re.fullmatch(rf"(\d+)\{self.suffix}", name)) else -1

    def missing(self, share: range) -> list[int]:
        self.folder.mkdir(parents=True, exist_ok=True)
        done = set(map(self.index, os.listdir(self.folder)))
        return [index for index in share if index not in done]

    def clean(self, share: range) -> None:
        remove_partials(self.folder, lambda name: self.index(name) in share)

    def write(self, index: int, image: Tensor) -> None:
        with atomic_write(self.path(index)) as file:
            self.encode(image, file)

    def finish(self) -> None:  # noqa: B027
        """Called under the folder's lock, once nothing is missing."""

    @abstractmethod
    def encode(self, image: Tensor, file: IO[bytes]) -> None: ...

    @abstractmethod
    def head(self, count: int) -> Tensor:
        """The first images, read back."""


class PngFolder(Output):
    suffix = ".png"

    def encode(self, image: Tensor, file: IO[bytes]) -> None:
        to_picture(to_bytes(image[None])[0]).save(file, "PNG")

    def head(self, count: int) -> Tensor:
        pictures = [read_picture(self.path(index)) for index in self.indices[:count]]
        return torch.from_numpy(np.stack(pictures) / WHITE)


class ArrayFile(Output):
    """.npz: `arr_0`, uint8 [N, H, W, C]. .npy: float32 [N, C, H, W]."""

    suffix = ".raw"

    def __init__(self, file: Path, indices: range, shape: tuple[int, ...]) -> None:
        super().__init__(file.with_name(f".{file.name}.parts"), indices)
        self.file, self.is_zip = file, file.suffix == ".npz"
        self.dtype = np.dtype(np.uint8 if self.is_zip else np.float32)
        self.shape = (*shape[1:], shape[0]) if self.is_zip else shape
        self.image_bytes = self.dtype.itemsize * int(np.prod(shape))

    @contextmanager
    def _reading(self) -> Iterator[tuple[int, IO[bytes]]]:
        """How many images the file holds, and a stream at the first."""
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.file.open("rb"))
            if self.is_zip:
                stream = stack.enter_context(
                    stack.enter_context(zipfile.ZipFile(stream)).open("arr_0.npy")
                )
            np.lib.format.read_magic(stream)
            yield np.lib.format.read_array_header_1_0(stream)[0][0], stream

    def _held(self) -> int:
        if not self.file.exists():
            return 0
        with self._reading() as (count, _):
            if count > len(self.indices):
                raise FileExistsError(f"{self.file} holds {count} images, more than are asked for")
            return count

    def missing(self, share: range) -> list[int]:
        held = self._held()
        if held == len(self.indices):
            return []
        return [index for index in super().missing(share) if index >= self.indices.start + held]

    def encode(self, image: Tensor, file: IO[bytes]) -> None:
        file.write((to_bytes(image[None]) if self.is_zip else image.numpy()).tobytes())

    def _stored(self, count: int) -> Iterator[bytes]:
        if count:
            with self._reading() as (_, stream):
                yield from (stream.read(self.image_bytes) for _ in range(count))

    def finish(self) -> None:
        held = self._held()
        remove_partials(self.file.parent, self.file.name.__eq__)
        if held < len(self.indices):
            self._join(held)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _join(self, held: int) -> None:
        header = {
            "descr": self.dtype.str,
            "fortran_order": False,
            "shape": (len(self.indices), *self.shape),
        }
        parts = (self.path(index).read_bytes() for index in self.indices[held:])
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(atomic_write(self.file))
            if self.is_zip:
                archive = stack.enter_context(zipfile.ZipFile(stream, "w"))
                entry = zipfile.ZipInfo("arr_0.npy")  # with a fixed date, so that runs match
                stream = stack.enter_context(archive.open(entry, "w", force_zip64=True))
            np.lib.format.write_array_header_1_0(stream, header)
            for image in chain(self._stored(held), parts):
                stream.write(image)

    def head(self, count: int) -> Tensor:
        stored = b"".join(self._stored(min(count, len(self.indices))))
        images = torch.tensor(np.frombuffer(stored, self.dtype).reshape(-1, *self.shape))
        return images.permute(0, 3, 1, 2) / 255 if self.is_zip else images
