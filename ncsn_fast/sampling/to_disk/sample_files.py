"""Sampling to files: where the images, their record and the preview pictures go."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from ncsn_fast.data.arrays import NUMPY_SUFFIXES
from ncsn_fast.data.pictures import SUFFIXES
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.to_disk.job import Job
from ncsn_fast.sampling.to_disk.outputs import ArrayFile, PngFolder
from ncsn_fast.sampling.to_disk.record import RECORD_NAME, Record


def record_of(out: Path) -> Record:
    is_array = out.suffix in NUMPY_SUFFIXES
    return Record(out.with_name(f"{out.name}.json") if is_array else out / RECORD_NAME)


def sampling_job(
    sampler: Sampler,
    out: Path,
    indices: range,
    file_format: str | None,
    previews: Sequence[Path] = (),
) -> Job:
    """Build the job that writes samples to a folder, or to a .npz or .npy file.

    `previews` are the paths of the grid and the GIF that will follow. If another file is already at
    one of them, the error comes now and not after the sampling.
    """
    named = out.suffix[1:] if out.suffix in NUMPY_SUFFIXES else None
    if out.suffix.lower() in SUFFIXES:
        raise ValueError("--out is a folder, a .npz or a .npy file; --grid makes one picture")
    if named and file_format not in (None, named):
        raise ValueError(f"{out} is no {file_format} file")
    gives_pictures = sampler.is_picture and sampler.clamp
    file_format = named or file_format or ("png" if gives_pictures else "npy")
    if file_format != "npy" and not gives_pictures:
        raise ValueError(f"{file_format} holds only pictures clamped to [0, 1]: use --format npy")

    record = record_of(out)
    for path in previews:
        if path.exists() and record.lists(path) is False:
            raise _in_the_way(path)
    if named:
        array = ArrayFile(out, indices, sampler.result_like, record)
        return Job(
            sampler, array, record, {"format": named, "first": indices.start}, array.has_images
        )
    stem = f"samples_from_{indices.start:06}" if indices.start else "samples"
    output = (
        PngFolder(out, indices)
        if file_format == "png"
        else ArrayFile(out / f"{stem}.{file_format}", indices, sampler.result_like, record)
    )

    def has_images() -> bool:  # of any command that shares the folder
        return any(out.glob(f"*.{file_format}")) or any(out.glob(".*.parts/*.raw"))

    return Job(sampler, output, record, {"format": file_format}, has_images)


def write_preview(record: Record, path: Path, encode: Callable[[IO[bytes]], None]) -> None:
    """Write a grid or a GIF with `encode`, and list it in the record.

    It may replace an earlier preview of the same output, or an identical file, but no other.
    """
    content = io.BytesIO()
    encode(content)
    with record.lock:
        if path.exists() and not record.lists(path) and path.read_bytes() != content.getvalue():
            raise _in_the_way(path)
        with record.writing(path) as file:
            file.write(content.getvalue())


def _in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists, and was not made for this --out: choose another name")
