import argparse
import json
import os
import pickle
import shutil
import textwrap

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml

import ncsn_fast
from ncsn_fast.checkpoint.native import read_safetensors
from ncsn_fast.checkpoint.published import RELEASES
from ncsn_fast.checkpoint.score_sde import UNTRAINED_WEIGHT
from ncsn_fast.checkpoint.torch_file import entries, read_torch_file
from ncsn_fast.models.equivalence import read_architecture
from ncsn_fast.models.settings import SamplingSettings
from testbed.accuracy import error
from testbed.official_style import copy_of
from tests.goldens import DATA, arrays, golden
from tests.helpers import random_case, tiny

CHECKPOINTS = DATA / "checkpoints"


def score_error(model, folder, key="score"):
    expected = arrays(folder / "expected.npz")
    torch.testing.assert_close(model.sigmas, expected["sigmas"].float(), rtol=1e-6, atol=0)
    return error(model(expected["x"], expected["labels"]), expected[key])


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(CHECKPOINTS / "ncsnv2_no_ema", tmp_path / "run")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda path: path.name)
def test_every_layout(folder):
    state = torch.get_rng_state()
    model = ncsn_fast.load(folder)
    assert score_error(model, folder) < 1e-4
    assert all(w.requires_grad for name, w in model.named_parameters() if name != UNTRAINED_WEIGHT)
    assert torch.equal(torch.get_rng_state(), state)


def test_ema_chooses_the_weights():
    folder = CHECKPOINTS / "ncsnv2_ema"
    assert score_error(ncsn_fast.load(folder, ema=False), folder, "score_without_ema") < 1e-4
    with pytest.raises(ValueError, match="one set of weights"):
        ncsn_fast.load(CHECKPOINTS / "ncsnv2_no_ema", ema=True)


@pytest.mark.parametrize("zipped", [False, True])
def test_fork_layouts(tmp_path, zipped):
    model = tiny()
    raw, ema = model.state_dict(), {k: 2 * v for k, v in model.named_parameters()}
    data = argparse.Namespace(
        image_size=np.array([8, 8]), rescaled=np.bool_(True), other=torch.ones(2)
    )
    config = argparse.Namespace(data=data, model=argparse.Namespace(ngf=np.int64(4)))
    layouts = {
        "none.pth": ([raw, {}, 1, 2, None], 1),
        "dict.pt": ({"model_state": raw, "ema_state": ema, "config": config}, 2),
        "compiled.pt": ({f"_orig_mod.module.{key}": value for key, value in raw.items()}, 1),
    }
    for name, (stored, factor) in layouts.items():
        torch.save(stored, tmp_path / name, _use_new_zipfile_serialization=zipped)
        assert torch.equal(
            ncsn_fast.load(tmp_path / name).end_conv.bias, factor * model.end_conv.bias
        )
    loaded = ncsn_fast.load(tmp_path / "dict.pt")
    assert (loaded.rescaled, loaded.sampling.shape) == (True, (1, 8, 8))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("1.5e-05", "15e-6").replace("true", '"True"').encode(),
        lambda text: ("langevin_config:\n" + textwrap.indent(text, "  ")).encode(),
        lambda text: (text + "device: !!python/object/apply:torch.device\n- cuda\n").encode(),
    ],
)
def test_configs_as_people_save_them(run, resave):
    (run / "cifar10.yml").write_bytes(resave((run / "cifar10.yml").read_text()))
    assert ncsn_fast.load(run).sampling == SamplingSettings((3, 16, 16), 3, 1.5e-5, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngf: 3", "ngf: 128", "model.ngf: 128, but the weights have 3"),
        ("channels: 3", "channels: 1", "data.channels: 1, but the weights have 3"),
        ("InstanceNorm++", "BatchNorm", "BatchNorm, but the weights have InstanceNorm"),
        ("1.5e-05", "1,5e-05", "sampling.step_lr is '1,5e-05'"),
        ("elu", "gelu", "activation is 'gelu'"),
        ("  ngf", "\tngf", "not valid YAML"),
    ],
)
def test_a_wrong_config_is_named(run, old, new, message):
    edit(run / "cifar10.yml", old, new)
    with pytest.raises(ValueError, match=message):
        ncsn_fast.load(run)


