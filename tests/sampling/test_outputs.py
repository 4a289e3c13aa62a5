"""No command loses or mixes finished work."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ncsn_fast
from ncsn_fast.sampling.to_disk.job import Job
from ncsn_fast.sampling.to_disk.outputs import Output
from tests.goldens import DATA
from tests.helpers import tiny

SAMPLE = "sample model.safetensors --device cpu --batch-size 2"
INPAINT = "inpaint model.safetensors --device cpu --batch-size 2"
KNOWN = np.tile(np.arange(8) < 3, (8, 1))


def expected(n):
    return ncsn_fast.sample("model.safetensors", n, seed=0, device="cpu")


@pytest.fixture
def interrupted(shell, monkeypatch):
    """Runs a command that is stopped once it has written the images below index `end`."""

    def call(line, end):
        def write(self, index, image, write=Output.write):
            if index >= end:
                raise KeyboardInterrupt
            write(self, index, image)

        with monkeypatch.context() as patch:
            patch.setattr(Output, "write", write)
            patch.setattr("click.core.echo", lambda *_, **__: None)  # the new line after ^C
            assert "interrupted" in shell(line, fails=True)

    return call


def test_a_smaller_n_spares_an_interrupted_jobs_images(shell, interrupted):
    interrupted(f"{SAMPLE} --n 9 --out a.npy", 6)
    assert shell(f"{SAMPLE} --n 2 --out a.npy").startswith("0 new")
    assert np.array_equal(np.load("a.npy"), expected(2))
    assert shell(f"{SAMPLE} --n 9 --out a.npy").startswith("3 new")
    assert np.array_equal(np.load("a.npy"), expected(9))
    assert not Path(".a.npy.parts").exists()


@pytest.mark.parametrize("small", [1, 4])
@pytest.mark.slow
def test_a_smaller_n_beside_a_running_job(shell, monkeypatch, small):
    def draw_with_a_visitor(self, missing, progress, draw=Job._draw):
        draw(self, missing[:4], progress)
        monkeypatch.setattr(Job, "_draw", draw)
        shell(f"{SAMPLE} --n {small} --out a.npy")
        draw(self, missing[4:], progress)

    monkeypatch.setattr(Job, "_draw", draw_with_a_visitor)
    assert shell(f"{SAMPLE} --n 9 --out a.npy").startswith("9 new")
    assert np.array_equal(np.load("a.npy"), expected(9))


def test_an_unfinished_file_that_another_command_removes_is_written_again(shell, monkeypatch):
    def fsync(descriptor, once=[True], fsync=os.fsync):  # noqa: B006
        for partial in Path("out").glob(".000000.png.*") if once else ():
            partial.unlink()
            once.clear()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    shell(f"{SAMPLE} --n 1 --out out")
    assert Path("out/000000.png").exists()


def test_images_left_without_their_record_are_not_mixed_in(shell, interrupted):
    interrupted(f"{SAMPLE} --n 9 --out a.npy", 4)
    Path("a.npy.json").unlink()
    assert "exists" in shell(f"{SAMPLE} --n 9 --out a.npy --seed 1", fails=True)


CHANGES = {
    "cut short": lambda: os.truncate("a.npy", 1000),
    "another type": lambda: np.save("a.npy", np.load("a.npy").astype(np.float64)),
    "transposed": lambda: np.save("a.npy", np.load("a.npy").transpose(0, 2, 3, 1)),
    "filtered": lambda: np.save("a.npy", np.load("a.npy")[[0, 2]]),
    "rescaled": lambda: np.save("a.npy", 255 * np.load("a.npy")),
    "a cut archive": lambda: os.truncate("a.npz", 200),
    "labels added": lambda: np.savez("a.npz", np.load("a.npz")["arr_0"], np.arange(3)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_changed_array_is_not_extended(shell, change):
    out = Path("a.npz" if change in ("a cut archive", "labels added") else "a.npy")
    shell(f"{SAMPLE} --n 3 --out {out}")
    CHANGES[change]()
    before = out.read_bytes()
    assert "has been changed" in shell(f"{SAMPLE} --n 5 --out {out}", fails=True)
    assert out.read_bytes() == before


@pytest.mark.parametrize("text", ["", "[]", '{"files": 3}'])
@pytest.mark.slow
def test_a_damaged_record_is_named(shell, text):
    shell(f"{SAMPLE} --n 1 --out out")
    Path("out/ncsn_fast.json").write_text(text)
    assert "ncsn_fast.json are damaged" in shell(f"{SAMPLE} --n 2 --out out", fails=True)


@pytest.mark.parametrize("preview", ["--grid mine.png", "--gif mine.gif"])
@pytest.mark.slow
def test_a_preview_replaces_only_its_own_earlier_version(shell, preview):
    path = Path(preview.split()[1])
    path.write_bytes(b"a figure")
    assert "exists" in shell(f"{SAMPLE} --n 1 --out out {preview}", fails=True)
    assert path.read_bytes() == b"a figure"
    assert not Path("out").exists()
    path.unlink()
    for n, width in ((1, 8), (4, 18)):
        shell(f"{SAMPLE} --n {n} --out out {preview}")
        with Image.open(path) as picture:
            assert picture.width == width
    assert "exists" in shell(f"{SAMPLE} --n 1 --out other {preview}", fails=True)


@pytest.mark.parametrize(
    ("begun", "option", "goes_on"),
    [("fp16", "", True), ("fp16", "--precision fp32", False), ("fp8", "", False)],
)
@pytest.mark.slow
def test_a_job_begun_on_a_gpu_goes_on_on_a_cpu(shell, begun, option, goes_on):
    shell(f"{SAMPLE} --n 1 --out out")
    record = Path("out/ncsn_fast.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"precision": begun}))
    printed = shell(f"{SAMPLE} --n 2 --out out {option}", fails=not goes_on)
    assert ("1 new" if goes_on else "precision is") in printed


def test_a_released_output_is_extended(shell):
    shutil.copytree(DATA / "outputs_v1", ".", dirs_exist_ok=True)
    before, line = np.load("a.npy"), f"{SAMPLE} --out a.npy"
    assert shell(f"{line} --n 2").startswith("0 new")
    assert "exists" in shell(f"{line} --n 3 --grid grid.png", fails=True)  # it may be anyone's
    assert np.array_equal(np.load("a.npy")[:2], before)
    torch.testing.assert_close(torch.tensor(np.load("a.npy")), expected(3), atol=1e-4, rtol=0)
    CHANGES["filtered"]()
    assert "has been changed" in shell(f"{line} --n 4", fails=True)


@pytest.fixture
def photos(shell):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    Path("photos/holiday").mkdir(parents=True)
    for name, picture in zip(("a", "b", "holiday/c"), pixels, strict=True):
        Image.fromarray(picture).save(f"photos/{name}.png")
    Image.fromarray(KNOWN).save("mask.png")
    return pixels.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("out", ["done", "done.npy"])
@pytest.mark.slow
def test_inpainting_resumes_and_shards(shell, interrupted, monkeypatch, photos, out):
    line = f"{INPAINT} photos --mask mask.png --completions 2 --out {out}"
    interrupted(line, 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert shell(line).startswith("2 new")
    right = ncsn_fast.inpaint(
        "model.safetensors", photos, KNOWN, completions=2, seed=0, device="cpu"
    )
    if out == "done.npy":
        assert np.array_equal(np.load(out), right)
    else:
        names = [f"done/{name}_{k}.png" for name in ("a", "b", "holiday/c") for k in range(2)]
        found = np.stack([np.asarray(Image.open(name)) for name in names])
        assert np.array_equal(found, (255 * right).round().permute(0, 2, 3, 1))
    Image.fromarray(~KNOWN).save("mask.png")
    assert "known_pixels" in shell(line, fails=True)


def test_other_pictures_may_be_inpainted_into_the_same_folder(shell, photos):
    for name in "ab":
        shell(f"{INPAINT} photos/{name}.png --mask mask.png --out done")
    assert "exists" in shell(f"{INPAINT} photos --mask mask.png --out done", fails=True)
    assert sorted(path.name for path in Path("done").glob("*.png")) == ["a_0.png", "b_0.png"]


@pytest.mark.parametrize(
    "pixels",
    [
        np.dstack([np.full((8, 8, 3), 30), 255 * KNOWN]).astype(np.uint8),
        KNOWN.astype(np.uint8),
        65535 * KNOWN.astype(np.uint16),
        np.dstack([255 * KNOWN] * 3 + [np.full((8, 8), 255)]).astype(np.uint8),
    ],
    ids=["an erased hole", "ones", "16 bits", "opaque"],
)
@pytest.mark.slow
def test_masks_as_people_make_them(shell, photos, pixels):
    Image.fromarray(pixels).save("mask.png")
    shell(f"{INPAINT} photos/a.png --mask mask.png --out a.npy")
    kept = np.load("a.npy")[0] == photos[0] / np.float32(255)
    assert np.array_equal(kept.all(0), KNOWN)


def test_a_photo_is_no_mask(shell, photos):
    assert "must be white" in shell(f"{INPAINT} photos --mask photos/a.png --out a", fails=True)


def test_complex_samples_are_written_as_such(shell):
    model = tiny(channels=2)
    model.sampling = type(model.sampling)(**vars(model.sampling) | {"is_complex": True})
    ncsn_fast.save(model, "model.safetensors")
    shell(f"{SAMPLE} --n 2 --out out --grid grid.png --gif chain.gif")
    assert np.load("out/samples.npy").dtype == np.complex64
    assert np.array_equal(np.load("out/samples.npy"), expected(2))
