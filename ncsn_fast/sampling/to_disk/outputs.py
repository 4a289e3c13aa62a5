"""The outputs that finished images go to: a folder of PNGs, or one array file.

Each image is first written as a file of its own, so the files present show what is done.
"""

import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import DAMAGE
from ncsn_fast.data.pictures import opened, to_bytes, to_picture
from ncsn_fast.files import atomic_write, remove_partials, target_of_partial
from ncsn_fast.sampling.to_disk.record import Record

WRITE_ATTEMPTS = 3


def numbered(index: int) -> str:
    return f"{index:06}"


class Output(ABC):
    """A folder with a file for each index.

    `stem` gives a file's path without the suffix, in the folder itself or one of `subfolders`.
    """

    suffix: str

    def __init__(
        self,
        folder: Path,
        indices: range,
        stem: Callable[[int], str] = numbered,
        subfolders: Collection[str] = ("",),
    ) -> None:
        self.folder, self.indices, self.stem, self.subfolders = folder, indices, stem, subfolders

    def path(self, index: int) -> Path:
        return self.folder / self._name(index)

    def _name(self, index: int) -> str:
        return self.stem(index) + self.suffix

    def _names_present(self) -> set[str]:
        return {
            os.path.join(subfolder, name)
            for subfolder in self.subfolders
            if (self.folder / subfolder).exists()
            for name in os.listdir(self.folder / subfolder)
        }

    def has_images(self) -> bool:
        present = self._names_present()
        return bool(present) and any(self._name(index) in present for index in self.indices)

    def missing(self, share: range) -> list[int]:
        """Return the indices in `share` whose images are not yet written."""
        present = self._names_present()
        return [index for index in share if self._name(index) not in present]

    def clean(self, share: range) -> None:
        """Remove the partial files that killed writers left for the images in `share`."""
        partials = {name: target_of_partial(name) for name in self._names_present()}
        targets = set(partials.values()) - {None}
        mine = targets and targets.intersection(map(self._name, share))
        for name, target in partials.items():
            if target in mine:
                (self.folder / name).unlink(missing_ok=True)

    def write(self, index: int, image: Tensor) -> None:
        # Another command for the same images may remove the unfinished file, or the empty folder.
        # So every attempt but the last ignores FileNotFoundError.
        for attempts_left in reversed(range(WRITE_ATTEMPTS)):
            ignored = [FileNotFoundError] if attempts_left else []
            with suppress(*ignored):
                with atomic_write(self.path(index)) as file:
                    self.encode(image, file)
                return

    def finish(self) -> None:  # noqa: B027
        """Complete the output. It is called under the record's lock, once no image is missing."""

    @abstractmethod
    def encode(self, image: Tensor, file: IO[bytes]) -> None: ...

    @abstractmethod
    def head(self, count: int) -> Tensor:
        """Read back the first `count` images, as [N, C, H, W]."""


class PngFolder(Output):
    suffix = ".png"

    def encode(self, image: Tensor, file: IO[bytes]) -> None:
        to_picture(to_bytes(image[None])[0]).save(file, "PNG")

    def head(self, count: int) -> Tensor:
        pictures = []
        for index in self.indices[:count]:
            with opened(self.path(index)) as picture:
                pictures.append(np.atleast_3d(np.asarray(picture)))
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255


class ArrayFile(Output):
    """One array file, whose images wait as raw files in a hidden folder until all are done.

    An .npz file holds `arr_0`, uint8 [N, H, W, C]. A .npy file is float32 or complex64 [N, C, H,
    W].
    """

    suffix = ".raw"

    def __init__(self, file: Path, indices: range, like: Tensor, record: Record) -> None:
        super().__init__(file.with_name(f".{file.name}.parts"), indices)
        self.file, self.is_zip, self.record = file, file.suffix == ".npz", record
        stored = to_bytes(like) if self.is_zip else like.numpy()
        self.dtype, self.shape = stored.dtype, stored.shape[1:]
        self.image_bytes = self.dtype.itemsize * int(np.prod(self.shape))

    @contextmanager
    def _reading(self) -> Iterator[tuple[int, IO[bytes]]]:
        """Open and check the array, and yield its image count and a stream at its first image."""
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.file.open("rb"))
            size = self.file.stat().st_size
            try:
                if self.is_zip:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    (entry,) = archive.infolist()
                    stream, size = stack.enter_context(archive.open(entry)), entry.file_size
                np.lib.format.read_magic(stream)
                (count, *shape), is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            except DAMAGE:
                raise self._changed() from None
            found = tuple(shape), is_fortran, dtype, size - stream.tell()
            if found != (self.shape, False, self.dtype, count * self.image_bytes):
                raise self._changed()
            yield count, stream

    def _changed(self) -> FileExistsError:
        return FileExistsError(
            f"{self.file} has been changed or cut short since it was written: choose another "
            "--out, or remove it to draw its images again"
        )

    def _held(self) -> int:
        """Return how many images the array file already holds, or raise if it cannot be used."""
        if not self.file.exists():
            return 0
        with self._reading() as (count, _):
            if count > len(self.indices):
                raise FileExistsError(f"{self.file} holds {count} images, more than are asked for")
        if count < len(self.indices) and self.record.lists(self.file) is False:
            raise self._changed()
        return count

    def has_images(self) -> bool:
        return self.file.exists() or any(self.folder.glob(f"*{self.suffix}"))

    def missing(self, share: range) -> list[int]:
        end = self.indices.start + self._held()
        already_joined = len(range(share.start, end, share.step))
        return super().missing(share[already_joined:])

    def encode(self, image: Tensor, file: IO[bytes]) -> None:
        file.write((to_bytes(image[None]) if self.is_zip else image.numpy()).tobytes())

    def _stored(self, count: int) -> Iterator[bytes]:
        """Yield the bytes of each of the array file's first `count` images."""
        if count:
            with self._reading() as (_, stream):
                yield from (stream.read(self.image_bytes) for _ in range(count))

    def finish(self) -> None:
        """Join the raw files into the array, and remove them.

        Raw files outside `indices` stay, for a command that asks for more images.
        """
        held = self._held()
        remove_partials(self.file.parent, self.file.name.__eq__)
        if held < len(self.indices):
            self._join(held)
        for name in self._names_present().intersection(map(self._name, self.indices)):
            (self.folder / name).unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _part(self, index: int) -> bytes:
        content = self.path(index).read_bytes()
        if len(content) != self.image_bytes:
            raise ValueError(f"{self.path(index)} is damaged: remove it, and it is drawn again")
        return content

    def _join(self, held: int) -> None:
        """Write the array anew from the `held` images that it has, and then the raw files."""
        header = {
            "descr": self.dtype.str,
            "fortran_order": False,
            "shape": (len(self.indices), *self.shape),
        }
        with ExitStack() as stack:
            stream = stack.enter_context(self.record.writing(self.file))
            if self.is_zip:
                archive = stack.enter_context(zipfile.ZipFile(stream, "w"))
                entry = zipfile.ZipInfo("arr_0.npy")  # with a fixed date, so that runs match
                stream = stack.enter_context(archive.open(entry, "w", force_zip64=True))
            np.lib.format.write_array_header_1_0(stream, header)
            for image in chain(self._stored(held), map(self._part, self.indices[held:])):
                stream.write(image)

    def head(self, count: int) -> Tensor:
        stored = b"".join(self._stored(min(count, len(self.indices))))
        images = torch.tensor(np.frombuffer(stored, self.dtype).reshape(-1, *self.shape))
        return images.permute(0, 3, 1, 2) / 255 if self.is_zip else images