def test_the_weights_ladder_wins_and_printing_tells(run):
    edit(run / "cifar10.yml", "sigma_begin: 30", "sigma_begin: 7")
    model = ncsn_fast.load(run, run / "cifar10.yml", activation="relu")
    lines = {line.split()[0]: line for line in str(model).splitlines()}
    assert lines["sigmas"].split(None, 1)[1].split() == [
        "20",
        "levels,",
        "30",
        "to",
        "0.01",
        "from",
        "the",
        "weights",
    ]
    assert lines["step_size"].endswith("from cifar10.yml")
    assert lines["padding"].endswith("assumed")
    assert lines["activation"].split()[1:] == ["ReLU", "given"]


def test_what_is_unknown_is_asked_for(tmp_path):
    bare = ncsn_fast.load(CHECKPOINTS / "bare_state_dict")
    with pytest.raises(ValueError, match="pass shape="):
        ncsn_fast.sample(bare, 1)
    with pytest.raises(ValueError, match="pass steps_per_level= and step_size="):
        ncsn_fast.sample(bare, 1, shape=(8, 8))
    with pytest.raises(ValueError, match=r"pass shape=.*\[16, 64\]"):
        ncsn_fast.sample(CHECKPOINTS / "dict_with_dotmap", 1)
    torch.save(dict(bare.named_parameters()), tmp_path / "no_sigmas.pt")
    with pytest.raises(ValueError, match="pass divide_by_sigma="):
        ncsn_fast.load(tmp_path)
    with pytest.raises(ValueError, match="pass sigmas="):
        ncsn_fast.load(tmp_path, divide_by_sigma=True)


@pytest.mark.parametrize("name", RELEASES)
def test_released_checkpoints_need_no_config(tmp_path, name):
    release = RELEASES[name]
    model = tiny(
        release.channels,
        levels=release.levels,
        conditional=release.conditional,
        top=release.top_sigma,
        width=2,
    )
    torch.save([model.state_dict(), {}], tmp_path / "checkpoint.pth")
    loaded, shape = ncsn_fast.load(tmp_path), (release.channels, release.side, release.side)
    assert torch.equal(loaded.sigmas, model.sigmas)
    assert loaded.sampling == SamplingSettings(
        shape, release.steps_per_level, release.step_size, not release.conditional
    )


@pytest.mark.parametrize(
    "name", ["ncsn_logit", "ncsnv2_circular", "ncsnv2_rescaled_lrelu", "ncsnv2_undivided"]
)
def test_options_say_what_weights_cannot(tmp_path, name):
    model, case = golden(name)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    loaded = ncsn_fast.load(tmp_path, **case["options"])
    assert error(loaded(case["x"], case["labels"]), case["score"]) < 1e-4


def test_which_file_of_a_folder(run):
    for step in (900, 10000):
        shutil.copy(run / "checkpoint.pth", run / f"checkpoint_{step}.pth")
    assert "checkpoint.pth" in ncsn_fast.load(run).origins["weights"]
    (run / "checkpoint.pth").unlink()
    assert "checkpoint_10000.pth" in ncsn_fast.load(run).origins["weights"]
    (run / "environment.yml").write_text("name: ncsn")
    assert ncsn_fast.load(run).sampling.shape == (3, 16, 16)
    shutil.copy(run / "cifar10.yml", run / "other.yaml")
    with pytest.raises(ValueError, match="several configs"):
        ncsn_fast.load(run)
    assert ncsn_fast.load(run, config=False).sampling.shape is None
    with pytest.raises(FileNotFoundError, match="fashion"):
        ncsn_fast.load(run / "absent")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(run):
    marker = run / "marker"
    (run / "plain.bin").write_bytes(pickle.dumps(MakesAFolder(marker), protocol=2))
    torch.save([MakesAFolder(marker)], run / "zipped.bin")
    for name in ("plain.bin", "zipped.bin"):
        with pytest.raises(ValueError, match="mkdir"):
            ncsn_fast.load(run / name)
    edit(
        run / "cifar10.yml",
        "dataset: CIFAR10",
        f"dataset: !!python/object/apply:os.mkdir [{marker}]",
    )
    ncsn_fast.load(run)
    assert not marker.exists()


