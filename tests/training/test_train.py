import csv
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock

import ncsn_fast
from ncsn_fast.checkpoint.native import read_safetensors
from ncsn_fast.training import learner, loop
from ncsn_fast.training.recipe import make_recipe
from tests.goldens import DATA
from tests.helpers import COMMAND, TORCHRUN, kill_when, run, tiny

SMALL = {"width": 4, "batch_size": 4, "report_every": 0, "device": "cpu"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
BARS = (np.arange(8) < np.arange(40)[:, None, None] % 9).repeat(8, 1).astype(np.float32)


def state(folder):
    tensors, header = read_safetensors(folder / "model.safetensors")
    return tensors, header["training"]["step"]


def same_state(first, second):
    (a, a_step), (b, b_step) = state(first), state(second)
    return a_step == b_step and a.keys() == b.keys() and all(torch.equal(a[k], b[k]) for k in a)


@pytest.mark.parametrize("options", [{}, {"family": "ncsn"}, {"loss": "sliced"}], ids=str)
@pytest.mark.slow
def test_training_lowers_the_held_out_loss(tmp_path, options):
    settings = SMALL | {
        "width": 8,
        "batch_size": 16,
        "report_every": 60,
        "sigmas": [2, 1, 0.5],
        "learning_rate": 3e-3,
    }
    model = ncsn_fast.train(BARS, tmp_path, steps=60, **settings, **options)
    with (tmp_path / "reports/held_out_000060.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert len(losses) == 3
    assert np.mean(losses) < 0.4  # a score of zero gives 0.5
    assert (tmp_path / "reports/samples_000060.png").exists()
    assert hasattr(model.normalizer, "embed") == ("family" in options)


def test_the_ladder_and_range_come_from_the_data(tmp_path):
    data = 500 * np.stack([BARS, -BARS], axis=1)[..., :6, :] + 100
    model = ncsn_fast.train(data, tmp_path, steps=2, **SMALL)
    assert model.sigmas[0] == pytest.approx(500 * np.sqrt(2 * 6 * 8), rel=0.01)
    assert model.sigmas[-1] == pytest.approx(10)
    assert (model.sampling.shape, model.sampling.data_range) == ((2, 6, 8), (-400, 600))
    still = {"step_size": 1e-30, "denoise": False}
    torch.testing.assert_close(
        ncsn_fast.sample(tmp_path, 3, init=data[:3], **still),
        torch.tensor(data[:3]),
        atol=1e-3,
        rtol=0,
    )
    assert ncsn_fast.sample(tmp_path, 3, **still).max() == pytest.approx(600, abs=30)


@pytest.fixture
def seen(monkeypatch):
    """The least and the greatest value of each batch, as a fraction of the model's range."""
    spans, take_step = [], learner.Learner.take_step

    def spy(self, x):
        low, high = self.model.input_range
        spans.append(tuple((end.item() - low) / (high - low) for end in x.aminmax()))
        return take_step(self, x)

    monkeypatch.setattr(learner.Learner, "take_step", spy)
    return spans


@pytest.mark.parametrize(
    ("data", "data_range"),
    [
        (BARS.astype(np.uint8), (0, 1)),
        ((4095 * BARS).astype(np.uint16), (0, 4095)),
        ((65535 * BARS).astype(np.uint16), None),
        ((51 * BARS).astype(np.uint8), (0, 0.2)),
        (1e-3 * BARS, (0, 1e-3)),
        (2e-3 * BARS - 1e-3, (-1e-3, 1e-3)),
    ],
    ids=["a mask", "12 bits", "16 bits", "dark pictures", "small floats", "signed floats"],
)
@pytest.mark.slow
def test_the_scale_suits_the_values(tmp_path, seen, data, data_range):
    for steps in (1, 2):  # a resumed run keeps it
        model = ncsn_fast.train(data, tmp_path, steps=steps, dequantize=True, **SMALL)
    assert model.sampling.data_range == (data_range and pytest.approx(data_range))
    assert all(0 <= low < 1 / 256 and 255 / 256 < high <= 1 for low, high in seen)
    low, high = model.input_range
    assert model.sigmas[-1] == pytest.approx((high - low) / 100)


@pytest.mark.slow
def test_fine_tuning_reads_data_in_the_models_units_or_refuses_it(tmp_path, seen):
    model, options = tiny(), {"steps": 1, "batch_size": 4, "report_every": 0, "device": "cpu"}
    model.sampling = replace(model.sampling, data_range=(0.0, 255.0))
    ncsn_fast.train((255 * BARS).astype(np.uint8), tmp_path / "run", init=model, **options)
    assert seen == [(0, 1)]
    for data in (BARS, 4095 * BARS):
        with pytest.raises(ValueError, match=r"lie in \[0, 255\]"):
            ncsn_fast.train(data, tmp_path / "other", init=model, **options)


def test_complex_data_comes_back_complex(tmp_path):
    data = torch.tensor(BARS - 2j * BARS[::-1])[:, None]
    model = ncsn_fast.train(data, tmp_path, steps=1, sigmas=[1, 0.1], **SMALL | {"report_every": 1})
    assert model.sampling.shape == (2, 8, 8)
    still = ncsn_fast.sample(tmp_path, 3, init=data[:3], step_size=1e-30, denoise=False)
    torch.testing.assert_close(still, data[:3], atol=1e-5, rtol=0)
    assert (tmp_path / "reports/samples_000001.png").exists()


def test_running_out_of_memory_names_the_batch_size_and_holds_no_folder(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            learner, "denoising_loss", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
        )
        with pytest.raises(MemoryError, match="batch of 64: pass a smaller batch_size"):
            ncsn_fast.train(BARS, tmp_path, steps=1, **SMALL | {"batch_size": 64})
    ncsn_fast.train(BARS, tmp_path, steps=1, **SMALL)
    assert state(tmp_path)[1] == 1


@pytest.mark.slow
def test_without_a_terminal_it_logs_its_steps_and_its_resuming(tmp_path, capsys):
    for steps, progress in ((2, None), (3, None), (4, False)):
        ncsn_fast.train(BARS, tmp_path, steps=steps, progress=progress, **SMALL)
    assert re.sub(r"loss [\d.]+", "loss L", capsys.readouterr().err).splitlines() == [
        "step 1 of 2: loss L",
        "step 2 of 2: loss L",
        f"resuming {tmp_path} at step 2 of 3",
        "step 3 of 3: loss L",
    ]


def test_a_released_run_on_12_bit_data_keeps_its_scale(tmp_path, seen):
    folder = shutil.copytree(DATA / "run_v1_12_bits", tmp_path / "run")
    ncsn_fast.train((4095 * BARS).astype(np.uint16), folder, steps=2, **SMALL | {"width": 2})
    assert seen == [(0, pytest.approx(4095 / 65535))]


def test_the_average(tmp_path):
    first = ncsn_fast.train(BARS, tmp_path, steps=1, ema=0.15, **SMALL).end_conv.weight
    second = ncsn_fast.train(BARS, tmp_path, steps=2, ema=0.15, **SMALL).end_conv.weight
    raw = ncsn_fast.load(tmp_path, ema=False).end_conv.weight
    torch.testing.assert_close(second, 0.15 * first + 0.85 * raw, atol=1e-7, rtol=0)
    assert not torch.equal(second, raw)


@pytest.mark.slow
def test_killed_twice_it_reaches_the_same_weights(tmp_path):
    np.save(tmp_path / "bars.npy", BARS)
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    command = [
        *COMMAND,
        "train",
        tmp_path / "bars.npy",
        *FLAGS,
        "--steps=24",
        "--flip",
        "--dequantize",
        "--checkpoint-every=2",
    ]
    for past in (3, 11):

        def is_saving(past=past):
            started = (broken / "model.safetensors").exists()
            return started and state(broken)[1] > past

        assert kill_when(is_saving, *command, "--out", broken)[0] == -9
    assert state(broken)[1] < 24
    for folder in (broken, whole):
        run(*command, "--out", folder)
    assert same_state(broken, whole)
    assert not list(broken.glob(".*.partial"))


def test_a_run_of_format_version_1_resumes(tmp_path):
    folder = shutil.copytree(DATA / "run_v1", tmp_path / "run")
    before = ncsn_fast.load(folder, ema=False).end_conv.weight
    ncsn_fast.train(BARS, folder, steps=4, **SMALL | {"width": 2})
    assert state(folder)[1] == 4
    assert 0 < (ncsn_fast.load(folder, ema=False).end_conv.weight - before).abs().max() < 2e-3


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one(tmp_path):
    np.save(tmp_path / "bars.npy", BARS)
    arguments = ["train", tmp_path / "bars.npy", *FLAGS, "--steps=1", "--loss=sliced"]  # in fp32
    run(*TORCHRUN, *arguments, "--out", tmp_path / "two")
    run(*COMMAND, *arguments, "--out", tmp_path / "one")
    gradients = [state(tmp_path / name)[0]["exp_avg/begin_conv.weight"] for name in ("one", "two")]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    run(
        *TORCHRUN, *arguments[:-2], "--steps=3", "--report-every=2", "--out", tmp_path / "denoising"
    )
    assert state(tmp_path / "denoising")[1] == 3


def test_nothing_is_overwritten(tmp_path):
    folder = tmp_path / "run"
    ncsn_fast.train(BARS, folder, steps=2, **SMALL)
    before = (folder / "model.safetensors").read_bytes()
    for data, changes, message in [
        (BARS, {"width": 8}, "width is 4 there, not 8"),
        (BARS[1:], {}, "data is"),
        (BARS, {"steps": 1}, "past steps=1"),
    ]:
        with pytest.raises((FileExistsError, ValueError), match=message):
            ncsn_fast.train(data, folder, **SMALL | {"steps": 2} | changes)
    with FileLock(folder / ".lock"), pytest.raises(FileExistsError, match="another process"):
        ncsn_fast.train(BARS, folder, steps=3, **SMALL)
    with pytest.raises(FileExistsError, match="no run"):
        ncsn_fast.train(BARS, tmp_path, steps=2, **SMALL)
    assert (folder / "model.safetensors").read_bytes() == before


def test_a_bad_loss_keeps_the_last_good_state(tmp_path, monkeypatch):
    factors, loss = iter([1] * 5 + [torch.nan] * 9), learner.denoising_loss
    monkeypatch.setattr(learner, "denoising_loss", lambda *a, **k: loss(*a, **k) * next(factors))
    with pytest.raises(FloatingPointError, match="not finite"):
        ncsn_fast.train(BARS, run := tmp_path / "run", steps=9, checkpoint_every=2, **SMALL)
    monkeypatch.undo()
    clean = tmp_path / "clean"
    ncsn_fast.train(BARS, clean, steps=4, **SMALL)
    assert state(run)[1] == 4
    assert same_state(run, clean)


@pytest.mark.slow
def test_a_report_that_kills_the_process_is_given_up(tmp_path, monkeypatch):
    def killed(*arguments):
        raise SystemExit

    monkeypatch.setattr(loop, "write_report", killed)
    train = partial(ncsn_fast.train, BARS, tmp_path, steps=1, **SMALL | {"report_every": 1})
    for _ in range(loop.REPORT_ATTEMPTS):
        with pytest.raises(SystemExit):
            train()
    train()
    assert state(tmp_path)[1] == 1
    assert not list(tmp_path.glob(".report*"))


@pytest.mark.slow
def test_fine_tuning(tmp_path):
    source = DATA / "checkpoints/ncsn_2019"
    options = {"batch_size": 4, "steps": 2, "learning_rate": 1e-4, "report_every": 0}
    before, after = ncsn_fast.load(source), ncsn_fast.train(BARS, tmp_path, init=source, **options)
    assert torch.equal(after.sigmas, before.sigmas)
    assert (after.sampling.shape, after.sampling.steps_per_level) == ((1, 8, 8), 100)
    assert 0 < (after.end_conv.weight - before.end_conv.weight).abs().max() < 3e-4


def test_presets():
    recipe = make_recipe("ncsn-mnist", {"steps": 5})
    assert (recipe.family, recipe.width, recipe.steps, recipe.ema, recipe.flip) == (
        "ncsn",
        64,
        5,
        0,
        False,
    )
    recipe = make_recipe("ncsnv2-ffhq", {})
    assert (recipe.depth, len(recipe.sigmas), recipe.learning_rate) == ("deepest", 2311, 1e-4)


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    ncsn_fast.train(
        BARS, tmp_path, steps=2, sigmas=[1, 0.1], tensorboard=True, **SMALL | {"report_every": 2}
    )
    tags = events.EventAccumulator(str(tmp_path / "reports")).Reload().Tags()
    assert {"loss", "held_out/mean"} <= set(tags["scalars"])
    assert tags["images"] == ["samples"]
