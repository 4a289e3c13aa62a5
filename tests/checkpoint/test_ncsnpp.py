"""score_sde's NCSN++ checkpoints: loading, saving and their published chain."""

import json
import random
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import ncsn_fast
from ncsn_fast.backends import philox
from ncsn_fast.checkpoint.score_sde import RELEASES, describe_ncsnpp, recognise_ncsnpp
from ncsn_fast.compiler.summary import unfused_flops
from ncsn_fast.models.ncsnpp import NcsnppArchitecture
from ncsn_fast.models.score_graph import score_plan
from testbed.accuracy import error
from tests.goldens import DATA, arrays, synthetic_weight
from tests.sigma_models import CHECKPOINT, small_ncsnpp

pytestmark = pytest.mark.usefixtures("_no_gradients")


def golden_file(name, folder):
    """A bare state dict of a golden network, and the golden."""
    case = arrays(DATA / "ncsnpp" / f"{name}.npz")
    shapes = json.loads(case["meta"])["shapes"]
    weights = {key: synthetic_weight(key, shape, is_unet=True) for key, shape in shapes.items()}
    torch.save(weights | {"sigmas": case["sigmas"].double()}, folder / "weights.pth")
    return folder / "weights.pth", case | {"names": [key for key in shapes if key != "sigmas"]}


def blank_weights(architecture):
    with torch.device("meta"):
        return architecture.build().weights()


@pytest.mark.parametrize(
    "name",
    [
        "small",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("discrete", "pyramids", "cifar")),
    ],
)
def test_the_official_outputs(name, tmp_path):
    path, case = golden_file(name, tmp_path)
    model = ncsn_fast.load(path, sde="ve")
    assert list(model.weights()) == case["names"]  # the order that a list of EMA weights has
    x, labels = case["x"], case["labels"]
    assert error(model(x, labels), case["score"]) < 1e-4
    assert error(ncsn_fast.accelerate(model)(x, labels), case["score"]) < 1e-4
    if name == "discrete":
        assert error(model(x, model.sigmas[labels]), case["score"]) < 1e-4
    plan = score_plan(model, x.shape)
    assert not {"group_norm", "softmax"} & unfused_flops(plan).keys()
    assert unfused_flops(plan)["conv2d"] < 0.03 * plan.flops * plan.images
    if name == "cifar":
        assert (model.sampling.shape, model.sampling.snr) == ((3, 32, 32), 0.16)


@pytest.mark.parametrize(("ema", "key"), [(None, "score"), (False, "score_without_ema")])
def test_the_official_file(ema, key):
    model, case = (
        ncsn_fast.load(CHECKPOINT.parent, ema=ema),
        arrays(CHECKPOINT.parent / "expected.npz"),
    )
    assert error(model(case["x"], case["labels"]), case[key]) < 1e-4
    assert ("EMA weights from checkpoint_24.pth" in str(model)) == (ema is None)


@pytest.mark.slow
def test_a_list_of_ema_weights_is_matched_after_safetensors_has_sorted_the_keys(tmp_path):
    stored = torch.load(CHECKPOINT)
    flat = {f"model.{key}": weight.clone() for key, weight in stored["model"].items()}
    flat |= {f"ema.{k}": weight.clone() for k, weight in enumerate(stored["ema"]["shadow_params"])}
    safetensors.torch.save_file(flat, tmp_path / "a.safetensors")
    torch.testing.assert_close(ncsn_fast.load(tmp_path).weights(), small_ncsnpp().weights())


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_is_recognised_from_its_weights(seed):
    pick = random.Random(seed)
    levels = tuple(8 * pick.randint(1, 3) for _ in range(pick.randint(1, 4)))
    attention = tuple(level for level in range(len(levels)) if pick.random() < 0.4)
    traits = pick.random() < 0.5 and len(levels) > 1, pick.random() < 0.5
    layout = NcsnppArchitecture(
        pick.randint(1, 4), levels, 8, pick.randint(1, 3), attention, *traits
    )
    assert recognise_ncsnpp(blank_weights(layout)) == layout


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_a_release_tells_its_size_and_snr(release):
    weights = blank_weights(release.architecture)
    settings = describe_ncsnpp(weights, release.sigmas.double(), "ve").sampling
    assert (settings.shape[1:], settings.snr) == ((release.side,) * 2, release.snr)
    assert describe_ncsnpp(weights, 1.01 * release.sigmas, "ve").sampling.snr is None