def test_bad_files_are_named(tmp_path):
    path, weights = tmp_path / "checkpoint.pth", tiny().state_dict()
    whole = (CHECKPOINTS / "ncsn_2019/checkpoint.pth").read_bytes()
    cases = [
        (b"", "empty"),
        (whole[:-9], "truncated"),
        (whole[:300], "truncated"),
        (safetensors.torch.save(weights)[:-9], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        ({"model": {"module.all_modules.0.W": torch.ones(1)}}, r"NCSN\+\+"),
        ({"temb.dense.0.weight": torch.ones(1)}, "DDPM"),
        ({"fc.weight": torch.ones(1)}, "not NCSN.*fc.weight"),
        (torch.ones(3), "no state dict"),
        (weights | {"end_conv.bias": torch.tensor([torch.nan])}, "NaN.*end_conv.bias"),
        (weights | {"end_conv.bias": torch.ones(5)}, r"wrong shape: end_conv.bias \[5\]"),
        (weights | {"begin_conv.weight": torch.ones(4, 3, 3, 3)}, "more input channels"),
        (weights | {"begin_conv.weight": torch.ones(4, 1, 3)}, "1-D convolutions"),
        (weights | {"refine1.ema.weight": torch.ones(5)}, "unexpected: refine1.ema"),
        (weights | {"extra.weight": torch.ones(5)}, "unexpected: extra.weight"),
    ]
    for content, message in cases:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            ncsn_fast.load(path)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_our_file_holds_everything(tmp_path, seed):
    model, x, labels = random_case(seed)
    model.sampling = SamplingSettings(tuple(x.shape[1:]), 3, 1e-5, False, (-2.0, 5.0))
    ncsn_fast.save(model, tmp_path / "model.safetensors")
    loaded = ncsn_fast.load(tmp_path)
    assert (read_architecture(loaded), loaded.sampling) == (
        read_architecture(model),
        model.sampling,
    )
    assert torch.equal(loaded(x, labels), model(x, labels))
    assert torch.equal(loaded.sigmas, model.sigmas)


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.slow
def test_export_in_the_official_layout(tmp_path, conditional):
    model = tiny(conditional=conditional, input_transform="logit")
    ncsn_fast.save(model, tmp_path / "checkpoint.pth")
    ncsn_fast.save(model, tmp_path / "checkpoint_7.pth")
    stored = torch.load(tmp_path / "checkpoint.pth")
    assert len(stored) == (2 if conditional else 5)
    torch.nn.DataParallel(copy_of(model)).load_state_dict(stored[0])
    assert torch.equal(ncsn_fast.sample(tmp_path, 2, seed=0), ncsn_fast.sample(model, 2, seed=0))
    with pytest.raises(FileExistsError, match="new folder"):
        ncsn_fast.save(tiny(width=5), tmp_path / "other.pth")
    with pytest.raises(ValueError, match="cannot record circular"):
        ncsn_fast.save(tiny(circular_convs=frozenset({"end_conv"})), tmp_path / "a/other.pth")


def test_saving_spares_other_models(run, tmp_path):
    with pytest.raises(FileExistsError, match="new folder"):
        ncsn_fast.save(tiny(), run / "export.pth")
    training = shutil.copytree(DATA / "run_v1", tmp_path / "training")
    for name in ("checkpoint.pth", "model.safetensors"):
        with pytest.raises(FileExistsError):
            ncsn_fast.save(tiny(), training / name)
    assert not list(tmp_path.rglob("config.yml"))


def test_a_later_format_is_refused(tmp_path):
    header = {"ncsn_fast": json.dumps({"format_version": 3})}
    safetensors.torch.save_file(tiny().state_dict(), tmp_path / "model.safetensors", header)
    with pytest.raises(ValueError, match="version 3"):
        ncsn_fast.load(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: "{",
        lambda header: "[" * 100_000,
        lambda header: json.dumps(header | {"sampling": None}),
        lambda header: json.dumps(header | {"sampling": {"shape": "large"}}),
        lambda header: json.dumps(header | {"sampling": {"data_range": [1, 1]}}),
        lambda header: json.dumps(header).replace('"base"', '"deepest"'),
    ],
)
def test_a_damaged_header_is_named(tmp_path, damage):
    path = tmp_path / "model.safetensors"
    ncsn_fast.save(tiny(), path)
    tensors, header = read_safetensors(path)
    safetensors.torch.save_file(
        tensors, tmp_path / "bad.safetensors", {"ncsn_fast": damage(header)}
    )
    with pytest.raises(ValueError, match=r"settings in .*bad\.safetensors are damaged"):
        ncsn_fast.load(tmp_path / "bad.safetensors")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_keep_their_settings(tmp_path, run, dtype):
    torch.save(tiny(3, levels=232, top=50, width=2).to(dtype).state_dict(), tmp_path / "half.pt")
    assert ncsn_fast.load(tmp_path).sampling == SamplingSettings((3, 32, 32), 5, 6.2e-6, True)
    torch.save(ncsn_fast.load(run).to(dtype).state_dict(), run / "checkpoint.pth")
    assert ncsn_fast.load(run).sampling.step_size == 1.5e-5


