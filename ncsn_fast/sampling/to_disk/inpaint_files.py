"""Inpainting from files to files."""

import hashlib
from os.path import dirname
from pathlib import Path

import numpy as np
from PIL import ImageOps

from ncsn_fast.data.arrays import read_array
from ncsn_fast.data.images import open_images
from ncsn_fast.data.pictures import SUFFIXES, opened
from ncsn_fast.limits import MOST_IMAGES_A_COMMAND
from ncsn_fast.sampling.inpainting import Inpainting
from ncsn_fast.sampling.to_disk.job import Job
from ncsn_fast.sampling.to_disk.outputs import ArrayFile, Output, PngFolder, numbered
from ncsn_fast.sampling.to_disk.record import Record
from ncsn_fast.sampling.to_disk.sample_files import record_of

GREY = (0.25, 0.75)  # a mask's pixel between these fractions of white counts as grey
# A picture with a larger fraction of grey pixels is no mask. Soft edges and JPEG ringing give less.
MOST_GREY_PIXELS = 0.25


def inpainting_job(task: Inpainting, out: Path) -> Job:
    """Build the job that writes an inpainting task's results to a folder or a .npy file.

    Completion k of a.png becomes out/a_k.png, or the next row of the array `out`.
    """
    sampler, indices, names = task.sampler, task.indices, task.images.names
    if out.suffix.lower() in (*SUFFIXES, ".npz"):
        raise ValueError("--out is a folder or a .npy file")
    if len(indices) > MOST_IMAGES_A_COMMAND:
        raise ValueError(
            f"{len(indices):,} images are over a command's limit of {MOST_IMAGES_A_COMMAND:,}"
        )

    def stem(index: int) -> str:
        image, completion = divmod(index - indices.start, task.completions)
        return f"{names[image] if names else numbered(image)}_{completion}"

    output: Output
    if out.suffix == ".npy":
        record = record_of(out)
        output = ArrayFile(out, indices, sampler.result_like, record)
    else:
        if not sampler.is_picture:
            raise ValueError("this model's data are no pictures: write to a .npy file")
        if names and len(set(names)) < len(names):
            raise ValueError("two of the pictures differ only in their suffix")
        # Pictures with other names may go to the same folder, under a record of their own.
        listed = "\n".join(names or []).encode(errors="surrogateescape")
        record = Record(out / f"ncsn_fast_{hashlib.sha256(listed).hexdigest()[:8]}.json")
        output = PngFolder(out, indices, stem, {dirname(name) for name in names or [""]})
    settings = {
        "known_pixels": task.digest,
        "completions": task.completions,
        "first": indices.start,
    }
    return Job(sampler, output, record, settings, output.has_images, task.known)


def read_mask(path: Path) -> np.ndarray:
    """Read a mask that is true where a pixel is known.

    In a picture with transparency, the opaque pixels are known. In any other picture, the white
    ones are. An array file is returned as it is.
    """
    if path.suffix.lower() not in SUFFIXES:
        return read_array(path)
    with opened(path) as picture:
        opacity = np.asarray(ImageOps.exif_transpose(picture).convert("RGBA"))[..., 3] / 255
    if opacity.min() < 0.5:
        is_known = opacity >= 0.5
    else:
        pages = open_images(path, channels=1, shrink=False)
        values = pages.read(range(len(pages)))  # [pages, 1, H, W]: one mask, or one an image
        white = values / (1 if values.max() <= 1 else max(pages.full_scale, values.max()))
        is_grey = (white > GREY[0]) & (white < GREY[1])
        is_known = (white > 0.5) & (is_grey.mean() <= MOST_GREY_PIXELS)
    if is_known.all() or not is_known.any():
        raise ValueError(
            f"{path} must be white where pixels are known, and black or transparent where not"
        )
    return is_known
