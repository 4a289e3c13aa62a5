"""Which config applies, and what its keys mean."""

import shutil

import pytest
import torch

import ncsn_fast
from ncsn_fast.checkpoint.config import FIELDS, read_config
from ncsn_fast.checkpoint.torch_file import read_torch_file
from tests.goldens import DATA
from tests.helpers import tiny


@pytest.fixture
def released(tmp_path):
    """Weights with the ladder of the CIFAR-10 release, whose settings would be assumed."""
    torch.save(tiny(levels=232, top=50, width=2).state_dict(), tmp_path / "checkpoint.pth")
    return tmp_path


def test_the_forks_keys_are_read(released):
    config = {"data": {"image_size": 28, "centered": True}, "sampling": {"nsigma": 1}}
    model = ncsn_fast.load(released, config)
    assert (model.rescaled, model.sampling.steps_per_level) == (True, 1)
    with pytest.raises(ValueError, match=r"data\.centered contradicts data\.rescaled"):
        ncsn_fast.load(released, {"data": {"centered": True, "rescaled": False}})


def test_a_consistent_chains_steps_are_not_taken_for_langevins(released):
    config = {"sampling": {"consistent": True, "nsigma": 1, "step_lr": 5.6e-6}}
    model = ncsn_fast.load(released, config, shape=(4, 4))
    with pytest.raises(ValueError, match=r"step_size=.*sampling\.consistent"):
        ncsn_fast.sample(model, 1)


@pytest.mark.parametrize(
    ("key", "value", "shape"), [("image_width", 56, (1, 28, 56)), ("dataset", "KITTI", (1, 28, 28))]
)
def test_a_lidar_config_does_not_load_as_the_stock_network(released, key, value, shape):
    config = {"data": {"image_size": 28, key: value}}
    with pytest.raises(ValueError, match=f"data.{key}.*padding="):
        ncsn_fast.load(released, config)
    assert ncsn_fast.load(released, config, padding="circular").sampling.shape == shape


@pytest.mark.parametrize("library", ["omegaconf", "easydict", "ml_collections"])
def test_pickled_configs_are_read_without_their_library(library):
    config = read_torch_file(DATA / "pickled_configs.pt")[library]
    assert read_config(config, library) == {
        "data.image_size": (12, 12),
        "data.rescaled": True,
        "sampling.step_lr": 3e-6,
    }


def test_config_objects_and_references(released):
    class Fields:
        def to_dict(self):
            return {"size": 28, "data": {"image_size": "${size}"}}

    assert ncsn_fast.load(released, Fields()).sampling.shape == (1, 28, 28)
    unresolved = {"data": {"image_size": "${oc.env:SIZE}"}}
    assert ncsn_fast.load(released, unresolved, shape=(8, 9)).sampling.shape == (1, 8, 9)
    with pytest.raises(ValueError, match=r"data\.image_size is"):
        ncsn_fast.load(released, unresolved)


def test_a_nearby_config_applies_only_to_weights_with_its_ladder(tmp_path, released):
    for name in ("ncsnv2_no_ema/cifar10.yml", "ncsn_2019/config.yml"):
        shutil.copy(DATA / "checkpoints" / name, tmp_path)
    (tmp_path / "chart.yaml").write_text("image: {{ .Values.image }}\n---\n!include other")
    (tmp_path / "classifier.yml").write_text("data:\n  image_size: 224")
    (tmp_path / "huge.yml").write_text("- 1\n" * 100_000)
    model = ncsn_fast.load(released)
    assert (model.sampling.shape, model.sampling.step_size) == (None, 6.2e-6)
    shutil.copy(DATA / "checkpoints/ncsnv2_no_ema/checkpoint.pth", tmp_path)
    assert ncsn_fast.load(tmp_path).origins["step_size"] == "from cifar10.yml"


def test_a_stub_inside_the_checkpoint_does_not_hide_the_config_beside_it(tmp_path):
    torch.save(
        {"model": tiny().state_dict(), "args": {"data": {"image_size": 9}}}, tmp_path / "a.pt"
    )
    assert ncsn_fast.load(tmp_path).sampling.shape == (1, 9, 9)
    (tmp_path / "config.yml").write_text("data: {rescaled: true}\nmodel: {nonlinearity: SiLU}")
    model = ncsn_fast.load(tmp_path)
    assert (model.rescaled, type(model.act)) == (True, torch.nn.SiLU)


@pytest.mark.parametrize("field", sorted(set(FIELDS) - {"data.dataset"}))
def test_a_field_of_the_wrong_type_is_named(field):
    section, name = field.split(".")
    with pytest.raises(ValueError, match=f"mine.yml: {field} is .*, not "):
        read_config({section: {name: [1, 2, 3]}}, "mine.yml")
