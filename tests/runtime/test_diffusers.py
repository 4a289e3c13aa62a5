"""diffusers' own U-Nets through `accelerate`."""

import pytest
import torch

import ncsn_fast
from ncsn_fast.compiler.summary import unfused_flops
from ncsn_fast.runtime.registry import known_module
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.runtime.test_unets import TOLERANCE, arguments, last_plan

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("_no_gradients")

DIFFUSERS = {
    "ddpm": {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "norm_num_groups": 8,
    },
    "ncsnpp": {
        "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
        "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
        "time_embedding_type": "fourier",
        "norm_num_groups": None,
        "attention_head_dim": None,
        "mid_block_scale_factor": 2**0.5,
        "center_input_sample": True,
    },
}
DIFFUSERS["scale and shift"] = DIFFUSERS["ddpm"] | {
    "resnet_time_scale_shift": "scale_shift",
    "attention_head_dim": 16,
}


def diffusers_unet(form):
    widths = (32, 64) if form == "ncsnpp" else (16, 32)
    unet = diffusers.UNet2DModel(
        8, block_out_channels=widths, layers_per_block=1, **DIFFUSERS[form]
    )
    return unet.eval().to(DEVICE)


@pytest.mark.parametrize("form", DIFFUSERS)
def test_diffusers(form):
    unet, (x, steps) = diffusers_unet(form), arguments(3)
    score = ncsn_fast.accelerate(unet)
    for timestep in (steps, torch.tensor(7), 500, 3):
        found, expected = score(x, timestep), unet(x, timestep)
        assert type(found) is type(expected)
        assert error(found.sample, expected.sample) < TOLERANCE
    assert len(known_module(unet).calls) == 3  # one graph serves every int
    assert "group_norm" not in unfused_flops(last_plan(unet))
    is_fused = "scaled_dot_product_attention" not in unfused_flops(last_plan(unet))
    assert is_fused == (form != "ddpm")  # whose heads have 8 channels, which is under a block
    (found,) = score(sample=x, timestep=3, return_dict=False)
    assert error(found, expected.sample) < TOLERANCE
    assert "% of the arithmetic is fused; PyTorch runs" in str(score)


def test_inside_a_diffusers_pipeline():
    unet = diffusers_unet("ddpm")
    pipelines = [diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()) for _ in range(2)]
    pipelines[0].unet = ncsn_fast.accelerate(unet)
    found, expected = (
        pipeline(
            2, torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np"
        ).images
        for pipeline in pipelines
    )
    assert error(torch.from_numpy(found), torch.from_numpy(expected)) < 10 * TOLERANCE
    assert last_plan(unet)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 5e-2)])
def test_half_precision(dtype, tolerance):
    unet, (x, steps) = diffusers_unet("ddpm").to(dtype), arguments(3)
    found = ncsn_fast.accelerate(unet)(x.to(dtype), steps).sample
    assert found.dtype == dtype
    assert error(found, unet.float()(x.to(dtype).float(), steps).sample) < tolerance
