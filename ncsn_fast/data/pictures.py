"""Reads picture files into arrays, and writes arrays as pictures."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageSequence
from torch import Tensor

from ncsn_fast.files import atomic_write

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".jp2"),
    *(".bmp", ".gif", ".tga", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"),
)
EIGHT_TO_SIXTEEN_BITS = 257
SIGNED, UNSIGNED = (2,), (1,)  # a TIFF's SampleFormat
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
DARKEST_DEEP_COLOUR = 64  # of 255; under that, cutting 16 bits to 8 leaves too few levels
GRID_GAP = 2


class Form(NamedTuple):
    shape: tuple[int, int, int]  # (C, H, W), upright
    dtype: np.dtype  # uint8, uint16, or float32 for signed and 32-bit pictures


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            yield picture
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def page_forms(path: Path) -> dict[int, Form]:
    """The shape and dtype of each page of a file, skipping the thumbnails of JPEG and TIFF."""
    with opened(path) as picture:
        pages = [picture] if picture.format == "MPO" else ImageSequence.Iterator(picture)
        return {
            number: form_of(page)
            for number, page in enumerate(pages)
            if not _tiff_tag(page, ExifTags.Base.NewSubfileType, 0) & 1 or number == 0
        }


def form_of(picture: Image.Image) -> Form:
    width, height = picture.size
    # Pillow rotates a TIFF by itself, and gives its upright size.
    if picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
        width, height = height, width
    if picture.mode in ("P", "PA"):
        red, green, blue = picture.convert("RGBA").split()[:3]
        grey = red.tobytes() == green.tobytes() == blue.tobytes()
    else:
        grey = Image.getmodebase(picture.mode) == "L"
    return Form((1 if grey else 3, height, width), np.dtype(_stored_type(picture)))


def read_pages(path: Path, pages: list[int], form: Form) -> list[np.ndarray]:
    arrays = []
    with opened(path) as picture:
        for page in pages:
            picture.seek(page)
            arrays.append(pixels_of(picture, form))
    return arrays


def pixels_of(picture: Image.Image, form: Form) -> np.ndarray:
    """Read a picture as an array [C, H, W] of the form's shape and dtype.

    It is rotated upright, put on white where it is transparent, and scaled and cropped to size.
    """
    channels, height, width = form.shape
    if channels not in (1, 3):
        raise ValueError(f"pictures have 1 or 3 channels, and {channels} are needed")
    stored, is_signed = _stored_type(picture), _is_signed(picture)
    is_deep = any(";16" in str(tile[3]) for tile in getattr(picture, "tile", ()))
    is_tiff, picture = picture.format == "TIFF", ImageOps.exif_transpose(picture)
    if stored is np.uint8:
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        if is_deep and 0 < np.asarray(picture.convert("RGB")).max() < DARKEST_DEEP_COLOUR:
            raise ValueError("only 8 of a colour picture's 16 bits can be read: save it as .npy")
        picture = picture.convert("L" if channels == 1 else "RGB")
    else:
        values = np.asarray(picture)
        if is_tiff and values.dtype.kind in "iu":  # Pillow misreads signed 8 and unsigned 32 bits
            kind = "i" if is_signed else "u"
            values = values.view(values.dtype.str.replace(values.dtype.kind, kind))
        picture = Image.fromarray(values.astype(np.float32))
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(picture, (width, height)), np.float32))
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), form.shape)
    if form.dtype.kind == "f":
        return planes
    factor = EIGHT_TO_SIXTEEN_BITS if stored != form.dtype else 1
    return (planes * factor).round().clip(0, np.iinfo(form.dtype).max).astype(form.dtype)


def _stored_type(picture: Image.Image) -> type:
    if picture.mode.startswith("I;16") or (
        picture.mode == "I" and picture.format in ("PNG", "PPM")
    ):
        return np.uint16
    return np.float32 if picture.mode in ("I", "F") or _is_signed(picture) else np.uint8


def _is_signed(picture: Image.Image) -> bool:
    return bool(_tiff_tag(picture, ExifTags.Base.SampleFormat, UNSIGNED) == SIGNED)


def _tiff_tag(picture: Image.Image, tag: int, default: Any) -> Any:
    return getattr(picture, "tag_v2", {}).get(tag, default)


def to_bytes(images: Tensor) -> np.ndarray:
    """Convert images [N, C, H, W] in [0, 1] to uint8 [N, H, W, C]."""
    return (images.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Make a picture from uint8 pixels [H, W, C]."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Tile images [N, C, H, W] in [0, 1] into one picture. Unless C is 3, it shows channel 0."""
    pixels = to_bytes(images if images.shape[1] == 3 else images[:, :1])
    count, height, width, channels = pixels.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = -(-count // columns)
    padding = ((0, rows * columns - count), (0, GRID_GAP), (0, GRID_GAP), (0, 0))
    cells = np.pad(pixels, padding, constant_values=255)
    cells = cells.reshape(rows, columns, height + GRID_GAP, width + GRID_GAP, channels)
    sheet = cells.swapaxes(1, 2).reshape(rows * (height + GRID_GAP), -1, channels)
    return to_picture(sheet[:-GRID_GAP, :-GRID_GAP])


def encode_grid(images: Tensor, file: IO[bytes], suffix: str, columns: int | None = None) -> None:
    grid(images, columns).save(file, Image.registered_extensions().get(suffix.lower(), "PNG"))


def save_grid(images: Tensor, path: str | Path, columns: int | None = None) -> None:
    with atomic_write(Path(path)) as file:
        encode_grid(images, file, Path(path).suffix, columns)
