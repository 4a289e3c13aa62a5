import math
import random

import numpy as np
import pytest
import torch
from PIL import Image

from ncsn_fast import save_images
from ncsn_fast.data.pictures import GRID_GAP


def read(path):
    with Image.open(path) as picture:
        return torch.tensor(np.atleast_3d(picture)).permute(2, 0, 1)


@pytest.mark.parametrize("seed", range(8))
def test_a_grid_and_a_folder_hold_every_pixel(seed, tmp_path):
    pick = random.Random(seed)
    count, columns, height, width = (pick.randint(1, 7) for _ in range(4))
    levels = torch.randint(256, (count, pick.choice([1, 3]), height, width), dtype=torch.uint8)
    images, options = [
        (levels, {}),
        (levels / 255, {}),
        (list((levels / 255).double().numpy()), {}),
        ((levels / 127.5 - 1).requires_grad_(), {"data_range": (-1, 1)}),
    ][seed % 4]
    save_images(images, tmp_path / "new" / "grid.PNG", columns=columns, **options)
    save_images(images, tmp_path / "folder", first=3, **options)
    sheet = read(tmp_path / "new" / "grid.PNG")
    assert len(list((tmp_path / "folder").iterdir())) == count
    for k, expected in enumerate(levels):
        top, left = k // columns * (height + GRID_GAP), k % columns * (width + GRID_GAP)
        assert torch.equal(sheet[:, top : top + height, left : left + width], expected)
        assert torch.equal(read(tmp_path / "folder" / f"{k + 3:06}.png"), expected)


def test_one_image_is_saved_as_it_is_and_clamped(tmp_path):
    save_images(torch.tensor([[-0.1, 0.2, 1.1]]), tmp_path / "one.png")
    assert read(tmp_path / "one.png").tolist() == [[[0, 51, 255]]]


def test_a_folders_images_are_never_replaced(tmp_path):
    folder = tmp_path / "v1.5"
    save_images(torch.ones(2, 1, 2, 2), f"{folder}/")
    with pytest.raises(FileExistsError, match="first="):
        save_images(torch.zeros(2, 1, 2, 2), folder, first=1)
    save_images(torch.zeros(1, 1, 2, 2), folder, first=2)
    assert [read(path).max() for path in sorted(folder.iterdir())] == [255, 255, 0]
    (folder / "ncsn_fast.json").touch()
    with pytest.raises(FileExistsError, match="ncsn-fast sample"):
        save_images(torch.zeros(1, 1, 2, 2), folder, first=9)


@pytest.mark.parametrize(
    ("images", "name", "words"),
    [
        (torch.linspace(-1, 1, 4).view(1, 1, 2, 2), "a.png", "data_range="),
        (torch.full((1, 1, 2, 2), math.nan), "a.png", "NaN"),
        (torch.zeros(1, 1, 2, 2, dtype=torch.complex64), "a.png", "complex"),
        (torch.zeros(1, 8, 8, 3), "a.png", "1 or 3 channels"),
        ([torch.zeros(1, 2, 2), torch.zeros(1, 2, 3)], "a.png", "differ in shape"),
        (torch.zeros(0, 1, 2, 2), "a.png", r"not \[0, 1, 2, 2\]"),
        (torch.zeros(1, 1, 2, 2), "a.npy", "no picture's name"),
    ],
)
def test_what_would_give_a_wrong_picture_is_refused(images, name, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        save_images(images, tmp_path / name)
    assert not list(tmp_path.iterdir())
