"""Inpainting from files to files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import read_array
from ncsn_fast.data.images import open_images
from ncsn_fast.data.pictures import (
    SUFFIXES,
    WHITE,
    find_pictures,
    picture_shape,
    read_picture,
    to_bytes,
    to_picture,
)
from ncsn_fast.files import atomic_write
from ncsn_fast.network.model import ScoreNetwork
from ncsn_fast.sampling.inpainting import inpaint


def inpaint_files(
    model: ScoreNetwork,
    source: Path,
    mask_path: Path,
    out: Path,
    *,
    completions: int,
    **options: Any,
) -> int:
    """Completion k of a.png becomes out/a_k.png. Returns how many images were written."""
    if out.suffix.lower() in (*SUFFIXES, ".npz"):
        raise ValueError("--out is a folder or a .npy file")
    channels = model.begin_conv.in_channels
    if out.suffix != ".npy" and (channels not in (1, 3) or model.sampling.data_range):
        raise ValueError("this model's data are no pictures: write to a .npy file")
    images, names = _read_images(source, channels)
    paths = [out / f"{name}_{k}.png" for name in names for k in range(completions)]
    if len(set(paths)) < len(paths):
        raise ValueError(f"two pictures in {source} differ only in their suffix")
    for path in [out] if out.suffix == ".npy" else paths:
        if path.exists():
            raise FileExistsError(f"{path} exists: choose another --out")

    result = inpaint(model, images, _read_mask(mask_path), completions=completions, **options)
    if out.suffix == ".npy":
        with atomic_write(out) as file:
            np.save(file, result.numpy())
    else:
        for path, pixels in zip(paths, to_bytes(result), strict=True):
            with atomic_write(path) as file:
                to_picture(pixels).save(file, "PNG")
    return len(result)


def _read_images(source: Path, channels: int) -> tuple[Tensor, list[str]]:
    is_picture = source.suffix.lower() in SUFFIXES
    files = find_pictures(source) if source.is_dir() else [source] if is_picture else []
    if not files:
        array = open_images(source, channels=channels)
        return array.batch(range(len(array))), [f"{index:06}" for index in range(len(array))]
    size, *others = {picture_shape(file)[1:] for file in files}
    if others:
        raise ValueError(f"one mask cannot fit pictures of {size} and of {others[0]}")
    pictures = np.stack([read_picture(file, (channels, *size)) for file in files])
    folder = source if source.is_dir() else source.parent
    names = [str(file.relative_to(folder).with_suffix("")) for file in files]
    return torch.from_numpy(pictures / WHITE), names


def _read_mask(path: Path) -> Tensor:
    if path.suffix.lower() not in SUFFIXES:
        return torch.tensor(read_array(path))
    grey = read_picture(path, (1, *picture_shape(path)[1:]))[0]
    if grey.min() == grey.max() or grey.max() <= WHITE // 2:
        raise ValueError(
            f"{path} must be white where pixels are known, and black where they are not"
        )
    return torch.from_numpy(grey > WHITE // 2)
