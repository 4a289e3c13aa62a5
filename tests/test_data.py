import gzip
import struct
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from ncsn_fast.data.images import open_images

GREY = np.linspace(0, 255, 12 * 16).reshape(12, 16).round().astype(np.uint8)


def everything(data, **options):
    images = open_images(data, **options)
    return images.batch(range(len(images)))


def test_one_picture_saved_in_every_way(tmp_path):
    picture, nested = Image.fromarray(GREY), tmp_path / "a" / "b"
    nested.mkdir(parents=True)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture.save(tmp_path / "grey.PNG")
    picture.convert("RGB").save(nested / "colour.JPG", quality=100)
    picture.convert("CMYK").save(nested / "print.jpeg", quality=100)
    picture.convert("P").save(tmp_path / "palette.png")
    picture.convert("RGBA").save(tmp_path / "opaque.webp", lossless=True)
    picture.rotate(90, expand=True).save(tmp_path / "turned.png", exif=sideways)
    picture.resize((32, 24)).save(tmp_path / "large.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.merge("LA", [Image.new("L", picture.size), ImageOps.invert(picture)]).save(
        tmp_path / "alpha.png"
    )
    for stray in ("notes.txt", ".DS_Store", "._grey.PNG", "Thumbs.db"):
        (tmp_path / stray).write_text("no picture")
    expected = torch.tensor(GREY / 255).float().expand(9, 3, 12, 16)
    torch.testing.assert_close(everything(tmp_path), expected, atol=3 / 255, rtol=0)


def test_sizes_and_channels_follow_the_folder(tmp_path):
    for k, size in enumerate([(300, 200), (90, 120), (70, 70)]):
        Image.new("L", size, 9).save(tmp_path / f"{k}.png")
    assert open_images(tmp_path).shape == (1, 64, 64)
    assert (
        everything(tmp_path, size=(8, 20), channels=3) == torch.full((3, 3, 8, 20), 9 / 255)
    ).all()


@pytest.mark.parametrize("keep", [0, 60])
def test_an_unreadable_picture_is_named(tmp_path, keep):
    path = tmp_path / "broken.png"
    Image.fromarray(GREY).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"broken\.png"):
        everything(tmp_path)


def test_arrays_and_data_sets(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 3, 6, 9), dtype=np.uint8)
    expected, last = torch.tensor(pixels) / 255, pixels.transpose(0, 2, 3, 1)
    np.save(tmp_path / "first.npy", np.asfortranarray(expected.numpy().astype(">f8")))
    np.savez(tmp_path / "last.npz", labels=np.arange(5), x=last)
    idx = struct.pack(">4B3I", 0, 0, 8, 3, 5, 6, 9) + pixels[:, 0].tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx))
    pairs, pictures = (
        torch.utils.data.TensorDataset(expected, torch.arange(5)),
        [{"image": Image.fromarray(p)} for p in last],
    )
    for data in (
        tmp_path / "first.npy",
        str(tmp_path / "last.npz"),
        expected,
        last,
        pairs,
        pictures,
    ):
        torch.testing.assert_close(everything(data), expected)
    torch.testing.assert_close(everything(tmp_path / "train-images-idx3-ubyte.gz"), expected[:, :1])


def test_unclear_arrays(tmp_path):
    with pytest.raises(ValueError, match="layout="):
        open_images(np.zeros((4, 16, 32, 8)))
    assert open_images(np.zeros((4, 16, 32, 8)), layout="nhwc").shape == (8, 16, 32)
    with pytest.raises(ValueError, match="real numbers"):
        open_images(np.zeros((4, 8, 8), complex))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(ValueError, match=r"objects\.npy"):
        open_images(tmp_path / "objects.npy")


def test_data_sets_by_name(monkeypatch):
    datasets = mock.Mock(**{"FashionMNIST.return_value": [(Image.fromarray(GREY), 0)]})
    monkeypatch.setitem(sys.modules, "torchvision.datasets", datasets)
    torch.testing.assert_close(everything("Fashion-MNIST")[0, 0], torch.tensor(GREY) / 255)
    with pytest.raises(FileNotFoundError, match="cifar10"):
        open_images("imagenet")
