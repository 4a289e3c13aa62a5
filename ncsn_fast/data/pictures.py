"""Picture files to arrays and back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ncsn_fast.files import atomic_write

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
WHITE = 65535  # decoded pictures are uint16, which holds 8-bit and 16-bit files exactly
GRID_GAP = 2


def find_pictures(folder: Path) -> list[Path]:
    """At any depth, in a fixed order, and without hidden files or folders."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            yield picture
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def picture_shape(path: Path) -> tuple[int, int, int]:
    """(C, H, W), upright."""
    with _opened(path) as picture:
        width, height = picture.size
        if picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        if picture.mode in ("P", "PA"):
            red, green, blue = picture.convert("RGBA").split()[:3]
            grey = red.tobytes() == green.tobytes() == blue.tobytes()
        else:
            grey = Image.getmodebase(picture.mode) == "L"
        return 1 if grey else 3, height, width


def read_picture(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """uint16 [C, H, W]: upright, on white where transparent, scaled and cropped to `shape`."""
    with _opened(path) as picture:
        return picture_to_array(ImageOps.exif_transpose(picture), shape or picture_shape(path))


def picture_to_array(picture: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    channels, height, width = shape
    if channels not in (1, 3):
        raise ValueError(f"pictures have 1 or 3 channels, and {channels} are needed")
    if picture.mode == "F":
        raise ValueError("floating-point pictures have no fixed white: pass them as a .npy array")
    if picture.mode.startswith("I"):
        picture, scale = picture.convert("F"), 1
    else:
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture, scale = picture.convert("L" if channels == 1 else "RGB"), WHITE // 255
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(picture, (width, height)), np.float32))
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), shape)
    return (planes * scale).round().clip(0, WHITE).astype(np.uint16)


def to_bytes(images: Tensor) -> np.ndarray:
    """[N, C, H, W] in [0, 1] to uint8 [N, H, W, C]."""
    return (images.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


def to_picture(pixels: np.ndarray) -> Image.Image:
    """From uint8 [H, W, C]."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Images [N, C, H, W] in [0, 1], side by side. Of data that is no picture, channel 0."""
    pixels = to_bytes(images if images.shape[1] == 3 else images[:, :1])
    count, height, width, channels = pixels.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = -(-count // columns)
    padding = ((0, rows * columns - count), (0, GRID_GAP), (0, GRID_GAP), (0, 0))
    cells = np.pad(pixels, padding, constant_values=255)
    cells = cells.reshape(rows, columns, height + GRID_GAP, width + GRID_GAP, channels)
    sheet = cells.swapaxes(1, 2).reshape(rows * (height + GRID_GAP), -1, channels)
    return to_picture(sheet[:-GRID_GAP, :-GRID_GAP])


def save_grid(images: Tensor, path: str | Path, columns: int | None = None) -> None:
    with atomic_write(Path(path)) as file:
        grid(images, columns).save(
            file, Image.registered_extensions().get(Path(path).suffix.lower(), "PNG")
        )
