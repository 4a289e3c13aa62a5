import gzip
import struct
import sys
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, SubsetRandomSampler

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
    picture.save(tmp_path / "still.gif")
    picture.save(tmp_path / "film.gif", save_all=True, append_images=[ImageOps.invert(picture)])
    picture.convert("RGBA").save(tmp_path / "opaque.webp", lossless=True)
    picture.rotate(90, expand=True).save(tmp_path / "turned.png", exif=sideways)
    picture.resize((32, 24)).save(tmp_path / "large.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.merge("LA", [Image.new("L", picture.size), ImageOps.invert(picture)]).save(
        tmp_path / "alpha.png"
    )
    for stray in ("notes.txt", ".DS_Store", "._grey.PNG", "Thumbs.db"):
        (tmp_path / stray).write_text("no picture")
    expected = torch.tensor(GREY / 255).float().expand(10, 3, 12, 16)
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
    with pytest.raises(ValueError, match="must be numbers"):
        open_images(np.zeros((4, 8, 8), str))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(ValueError, match=r"objects\.npy"):
        open_images(tmp_path / "objects.npy")


def test_data_sets_by_name(monkeypatch):
    datasets = mock.Mock(**{"FashionMNIST.return_value": [(Image.fromarray(GREY), 0)]})
    monkeypatch.setitem(sys.modules, "torchvision.datasets", datasets)
    torch.testing.assert_close(everything("Fashion-MNIST")[0, 0], torch.tensor(GREY) / 255)
    with pytest.raises(FileNotFoundError, match="cifar10"):
        open_images("imagenet")


STACK = np.random.default_rng(1).integers(256, size=(6, 8, 10), dtype=np.uint8)
EXPECTED = torch.tensor(STACK[:, None]) / 255


def save_pictures(folder, stack=STACK, first=0):
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(stack, first):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def test_linked_folders_are_followed_once(tmp_path):
    folder = save_pictures(tmp_path / "data", STACK[:2])
    (folder / "more").symlink_to(save_pictures(tmp_path / "elsewhere", STACK[2:]))
    (folder / "more/loop").symlink_to(folder)
    assert torch.equal(everything(folder), EXPECTED)
    (folder / "unmounted").symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="unmounted is a link"):
        open_images(folder)


def test_every_page_of_a_tiff(tmp_path):
    for name, pages in {"a.tif": STACK[:4], "b.tiff": STACK[4:]}.items():
        first, *rest = map(Image.fromarray, pages)
        first.save(tmp_path / name, save_all=True, append_images=rest)
    assert torch.equal(open_images(tmp_path).batch([5, 0, 3, 1]), EXPECTED[[5, 0, 3, 1]])
    assert torch.equal(everything(tmp_path / "a.tif"), EXPECTED[:4])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_sideways_picture_is_upright_in_a_folder_and_in_a_data_set(tmp_path, suffix):
    sideways, path = Image.Exif(), tmp_path / f"a.{suffix}"
    sideways[0x0112] = 6
    Image.fromarray(np.rot90(STACK[0])).save(path, exif=sideways, lossless=True)
    with Image.open(path) as picture:
        for data in (tmp_path, [picture]):
            assert torch.equal(everything(data, channels=1), EXPECTED[:1])


def tiff(values):
    """An uncompressed file of any sample type, some of which Pillow does not write."""
    (height, width), kind = values.shape, {"u": 1, "i": 2, "f": 3}[values.dtype.kind]
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 1, 273: 8}
    tags |= {277: 1, 278: height, 279: values.nbytes, 339: kind}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + values.nbytes) + values.tobytes() + directory


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("<i1", -100, 90),
        ("<i2", -1024, 3000),
        ("<i4", -7e4, 9e5),
        ("<u4", 0, 4e9),
        ("<f4", -2, 0.5),
    ],
)
def test_signed_and_32_bit_pictures_keep_their_values(tmp_path, dtype, low, high):
    values = np.linspace(low, high, 24).reshape(4, 6).astype(dtype)
    (tmp_path / "scan.tif").write_bytes(tiff(values))
    assert torch.equal(everything(tmp_path)[0, 0], torch.tensor(values.astype(np.float32)))
    with pytest.raises(ValueError, match="share no scale"):
        open_images(save_pictures(tmp_path))


def test_twelve_bit_colour_is_not_cut_to_four_bits(tmp_path):
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    header = struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0)
    row = zlib.compress(b"\0" + struct.pack(">6H", 4095, 0, 9, 700, 80, 3000))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", row) + chunk(b"IEND", b"")
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(ValueError, match=r"deep\.png.*16 bits"):
        everything(tmp_path)


