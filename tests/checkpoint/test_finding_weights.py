"""Weights and configs are found by what they are, whatever was saved around them."""

import argparse
import collections
import enum
import functools
import pathlib
import subprocess
import types

import pytest
import safetensors.torch
import torch
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import AveragedModel

import ncsn_fast
from tests.helpers import tiny


def scaled(factor):
    model = tiny()
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(factor)
    return model


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def is_the_same(found, expected):
    return all(
        torch.equal(a, b)
        for a, b in zip(*(m.state_dict().values() for m in (found, expected)), strict=True)
    )


@pytest.fixture
def load(tmp_path):
    def save_and_load(stored, zipped=True, **options):
        torch.save(stored, tmp_path / "c.ckpt", _use_new_zipfile_serialization=zipped)
        return ncsn_fast.load(tmp_path / "c.ckpt", **options)

    return save_and_load


RAW, AVERAGE = scaled(1), scaled(2)
STATE, NAMED, ONE = RAW.state_dict(), dict(AVERAGE.named_parameters()), torch.tensor(1)
LAYOUTS = {
    **{
        name: {"state_dict": STATE, name: NAMED}
        for name in (
            "ema_state_dict",
            "state_dict_ema",
            "model_ema",
            "ema_model",
            "current_ema",
            "modelEMA",
        )
    },
    "score_sde": {"model": STATE, "ema": {"decay": 0.9, "shadow_params": list(NAMED.values())}},
    "torch_ema": {
        "ema": {"shadow_params": list(NAMED.values()), "collected_params": list(RAW.parameters())},
        "net": STATE,
    },
    "NumPy arrays": {"model": STATE, "ema": {k: v.detach().numpy() for k, v in NAMED.items()}},
    "a longer list": [STATE, {}, 0, 0, {"scale": 1.0}, NAMED],
    "AveragedModel": {"model": STATE, "ema": AveragedModel(AVERAGE).state_dict()},
    "ema-pytorch": {
        "model": STATE,
        "ema": {"initted": ONE, **under("online_model.", STATE), **under("ema_model.", NAMED)},
    },
    "Lightning": {"state_dict": under("score.", STATE) | under("ema.module.", NAMED)},
    "Lightning's averaging": {
        "state_dict": under("net.", AVERAGE.state_dict()),
        "current_model_state": under("net.", STATE),
    },
    "names without dots": STATE
    | {"model_ema.decay": ONE}
    | {"model_ema." + key.replace(".", ""): value for key, value in NAMED.items()},
    "a wrapper's sigmas": {"sigmas": RAW.sigmas, "net": dict(RAW.named_parameters()), "ema": NAMED},
    "a pickled helper": {"model": STATE, "helper": types.SimpleNamespace(mu=0.9, shadow=NAMED)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_average_is_found(load, layout):
    assert is_the_same(load(LAYOUTS[layout]), AVERAGE)
    assert is_the_same(load(LAYOUTS[layout], ema=False), RAW)


def test_the_average_in_another_programs_safetensors(tmp_path):
    listed = {f"ema.shadow_params.{k}": weight for k, weight in enumerate(NAMED.values())}
    safetensors.torch.save_file(under("net.", STATE) | listed, tmp_path / "a.safetensors")
    assert is_the_same(ncsn_fast.load(tmp_path), AVERAGE)


def test_two_sets_that_nothing_tells_apart_are_asked_about(load):
    stored = {"model": STATE, "teacher": AVERAGE.state_dict()}
    with pytest.raises(ValueError, match=r"'model', 'teacher'.*pass entry="):
        load(stored)
    assert is_the_same(load(stored, entry="teacher"), AVERAGE)
    with pytest.raises(ValueError, match="'model', 'teacher'"):
        load(stored, entry="student")
    assert is_the_same(load({"model": STATE, "best": RAW.state_dict()}), RAW)


@pytest.mark.parametrize("shadow", [list(NAMED.values())[1:], parameters_to_vector(NAMED.values())])
def test_an_average_that_does_not_fit_is_not_passed_over(load, shadow):
    stored = {"model": STATE, "ema": {"shadow_params": shadow}}
    with pytest.raises(ValueError, match=r"ema\.shadow_params.*ema=False"):
        load(stored)
    assert is_the_same(load(stored, ema=False), RAW)


class Options(dict):
    pass


class History(list):
    pass


class Slotted:
    __slots__ = ("rate",)


Mode = enum.Enum("Mode", "train test")


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return subprocess.call, (["touch", self.path],)


@pytest.mark.parametrize("zipped", [False, True])
def test_other_objects_neither_block_the_file_nor_run(load, zipped, tmp_path):
    slotted, cycle = Slotted(), []
    slotted.rate = 1
    cycle.append(cycle)
    others = [
        argparse.Namespace(out=pathlib.Path("runs")),
        {Mode.train: collections.defaultdict(list, a=[1]), "last": collections.deque([1, 2])},
        History([slotted, functools.partial(max, 1), cycle, range(3)]),
        Touches(tmp_path / "marker"),
    ]
    config = Options(data=Options(image_size=12))
    model = load({"model": STATE, "others": others, "hyper_parameters": {"cfg": config}}, zipped)
    assert is_the_same(model, RAW)
    assert model.sampling.shape == (1, 12, 12)
    assert not (tmp_path / "marker").exists()


def test_a_later_pickle_protocol_is_named(tmp_path):
    torch.save(STATE, tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(ValueError, match="protocol 4"):
        ncsn_fast.load(tmp_path)
