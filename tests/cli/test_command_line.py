import errno
import json
import os
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import ncsn_fast
from ncsn_fast.data.pictures import to_bytes
from tests.goldens import DATA
from tests.helpers import COMMAND, TORCHRUN, kill_when, run, tiny


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def test_every_format_holds_samples_images(shell, tmp_path):
    expected = ncsn_fast.sample("model.safetensors", 5, seed=7, first=2, steps_per_level=3)
    line = "sample model.safetensors --n 5 --seed 7 --first 2 --steps-per-level 3"
    for k, out in enumerate(["png", "all.npz", "raw --format npy"]):
        shell(f"{line} --out {out} --grid grid{k}.png --gif chain{k}.gif")
    pictures = [np.asarray(Image.open(f"png/{index:06}.png")) for index in range(2, 7)]
    assert np.array_equal(pictures, to_bytes(expected))
    assert np.array_equal(np.load("all.npz")["arr_0"], to_bytes(expected))
    assert np.array_equal(np.load("raw/samples_from_000002.npy"), expected)
    assert len({(tmp_path / f"grid{k}.png").read_bytes() for k in range(3)}) == 1
    with Image.open("chain0.gif") as animation:
        assert (animation.n_frames, animation.size) == (10, (28, 18))
    assert json.loads((tmp_path / "png/ncsn_fast.json").read_text())["seed"] == 7


def test_data_that_is_no_picture_stays_raw(shell):
    ncsn_fast.save(tiny(channels=2), "mri.safetensors")
    shell("sample mri.safetensors --n 2 --out out")
    assert np.array_equal(
        np.load("out/samples.npy"), ncsn_fast.sample("mri.safetensors", 2, seed=0)
    )
    assert "--format npy" in shell("sample mri.safetensors --n 2 --out out.npz", fails=True)


@pytest.mark.parametrize("file_format", ["png", "npz"])
@pytest.mark.slow
def test_killed_then_resumed_by_two_processes(shell, tmp_path, file_format):
    line = "sample model.safetensors -n 60 --batch-size 2 --steps-per-level 15 --device cpu"
    line += f" --format {file_format} --out"
    shell(f"{line} whole")
    broken = tmp_path / "broken"
    kill_when(lambda: any(broken.rglob("000003.*")), *COMMAND, *line.split(), broken)
    done = len([*broken.rglob("0*")])
    assert 0 < done < 60
    printed = run(*TORCHRUN, *line.split(), broken, cwd=tmp_path).stdout
    assert sum(map(int, re.findall(r"(\d+) new images", printed))) == 60 - done
    assert contents(broken) == contents(tmp_path / "whole")
    assert shell(f"{line} broken").startswith("0 new")


def test_an_array_grows_but_never_shrinks(shell):
    shell("sample model.safetensors --n 3 --out a.npy --device cpu")
    assert shell("sample model.safetensors --n 5 --out a.npy --device cpu").startswith("2 new")
    assert "holds 5 images" in shell(
        "sample model.safetensors --n 4 --out a.npy --device cpu", fails=True
    )
    assert np.array_equal(
        np.load("a.npy"), ncsn_fast.sample("model.safetensors", 5, seed=0, device="cpu")
    )


@pytest.mark.slow
def test_runs_do_not_mix(shell, tmp_path):
    assert "diverged" in shell("sample model.safetensors --n 2 --out out --step-size 9", fails=True)
    shell("sample model.safetensors --n 2 --out out")
    before = contents(tmp_path / "out")
    ncsn_fast.save(tiny(channels=3, width=5), "other.safetensors")
    for change, message in [
        ("model.safetensors --seed 1", "seed is 0 there, not 1"),
        ("model.safetensors --step-size 1e-6", "step_size"),
        ("model.safetensors --activation relu", "activation"),
        ("other.safetensors", "model is"),
    ]:
        assert message in shell(f"sample {change} --n 4 --out out", fails=True)
    assert contents(tmp_path / "out") == before
    (tmp_path / "out/ncsn_fast.json").unlink()
    assert "exists" in shell("sample model.safetensors --n 4 --out out", fails=True)


def test_a_full_disk_leaves_no_part_of_a_file(shell, tmp_path, monkeypatch):
    shell("sample model.safetensors --n 1 --out out")

    def save(self, file, *arguments):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Image.Image, "save", save)
    assert "No space left" in shell("sample model.safetensors --n 9 --out out", fails=True)
    assert sorted(contents(tmp_path / "out")) == ["000000.png", "ncsn_fast.json"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample absent --n 1 --out out", "no file, folder or bundled model"),
        ("sample fashion --n -1 --out out", "--n"),
        ("sample fashion --n 1 --out out --shape big", "--shape"),
        ("sample fashion --n 1 --out out --grid out/grid.png", "outside"),
        (f"sample {DATA}/checkpoints/bare_state_dict --n 1 --out out", "pass --shape"),
        ("sample fashion --n 1 --out a.npy --grid a.npy", "picture's name"),
        ("train . --out run", "outside"),
        ("convert fashion model.safetensors", "exists"),
        ("convert fashion new.safetensors --step-size -1", "step_size must be a positive"),
        ("inpaint fashion . --mask model.safetensors --out done", "outside"),
        ("train absent --out run", "no file or folder"),
    ],
)
@pytest.mark.slow
def test_errors_are_one_line(shell, line, message):
    assert message in shell(line, fails=True)


def test_inpaint(shell):
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    known = np.tile(np.arange(12) < 5, (9, 1))
    Image.fromarray(pixels).save("photo.png")
    Image.fromarray(known).save("mask.png")
    line = "inpaint model.safetensors photo.png --mask mask.png --completions 2 --out done"
    shell(line)
    first, second = (np.asarray(Image.open(f"done/photo_{k}.png")) for k in range(2))
    assert np.array_equal(first[known], pixels[known])
    assert not np.array_equal(first, second)
    assert shell(line).startswith("0 new")


@pytest.mark.slow
def test_info_convert_and_bench(shell):
    folder = DATA / "checkpoints/ncsnv2_ema"
    printed = shell(f"info {folder} --device cpu")
    for part in (
        "EMA weights from checkpoint_5000.pth",
        "assumed",
        "back end: cpu",
        "78 operations",
    ):
        assert part in printed
    shell(f"convert {folder} ours.safetensors")
    shell("convert ours.safetensors back/checkpoint.pth")
    assert torch.equal(ncsn_fast.sample("back", 1, seed=0), ncsn_fast.sample(folder, 1, seed=0))
    assert "eager loop" in shell("bench ours.safetensors --batch-size 2 --seconds 0")


def test_help_does_not_wait_for_torch():
    done = run(sys.executable, "-X", "importtime", *COMMAND[1:], "sample", "--help")
    assert "ncsn-fast sample fashion" in done.stdout
    assert not re.search(r"\b(torch|numpy)\b", done.stderr)


def test_an_unforeseen_error_is_one_line_unless_the_traceback_is_wanted(shell, monkeypatch):
    monkeypatch.setattr(ncsn_fast, "save", lambda *_: {}["oops"], raising=False)
    assert "KeyError: 'oops' (--traceback" in shell("convert fashion a.safetensors", fails=True)
    with pytest.raises(KeyError):
        shell("convert fashion a.safetensors --traceback")