def test_what_it_cannot_know_it_asks_for(tmp_path):
    with pytest.raises(ValueError, match="pass shape="):
        ncsn_fast.sample(CHECKPOINT, 1, snr=0.16)
    with pytest.raises(ValueError, match="pass snr="):
        ncsn_fast.sample(CHECKPOINT, 1, shape=(16, 16))
    with pytest.raises(ValueError, match="multiples of 2"):
        small_ncsnpp(shape=(15, 16))
    with pytest.raises(ValueError, match=r"padding= is no option for NCSN\+\+"):
        small_ncsnpp(padding="circular")
    with pytest.raises(ValueError, match="snr= is no option for NCSN or"):
        ncsn_fast.load("fashion", snr=0.1)
    path, _ = golden_file("discrete", tmp_path)
    with pytest.raises(ValueError, match="pass sde='ve'"):
        ncsn_fast.load(path)
    with pytest.raises(ValueError, match="only 've'"):
        ncsn_fast.load(path, sde="vp")
    torch.save(small_ncsnpp().weights() | {"output_layer.bias": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="pass sigmas="):
        ncsn_fast.load(path)
    with pytest.raises(ValueError, match=r"unexpected: output_layer\.bias"):
        ncsn_fast.load(path, sigmas=[2, 1])


def test_the_official_chain(monkeypatch, tmp_path):
    model, chain = (
        ncsn_fast.load(golden_file("small", tmp_path)[0]),
        arrays(DATA / "ncsnpp/small_chain.npz"),
    )

    def recorded(seed, indices, draw, size):
        return chain["noise"][0 if draw == philox.START_DRAW else int(draw)].view(1, size)

    options = {"shape": (16, 16), "snr": chain["snr"], "clamp": False, "seed": 0, "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(philox, "normal", recorded)
        assert error(ncsn_fast.sample(model, 1, backend="torch", **options), chain["result"]) < 1e-4
    fused = ncsn_fast.sample(model, 3, **options)
    assert error(fused, ncsn_fast.sample(model, 3, backend="torch", **options)) < 1e-4
    assert error(ncsn_fast.sample(model, 1, first=2, **options), fused[2:]) < 1e-5


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint_1.pth"])
def test_it_is_saved_whole(name, tmp_path):
    model = small_ncsnpp()
    ncsn_fast.save(ncsn_fast.accelerate(model), tmp_path / name)
    again = ncsn_fast.load(tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (again.sampling == model.sampling) == name.endswith("safetensors")
    if name.endswith("pth"):
        ours, official = torch.load(tmp_path / name), torch.load(CHECKPOINT)
        assert (ours.keys(), list(ours["model"])) == (official.keys(), list(official["model"]))
        torch.testing.assert_close(ours["ema"]["shadow_params"], official["ema"]["shadow_params"])
        model.sampling = replace(model.sampling, data_range=(-3, 5))
        with pytest.raises(ValueError, match=r"save as \.safetensors"):
            ncsn_fast.save(model, tmp_path / name)


@pytest.mark.slow
def test_the_trained_network_draws_garments_and_not_noise():
    images = ncsn_fast.sample(DATA / "trained/ncsnpp_fashion", 16, seed=0)
    assert images[..., 0, :4].median() < 0.05 < 0.15 < images[..., 10:18, 10:18].mean()
    assert images.diff(dim=2).abs().mean() < 0.12  # clamped noise has about 0.4
