"""What can be shown of the CUDA kernel with no GPU: its tiles, and its machine code."""

import math
import random

import pytest
import torch

from ncsn_fast.backends.gpu.candidates import candidates_for
from ncsn_fast.backends.gpu.cuda import CudaBackend
from ncsn_kernels import nvrtc
from ncsn_kernels.fused_form import MOST_HALO_PIXELS, STRIP_COLUMNS, Strips
from testbed.offline import CARDS, MachineCode, bound_layer, meta_binding
from tests.helpers import quick_then_slow
from tests.kernels.cuda.layers import CUDA_TILES, random_layer
from tests.kernels.triton.check_workloads import ALL_WORKLOADS


@torch.no_grad()
def random_form(seed):
    pick = random.Random(seed)
    module, shape = random_layer(pick, images=1, side=70)
    binding = meta_binding(module.plan(shape, "cpu"), pick.choice(["fp16", "fp8"]), CudaBackend)
    tile = pick.choice(CUDA_TILES)
    return bound_layer(binding, "tested").fused.form(tile.channels, tile.pixels)


def check_machine_code(form):
    cubin, report = nvrtc.compile_form(form.header())
    assert "Performance Loss" not in report  # such as wgmma made to run one at a time
    code = MachineCode(cubin)
    assert code.spilled_bytes == 0
    assert code.registers == 168  # the warpgroups trade registers, and would wait for ever for more
    instructions = "\n".join(code.instructions.values())
    assert f"GMMA.64x{form.strips.pixels}x" in instructions
    assert instructions.count("DEPBAR.LE gsb0, 0x0") == 1  # one full wait, after a tile's products


@pytest.mark.parametrize("seed", range(50))
def test_strips_cover_any_map_within_the_limits(seed):
    pick = random.Random(seed)
    height, width, margin = pick.randint(1, 400), pick.randint(1, 400), pick.randint(0, 8)
    most = pick.choice(CUDA_TILES).pixels
    strips = Strips.covering(height, width, margin, most)
    assert strips.pixels <= most
    assert strips.halo_pixels(margin) <= MOST_HALO_PIXELS
    assert strips.rows <= height
    assert (strips.across - 1) * STRIP_COLUMNS < width
    assert height * width <= strips.tiles(height, width) * strips.pixels


@pytest.mark.parametrize("side", [14, 16, 28, 32, 64, 384])
def test_strips_waste_little_on_the_published_sizes(side):
    strips = Strips.covering(side, side, 2, 256)
    assert strips.tiles(side, side) * strips.pixels == side * -(-side // 8) * 8


@pytest.mark.slow
@torch.no_grad()
def test_the_tiles_of_one_large_image_keep_four_fifths_of_the_card_busy():
    binding = meta_binding(ALL_WORKLOADS["mri-384"].plan(1), "fp16", CudaBackend)
    layers = [binding.bound_conv(conv) for conv in binding.on_cuda_kernel]
    assert len(layers) > 100
    for bound in layers:
        tile = candidates_for(bound, CARDS[90])[0]
        waves = bound.fused.form(tile.channels, tile.pixels).jobs(1) / CARDS[90].multiprocessors
        assert waves / math.ceil(waves) >= 0.8, bound.conv


@pytest.mark.parametrize("seed", quick_then_slow(range(24), 1))
def test_a_random_form_compiles_well(seed):
    check_machine_code(random_form(seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *(pytest.param("cifar10", p, marks=pytest.mark.exhaustive) for p in ("fp16", "fp8")),
        ("ddpm-cifar10", "fp16"),
    ],
)
@torch.no_grad()
def test_a_networks_forms_compile_well(name, precision):
    workload = ALL_WORKLOADS[name]
    binding = meta_binding(workload.plan(workload.gpu_batch), precision, CudaBackend)
    layers = map(binding.bound_conv, binding.on_cuda_kernel)
    forms = {
        bound.fused.form(tile.channels, tile.pixels)
        for bound in layers
        for tile in candidates_for(bound, CARDS[90])
    }
    assert 5 <= len(forms) <= 32  # each takes a second of the first call, on one of its threads
    for form in forms:
        check_machine_code(form)


def test_machine_code_is_kept_on_disk_and_an_error_gives_the_compilers_words(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    header = random_form(3).header()
    compiled = nvrtc.machine_code.__wrapped__(header)
    with pytest.raises(RuntimeError, match="kHeight"):
        nvrtc.machine_code(header.replace("kHeight", "kLength"))
    monkeypatch.delattr(nvrtc, "compile_form")
    assert nvrtc.machine_code.__wrapped__(header) == compiled