def test_no_one_item_decides_for_a_data_set():
    colour = Image.fromarray(STACK[:3].transpose(1, 2, 0))
    assert torch.equal(everything([Image.fromarray(STACK[0]), colour])[1], EXPECTED[:3, 0])
    with pytest.raises(ValueError, match="item 1 is uint8"):
        everything([STACK[0] / 255, STACK[1]])


def test_arrays_beside_pictures(tmp_path):
    np.save(tmp_path / "labels.npy", np.eye(6))
    torch.save({"step": torch.ones(1), "loss": torch.ones(2)}, tmp_path / "model.pt")
    assert torch.equal(everything(save_pictures(tmp_path)), EXPECTED)
    np.save(tmp_path / "samples.npy", STACK)
    with pytest.raises(ValueError, match=r"both pictures.*samples\.npy"):
        open_images(tmp_path)
    for number in range(1, 6):
        (tmp_path / f"{number}.png").unlink()
    assert torch.equal(everything(tmp_path), EXPECTED)  # the picture that is left is a preview
    (tmp_path / "photo.HEIC").touch()
    with pytest.raises(ValueError, match=r"photo\.HEIC"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    ("pieces", "layout"),
    [
        (STACK, None),
        (STACK[:, None], None),
        (STACK[..., None], None),
        ([STACK[:5], STACK[5:]], "nhw"),
    ],
    ids=["HW", "CHW", "HWC", "stacks"],
)
def test_a_folder_of_arrays(tmp_path, pieces, layout):
    for number, piece in enumerate(pieces):
        np.save(tmp_path / f"slice_{number}.npy", piece)
    assert torch.equal(everything(tmp_path, layout=layout), EXPECTED)
    if layout:
        with pytest.raises(ValueError, match="one image or a stack"):
            open_images(tmp_path)
        np.save(tmp_path / "test.npy", STACK)
        with pytest.raises(ValueError, match="several arrays"):
            open_images(tmp_path, layout=layout)


def test_what_torch_users_have(tmp_path):
    torch.save((torch.tensor(STACK), torch.arange(6)), tmp_path / "training.pt")
    torch.save(EXPECTED.bfloat16(), tmp_path / "half.pt")
    assert torch.equal(everything(tmp_path / "training.pt"), EXPECTED)
    for data in (tmp_path / "half.pt", EXPECTED.bfloat16(), list(EXPECTED.bfloat16())):
        assert torch.equal(everything(data), EXPECTED.bfloat16().float())
    assert torch.equal(everything(DataLoader(EXPECTED, 4, shuffle=True)), EXPECTED)
    for split in (
        {"sampler": SubsetRandomSampler([1, 4])},
        {"sampler": [4, 1]},
        {"batch_sampler": [[1], [4]]},
    ):
        assert torch.equal(everything(DataLoader(EXPECTED, **split)), EXPECTED[[1, 4]])
    with pytest.raises(ValueError, match="collate_fn"):
        open_images(DataLoader(EXPECTED, collate_fn=lambda items: 2 * torch.stack(items)))
    with pytest.raises(TypeError, match="generator; pass a path"):
        open_images(image for image in EXPECTED)


def test_a_complex_channel_is_two_real_ones():
    values = torch.randn(3, 2, 4, 5, dtype=torch.complex128)
    found = everything(values.conj())
    assert torch.equal(found[:, 0::2], values.real.float())
    assert torch.equal(found[:, 1::2], -values.imag.float())


def test_slices_saved_with_other_arrays(tmp_path):
    for number, pixels in enumerate(STACK):
        stored = pixels if number % 2 else pixels[None]
        np.savez(tmp_path / f"{number}.npz", image=stored, coils=STACK[:4], label=number)
    assert torch.equal(everything(tmp_path), EXPECTED)
    np.savez(tmp_path / "6.npz", pixels=STACK[0], coils=STACK[:4])
    with pytest.raises(ValueError, match=r"6\.npz: it holds pixels, coils"):
        open_images(tmp_path)
    (tmp_path / "6.npz").unlink()
    for number in range(2):
        np.save(tmp_path / f"mask_{number}.npy", STACK[0])
    with pytest.raises(ValueError, match=r"mask_0\.npy.*annotation"):
        open_images(tmp_path)


def test_one_colour_image_is_not_taken_for_a_stack():
    colour = STACK[:3].transpose(1, 2, 0)
    with pytest.raises(ValueError, match="one colour image"):
        open_images(colour)
    assert torch.equal(everything(colour, layout="nhwc")[0], EXPECTED[:3, 0])
    assert open_images(colour, layout="nhw").shape == (1, 10, 3)