@pytest.mark.parametrize(
    ("traits", "golden_config", "dataset"),
    [
        ({"conditional": True}, "ncsn_2019/config.yml", "MNIST"),
        ({}, "ncsnv2_no_ema/cifar10.yml", "CIFAR10"),
        ({"depth": "deeper"}, "ncsnv2_no_ema/cifar10.yml", "LSUN"),
        ({"depth": "deepest"}, "ncsnv2_no_ema/cifar10.yml", "FFHQ"),
    ],
)
@pytest.mark.slow
def test_the_exported_config_has_all_that_its_runner_reads(
    tmp_path, traits, golden_config, dataset
):
    ncsn_fast.save(tiny(**traits), tmp_path / "checkpoint_900.pth")
    ours, theirs = (
        yaml.unsafe_load(path.read_text())
        for path in (tmp_path / "config.yml", CHECKPOINTS / golden_config)
    )
    assert type(ours) is type(theirs)
    ours, theirs = (
        {k: entries(v) for k, v in entries(config).items()} for config in (ours, theirs)
    )
    assert all(ours[name].keys() >= section.keys() for name, section in theirs.items())
    assert (ours["data"]["dataset"], ours["sampling"]["ckpt_id"]) == (dataset, 900)


def test_the_export_names_its_ladder_rightly_or_refuses(tmp_path):
    model = tiny()
    model.sigmas = torch.tensor([5, 3, 0.5, 0.01])
    with pytest.raises(ValueError, match="neither geometric nor evenly spaced"):
        ncsn_fast.save(model, tmp_path / "checkpoint.pth")
    model.sigmas = torch.linspace(5, 0.01, 4)
    ncsn_fast.save(model, tmp_path / "checkpoint.pth")
    assert yaml.safe_load((tmp_path / "config.yml").read_text())["model"]["sigma_dist"] == "uniform"


def test_a_second_export_updates_the_step_and_spares_edits(tmp_path):
    config = tmp_path / "config.yml"
    for step in (1, 2):
        ncsn_fast.save(tiny(), tmp_path / f"checkpoint_{step}.pth")
    edit(config, "ckpt_id: 2", "ckpt_id: 2  # the best")
    edit(config, "batch_size: 100", "batch_size: 7")
    before = config.read_text()
    ncsn_fast.save(tiny(), tmp_path / "checkpoint_3.pth")
    assert config.read_text() == before


@pytest.mark.parametrize("seed", range(4))
def test_the_format_before_pytorch_1_6_is_read_whole_or_refused(seed, tmp_path):
    torch.manual_seed(seed)
    base, path = torch.randn(seed + 2, 6), tmp_path / "old.pth"
    kinds = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool, torch.complex64
    stored = {str(kind): (9 * base).to(kind) for kind in kinds}
    stored |= {"base": base, "view": base[1:, ::2].T, "empty": base.new_empty(0), "one": base.sum()}
    torch.save(stored, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_torch_file(path), stored, rtol=0, atol=0)
    whole = path.read_bytes()
    for length in (len(whole) - 1, *torch.randint(1, len(whole), (10,)).tolist()):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_torch_file(path)


def test_an_old_file_that_ends_inside_an_empty_storage_is_refused(tmp_path):
    path = tmp_path / "old.pth"
    torch.save({"empty": torch.empty(0)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        read_torch_file(path)
