import re

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from examples import editing, inverse_problem, single_noise, two_modes


def invoke(example, *arguments):
    return (
        CliRunner().invoke(example.main, list(map(str, arguments)), catch_exceptions=False).output
    )


def is_drawn(path):
    return np.asarray(Image.open(path)).std() > 10


@pytest.mark.slow
def test_both_ways_solve_the_inverse_problem(tmp_path):
    printed = invoke(inverse_problem, "--n", 2, "--out", tmp_path / "a.png")
    least_squares, callback, own_loop = map(float, re.findall(r"error (\S+)", printed))
    assert max(callback, own_loop) < least_squares / 2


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
