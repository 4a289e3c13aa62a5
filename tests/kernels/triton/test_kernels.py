"""Each kernel against the torch back end: on the GPU if there is one, else interpreted."""

import random
from dataclasses import replace

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends.gpu import candidates
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_kernels.epilogue import Epilogue, Tile, finish
from ncsn_kernels.statistics import merge, new_statistics
from testbed.accuracy import error
from tests.goldens import SCORES, TRAINED, reference
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import quick_then_slow, tiny
from tests.kernels.triton.rig import (
    CANDIDATES,
    CARD,
    GUARD,
    SMALL_WHOLE_IMAGE,
    evaluate,
    every_operation,
    force,
    labels_for,
    trials,
    unet_operations,
)

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
SMALL = "ncsn_small", "ncsnv2_small"
WIDE = "ncsn_cifar", "ncsnv2_cifar", "ncsn_mnist"  # the interpreter takes minutes for each


@pytest.mark.parametrize("candidate", quick_then_slow(CANDIDATES, 1), ids=str)
@pytest.mark.parametrize(
    ("seed", "channels", "height", "width"),
    [pytest.param(0, 64, 17, 19, marks=EXHAUSTIVE), (1, 24, 9, 5)],
)
def test_every_candidate(candidate, seed, channels, height, width, guard_bands, monkeypatch):
    force(monkeypatch, candidate)
    check_in_fp16(every_operation(seed, channels), torch.rand(2, 3, height, width), guard_bands)


@pytest.mark.parametrize(
    ("candidate", "first", "second", "size"),
    [
        (candidates.SMALL, 16, 8, (6, 10)),
        (candidates.CUDNN, 16, 16, (4, 6)),
        *(pytest.param(c, 64, 48, (18, 20), marks=EXHAUSTIVE) for c in CANDIDATES[:-1]),
        pytest.param(CANDIDATES[-1], 64, 48, (18, 20), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_unets_layers_in_chunks(candidate, first, second, size, guard_bands, monkeypatch):
    force(monkeypatch, candidate)
    check_in_fp16(unet_operations(first, second), torch.rand(3, 3, *size), guard_bands, chunk=2)


@torch.no_grad()
def check_in_fp16(module, x, guard_bands, chunk=None):
    program = evaluate(TritonBackend(DEVICE, "fp16"), module, x, chunk)
    first = program.outputs[0].clone()
    assert error(first, module(x, labels_for(x))) < 3e-3
    assert all(t[:GUARD].isnan().all() and t[-GUARD:].isnan().all() for t in guard_bands)
    for _ in range(200 * DEVICE.type.count("cuda")):  # a race shows as a result that moves
        program.run()
        assert torch.equal(program.outputs[0], first)


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize("seed", range(2, 8))
@torch.no_grad()
@pytest.mark.slow
def test_random_shapes_in_fp32(seed, monkeypatch):
    pick = random.Random(seed)
    force(monkeypatch, pick.choice([candidates.SMALL, SMALL_WHOLE_IMAGE, candidates.CUDNN]))
    size, module = (
        (pick.randint(4, 20), pick.randint(4, 36)),
        every_operation(seed, pick.choice([3, 16, 40])),
    )
    if seed > 5:
        size, module = [side // 4 * 2 for side in size], unet_operations(16, pick.choice([4, 22]))
    x = torch.rand(1, 3, *size)
    (found,) = evaluate(TritonBackend(DEVICE, "fp32"), module, x).outputs
    assert error(found, module(x, labels_for(x))) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.gpu] * (n in WIDE) + EXHAUSTIVE * (n not in SMALL))
        for n in SCORES + TRAINED
    ],
)
@torch.no_grad()
def test_goldens_in_fp16(name):
    model, case = reference(name)
    score = ncsn_fast.accelerate(model, backend="triton", precision="fp16")
    assert error(score(case["x"].to(DEVICE), case["labels"]), case["score"]) < 5e-3


@pytest.mark.slow
def test_statistics_of_a_plane_with_mean_100_and_deviation_a_tenth():
    plane = (100 + 0.1 * torch.randn(1, 640, 320, 16)).to(DEVICE)
    tile = Tile(16, 32, 16, 4)
    statistics, merged = new_statistics(plane, tile.count(plane)), new_statistics(plane, 1)
    epilogue = Epilogue(
        plane.new_zeros(1, 16), (), "elu", False, plane, stores=False, statistics=statistics
    )
    finish(plane, epilogue, tile)
    merge(statistics, merged)
    count, mean, squares = merged[0, 0].double()
    variance, expected_mean = torch.var_mean(plane.double(), (0, 1, 2), correction=0)
    torch.testing.assert_close(mean, expected_mean, atol=2e-5, rtol=0)
    torch.testing.assert_close(squares / count, variance, atol=0, rtol=1e-4)


def test_the_trial_passes_right_candidates_and_catches_a_wrong_one():
    layers = trials(unet_operations(16, 8).plan((3, 3, 4, 6)), "fp16", ["b", "c", "shortcut"])
    for trial in (
        *layers.values(),
        *trials(every_operation(0, 24).plan((3, 3, 9, 7)), "fp16").values(),
    ):
        found = candidates.candidates_for(trial.bound, CARD)
        assert all(map(trial.is_right, found)), trial.bound.conv.name
    misplaced = replace(trial.bound.convolution, dilation=2)
    trial.bound = replace(trial.bound, convolution=misplaced)
    assert not trial.is_right(candidates.SMALL)


@pytest.mark.skipif(CARD.capability != 90, reason="only Hopper has the registers for it")
@pytest.mark.parametrize(("channels", "size"), [(40, (3, 5)), (100, (4, 4)), (128, (7, 6))])
def test_a_small_image_is_finished_in_registers(channels, size):
    (trial,) = trials(every_operation(0, channels).plan((2, 3, *size)), "fp16", ["a"]).values()
    candidate = SMALL_WHOLE_IMAGE._replace(tma=True)
    assert candidate.tile(trial.bound, CARD).count(trial.bound.epilogue.target) == 1
    assert trial.is_right(candidate)


@pytest.mark.parametrize(("height", "width"), [(2, 2), (2, 4)])
def test_maps_of_one_or_two_pixels(height, width):
    """A norm over them would multiply any difference between a value and its statistics by 316."""
    (trial,) = trials(every_operation(0, 24).plan((3, 3, height, width)), "fp16", ["h"]).values()
    assert trial.bound.next_prologue.norm
    assert all(
        map(trial.is_right, [*candidates.candidates_for(trial.bound, CARD), SMALL_WHOLE_IMAGE])
    )


@pytest.mark.slow
@pytest.mark.parametrize("conditional", [False, True])
@torch.no_grad()
def test_the_deepest_network_at_its_smallest_size(conditional):
    model, x = tiny(depth="deepest", width=8, conditional=conditional), torch.rand(1, 1, 8, 8)
    found, on_torch = (
        error(
            ncsn_fast.accelerate(model, backend=name, precision="fp16")(x.to(DEVICE), 0),
            model(x, 0),
        )
        for name in ("triton", "torch")
    )
    assert found < 2 * on_torch
