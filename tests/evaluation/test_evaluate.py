import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ncsn_fast

pytest.importorskip("torchmetrics")


def pixels(images):
    return images.flatten(1)


def test_distances_between_two_gaussians():
    real, other = torch.randn(2, 6000, 1, 2, 3)
    scores = ncsn_fast.evaluate(2 * other + 1, real, features=pixels, batch_size=500)
    assert scores["frechet_distance"] == pytest.approx(6 * (1**2 + (2 - 1) ** 2), rel=0.05)
    assert not {"fid", "kid", "inception_score"} & scores.keys()
    alike = ncsn_fast.evaluate(other, real, features=pixels, batch_size=500)
    assert alike["frechet_distance"] < 0.03
    assert abs(alike["kernel_distance"]) < 0.01 < 1 < scores["kernel_distance"]
    assert alike == ncsn_fast.evaluate(other, real, features=pixels, batch_size=500)


def test_inception_from_a_local_file(tmp_path, monkeypatch):
    """With random weights: this checks the wiring, and no published figure."""
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        weights = library.FeatureExtractorInceptionV3("random", ["2048"]).state_dict()
    for weight in weights.values():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(weights, tmp_path / "inception.pth")
    real = torch.rand(10, 1, 8, 8)
    same, darker = (
        ncsn_fast.evaluate(x, real, weights=tmp_path / "inception.pth") for x in (real, real / 4)
    )
    assert abs(same["fid"]) < 0.01 * darker["fid"]
    assert darker["kid"] > same["kid"]
    assert darker["inception_score"] >= 1 - 1e-5


def test_a_hugging_face_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(
        tmp_path
    )
    real = torch.rand(30, 1, 8, 8)
    same, darker = (ncsn_fast.evaluate(x, real, features=str(tmp_path)) for x in (real, real / 4))
    assert abs(same["frechet_distance"]) < 0.01 * darker["frechet_distance"]
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        ncsn_fast.evaluate(255 * real, 255 * real, features=str(tmp_path))


def test_large_samples_keep_their_size(tmp_path):
    for k in range(2):
        Image.new("L", (300, 260), k).save(tmp_path / f"{k}.png")
    shapes = set()
    ncsn_fast.evaluate(tmp_path, tmp_path, features=lambda x: shapes.add(x.shape) or x[:, 0, 0, :2])
    assert shapes == {(2, 1, 260, 300)}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[evaluate\] extra"):
        ncsn_fast.evaluate(torch.rand(4, 1, 8, 8), torch.rand(4, 1, 8, 8))


def test_the_two_sides_share_a_scale_or_are_refused():
    stored = np.random.default_rng(0).integers(256, size=(50, 2, 3), dtype=np.uint8)
    for same in (stored.astype(np.int64), stored.astype(np.float32), stored / 255):
        for sides in ((same, stored), (stored, same)):
            assert abs(ncsn_fast.evaluate(*sides, features=pixels)["frechet_distance"]) < 1e-3
    with pytest.raises(ValueError, match="same range"):
        ncsn_fast.evaluate(stored / 127.5 - 1, stored, features=pixels)
    with pytest.raises(ValueError, match="same range"):
        ncsn_fast.evaluate(stored / 250 - 0.01, stored / 127.5 - 1, features=pixels)
    for other in (stored / 127.5 - 1, stored * 1.0, stored / 255e3):
        with pytest.raises(ValueError, match="same range"):
            ncsn_fast.evaluate(stored / 255, other, features=pixels)


def test_a_feature_network_runs_in_eval_mode_and_is_left_as_it_came():
    network = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Dropout().eval()
    )
    images = torch.rand(100, 1, 4, 4)
    for features in (network, network.forward):
        assert abs(ncsn_fast.evaluate(images, images, features=features)["frechet_distance"]) < 1e-6
    assert [layer.training for layer in network] == [True, True, True, False]
    assert not network[1].running_mean.any()


def test_fid_statistics_as_the_reference(tmp_path):
    samples, real, path = (
        torch.rand(200, 1, 2, 3),
        torch.rand(300, 1, 2, 3) ** 2,
        tmp_path / "s.npz",
    )
    features = pixels(real).double().numpy()
    np.savez(path, mu=features.mean(0), sigma=np.cov(features, rowvar=False))
    found, expected = (ncsn_fast.evaluate(samples, side, features=pixels) for side in (path, real))
    assert found["frechet_distance"] == pytest.approx(expected["frechet_distance"], rel=1e-6)
    assert "kernel_distance" not in found
    with pytest.raises(ValueError, match="gives 3 features"):
        ncsn_fast.evaluate(samples, path, features=lambda x: x[:, 0, 0])
    with pytest.raises(ValueError, match="FID statistics"):
        ncsn_fast.evaluate(path, real, features=pixels)
