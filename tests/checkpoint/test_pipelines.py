"""diffusers' pipelines through `load`, against diffusers' own schedulers on the same noise."""

import json
import socket
from unittest import mock

import pytest
import torch
from PIL import Image

import ncsn_fast
from testbed.accuracy import error
from tests.helpers import TORCHRUN, run
from tests.runtime.test_diffusers import diffusers, diffusers_unet
from tests.sigma_models import CHECKPOINT, noise_of

pytestmark = pytest.mark.usefixtures("_no_gradients")

STEPS, SHAPE = 12, (3, 8, 8)
REAL = "hf://google/ddpm-cifar10-32"


def saved_pipeline(folder, form="ddpm", safe=True, **settings):
    if form == "ddpm":
        scheduler = diffusers.DDPMScheduler(STEPS, **{"beta_end": 0.5} | settings)
        pipeline = diffusers.DDPMPipeline(diffusers_unet(form).cpu(), scheduler)
    else:
        scheduler = diffusers.ScoreSdeVeScheduler(STEPS, sigma_max=30, **settings)
        pipeline = diffusers.ScoreSdeVePipeline(diffusers_unet(form).cpu(), scheduler)
    pipeline.save_pretrained(folder, safe_serialization=safe)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def on_our_noise(pipeline, steps, shape, monkeypatch):
    """What the pipeline itself draws from the noise of image 0 of seed 0."""
    noise = noise_of(0, 0, shape)
    for part in (pipeline, pipeline.scheduler):
        monkeypatch.setattr(f"{type(part).__module__}.randn_tensor", lambda *_, **__: next(noise))
    images = pipeline(num_inference_steps=steps, output_type="np").images
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("ddpm", {"variance_type": "fixed_large"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("ddpm", {"clip_sample": False, "variance_type": "fixed_small_log"}),
                ("ddpm", {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"}),
                ("ddpm", {"prediction_type": "sample", "clip_sample_range": 0.2}),
                ("ncsnpp", {}),
                ("ncsnpp", {"correct_steps": 2, "snr": 0.075}),
            ]
        ),
    ],
    ids=str,
)
def test_the_published_chain_is_the_pipelines(form, settings, tmp_path, monkeypatch):
    pipeline = saved_pipeline(tmp_path, form, **settings)
    expected = on_our_noise(pipeline, STEPS, SHAPE, monkeypatch)
    assert ((expected > 0) & (expected < 1)).any()
    with mock.patch.object(socket.socket, "connect", side_effect=AssertionError("it went online")):
        found = ncsn_fast.sample(ncsn_fast.load(tmp_path), 1, seed=0, device="cpu")
    assert (found - expected).abs().max() < 0.5 / 255


@pytest.mark.slow
def test_the_flat_layout_with_pickled_weights_and_our_own_file(tmp_path):
    saved_pipeline(folder := tmp_path / "flat", safe=False)
    model = ncsn_fast.load(folder)
    for part in ("unet", "scheduler"):
        for file in list((folder / part).iterdir()):
            file.rename(folder / file.name)
        (folder / part).rmdir()
    (folder / "modeling_ddpm.py").write_text("raise SystemExit")
    edit(folder / "model_index.json", _module="modeling_ddpm.py")
    ncsn_fast.save(ncsn_fast.load(folder), tmp_path / "model.safetensors")
    again = ncsn_fast.load(tmp_path / "model.safetensors")
    assert torch.equal(ncsn_fast.sample(again, 1, seed=0), ncsn_fast.sample(model, 1, seed=0))
    with pytest.raises(ValueError, match=r"save as \.safetensors"):
        ncsn_fast.save(model, tmp_path / "model.pth")


def test_what_we_do_not_reproduce_is_refused_by_name(tmp_path):
    saved_pipeline(tmp_path)
    for file, name, value in [
        ("model_index.json", "_class_name", "LDMPipeline"),
        ("model_index.json", "unet", ["my_unet", "UNet2DModel"]),
        ("model_index.json", "scheduler", ["diffusers", "DDIMScheduler"]),
        ("scheduler/scheduler_config.json", "thresholding", True),
        ("scheduler/scheduler_config.json", "rescale_betas_zero_snr", True),
        ("scheduler/scheduler_config.json", "variance_type", "learned_range"),
        ("scheduler/scheduler_config.json", "predict_epsilon", False),
        ("scheduler/scheduler_config.json", "beta_schedule", "mine"),
        ("unet/config.json", "num_class_embeds", 10),
        ("unet/config.json", "out_channels", 6),
    ]:
        before = (tmp_path / file).read_text()
        edit(tmp_path / file, **{name: value})
        with pytest.raises(ValueError, match=f"sets {name} to"):
            ncsn_fast.load(tmp_path)
        (tmp_path / file).write_text(before)
    edit(tmp_path / "unet/config.json", layers_per_block=2)
    with pytest.raises(ValueError, match="missing: unet"):
        ncsn_fast.load(tmp_path)
    edit(tmp_path / "unet/config.json", norm_num_groups=0)
    with pytest.raises(ValueError, match=r"config\.json are damaged"):
        ncsn_fast.load(tmp_path / "model_index.json")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["pipeline", f"{CHECKPOINT} --shape 8x8 --snr 0.16"])
def test_every_command(source, shell, tmp_path):
    saved_pipeline(tmp_path / "pipeline")
    assert "plan at 8x8" in shell(f"info {source}")
    assert "x faster" in shell(f"bench {source} --batch-size 1 --seconds 0")
    shell(f"convert {source} ours.safetensors")
    assert shell(f"sample {source} -n 2 --out out --gif a.gif").startswith("2 new")
    run(*TORCHRUN, "sample", tmp_path / "ours.safetensors", "-n", 4, "--out", tmp_path / "out")
    assert shell(f"sample {source} -n 5 --out out").startswith("1 new")
    assert "another run" in shell(f"sample {source} -n 6 --out out --method fast", fails=True)
    Image.frombytes("L", (8, 8), bytes([255] * 32 + [0] * 32)).save("mask.png")
    assert shell(f"inpaint {source} out --mask mask.png --out filled --method fast").startswith(
        "5 new"
    )


@pytest.fixture(scope="module")
def real_model():
    try:
        return ncsn_fast.load(REAL)
    except OSError as failure:
        pytest.skip(f"{REAL} cannot be fetched: {failure}")


@pytest.mark.slow
@pytest.mark.download
def test_the_real_checkpoint(real_model, monkeypatch):
    pipeline = diffusers.DDPMPipeline(
        diffusers.UNet2DModel.from_pretrained(name := REAL.removeprefix("hf://")),
        diffusers.DDPMScheduler.from_pretrained(name, timestep_spacing="linspace"),
    )
    assert len(ncsn_fast.make_schedule(real_model).steps) == 1000
    expected = on_our_noise(pipeline, 28, (3, 32, 32), monkeypatch)
    draw = {"model": real_model, "n": 1, "seed": 0, "device": "cpu"}
    assert error(ncsn_fast.sample(**draw, evaluations=28), expected) < 1e-3
    fast, converged = (ncsn_fast.sample(**draw, method="fast", evaluations=n) for n in (None, 100))
    assert 255 * (fast - converged).square().mean().sqrt() < 2
