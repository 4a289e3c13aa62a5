import re

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from examples import editing, single_noise, two_modes, undersampled_mri


def invoke(example, *arguments):
    return (
        CliRunner().invoke(example.main, list(map(str, arguments)), catch_exceptions=False).output
    )


def is_drawn(path):
    return np.asarray(Image.open(path)).std() > 10


@pytest.mark.slow
def test_the_mri_example_beats_filling_with_zeros(tmp_path):
    printed = invoke(undersampled_mri, "--n", 2, "--out", tmp_path / "a.png")
    zero_filled, one, mean = map(float, re.findall(r"(\S+) dB", printed))
    assert zero_filled + 3 < one < mean
    assert is_drawn(tmp_path / "a.png")


@pytest.mark.slow
def test_figures_are_drawn(tmp_path):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).random((20, 8, 8)))
    invoke(two_modes, "--steps", 5, "--out", tmp_path / "modes.png")
    invoke(
        single_noise,
        tmp_path / "data.npy",
        "--steps",
        1,
        "--n",
        1,
        "--out",
        tmp_path / "single.png",
    )
    invoke(editing, "--rows", 1, "--out", tmp_path)
    assert [is_drawn(path) for path in tmp_path.glob("*.png")] == [True] * 4
