"""The CUDA kernel against the torch back end: on the host model, and on a GPU if there is one."""

import math
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton

import ncsn_fast
from ncsn_fast.backends.gpu.bound_conv import pack_weight
from ncsn_fast.backends.portable import run_conv
from ncsn_fast.backends.program import Layer
from ncsn_fast.compiler.operations import Conv, Value
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.recording.graph import weight_node
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.statistics import new_statistics
from tests.cuda_kernel import host
from tests.goldens import error, reference
from tests.gpu_kernels.offline import CARDS
from tests.gpu_kernels.rig import evaluate, every_operation, labels_for
from tests.helpers import GPU_OR_CPU

_cuda = pytest.importorskip("ncsn_kernels._cuda", reason="built only where nvcc is found")
from ncsn_fast.backends.gpu.cuda import CudaBackend  # noqa: E402
from ncsn_kernels.fused_conv import fused_conv, tile_count  # noqa: E402

PRODUCTS = ["mma", "wgmma"]
CASES = [  # images, height, width, inputs, outputs, dilation, circular, residuals, activation
    (1, 16, 16, 96, 128, 1, False, 1, "elu"),
    (1, 17, 5, 32, 32, 2, True, 2, "swish"),
    (2, 3, 9, 64, 32, 4, False, 0, "lrelu"),
    (1, 4, 19, 32, 160, 4, True, 0, None),
]


def check(case, product, device="cpu"):
    images, height, width, inputs, outputs, dilation, circular, residuals, activation = case
    x, affine = torch.randn(images, height, width, inputs).half(), torch.randn(images, 2, inputs)
    added = [torch.randn(images, height, width, outputs).half() for _ in range(residuals)]
    weight, bias = (
        torch.randn(outputs, inputs, 3, 3) / math.sqrt(9 * inputs),
        torch.randn(1, outputs),
    )
    source, target = (Value(0, channels, height, width) for channels in (inputs, outputs))
    options = {
        "dilation": dilation,
        "circular": circular,
        "after": activation if residuals == 2 else None,
    }
    conv = Conv((source,), target, weight_node(weight), weight_node(bias), **options)
    prepared = x
    if activation:
        prepared = make_activation(activation)(
            x * affine[:, None, None, 0] + affine[:, None, None, 1]
        )
    planes = [tensor.permute(0, 3, 1, 2) for tensor in (prepared, *added)]
    expected = run_conv(conv, Layer(weight), bias, planes[0], planes[1:])

    weight = pack_weight(weight, torch.float16, halve=False, reads_image=False)
    x, weight, bias, affine, *added = (t.to(device) for t in (x, weight, bias, affine, *added))
    target = x.new_full((images, height, width, outputs), math.nan)
    statistics = new_statistics(target, tile_count(target))
    epilogue = Epilogue(
        bias, tuple(added), activation or "elu", bool(conv.after), target, statistics=statistics
    )
    fused_conv(
        Convolution(x, weight, dilation, circular),
        epilogue,
        activation and affine,
        activation,
        product,
    )
    assert error(target.permute(0, 3, 1, 2), expected) < 1e-3
    count, mean, squares = statistics.unbind(2)
    assert error((count * mean).sum(1), expected.sum((2, 3))) < 1e-3
    assert error((squares + count * mean**2).sum(1), expected.square().sum((2, 3))) < 1e-3
    return target, mean


@pytest.fixture
def on_host(monkeypatch, tmp_path):
    def use(program):
        monkeypatch.setattr(_cuda, "conv", host.stand_in(program, tmp_path))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))

    return use


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", host.SANITIZERS)
def test_on_the_host_under_a_sanitizer(sanitizer, on_host, tmp_path):
    on_host(host.build(tmp_path, sanitizer))
    for case in CASES:
        for product in PRODUCTS:
            check(case, product)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "edit"),
    [
        ("mma", ("conv.cuh", "      block_barrier();\n", "")),
        ("wgmma", ("conv.cuh", "  block_barrier();  // the epilogue", "  //")),
        ("wgmma", ("conv.cuh", "sums.publish();", "")),
        ("wgmma", ("conv.cuh", "row == 1 && chunk", "row == 0 && chunk")),
    ],
    ids=["the loop's barrier", "the epilogue's barrier", "the proxy fence", "an early store"],
)
def test_the_model_catches_a_planted_fault(product, edit, on_host, tmp_path):
    on_host(host.build(tmp_path, "thread", edit))
    with pytest.raises(host.Faulted, match=r"data race|PTX model"):
        check(CASES[0], product)


def test_a_plane_of_one_pixel_is_its_own_mean(on_host, tmp_path):
    on_host(host.build(tmp_path))
    for product in PRODUCTS:
        target, mean = check((1, 1, 1, 32, 32, 1, False, 1, "elu"), product)
        assert torch.equal(target.float().flatten(), mean.flatten())


@pytest.mark.slow
@pytest.mark.skipif(GPU_OR_CPU.type == "cuda", reason="Triton is not being interpreted")
def test_a_plan_with_the_kernel_among_tritons(on_host, tmp_path):
    on_host(host.build(tmp_path))
    module, x = every_operation(0, 32), torch.rand(2, 3, 18, 7)
    with torch.no_grad():
        (found,) = evaluate(CudaBackend(GPU_OR_CPU, "fp16"), module, x).outputs
        assert error(found, module(x, labels_for(x))) < 3e-3


def test_machine_code():
    def dump(option):
        command = [triton.knobs.nvidia.cuobjdump.path, option, _cuda.__file__]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert set(re.findall(r"STACK:(\d+)", dump("-res-usage"))) == {"0"}
    checked = set()
    for function in dump("-sass").split("Function : ")[1:]:
        sm, is_wgmma = int(re.search(r"EF_CUDA_SM(\d+)", function)[1]), "Wgmma" in function
        if is_wgmma and sm != 90:
            continue
        checked.add((sm, is_wgmma))
        needed = ["HGMMA.64x256x16.F32"] if is_wgmma else ["HMMA.16816.F32", "LDSM.16.M88.4"]
        for pattern in (*needed, r"LDGSTS\S*\.128", r"LDG\S*\.128", r"STG\S*\.128", r"STS\.128"):
            assert re.search(pattern, function), f"sm_{sm} lacks {pattern}"
        assert not re.search(r"\b(LDG|STG)\S*\.(U16|64)\b", function)
        assert function.count("DEPBAR.LE gsb0, 0x0") == is_wgmma  # one full wait, after the loop
    assert checked >= {(80, False), (90, False), (90, True)}
    for dilation in (1, 2, 4):
        assert _cuda.shared_bytes(_cuda.Product.wgmma, dilation) <= CARDS[90].shared_bytes
        assert _cuda.shared_bytes(_cuda.Product.mma, dilation) <= CARDS[89].shared_bytes


@pytest.fixture(params=PRODUCTS)
def product(request, monkeypatch):
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("NCSN_FAST_PRODUCT", request.param)
    return request.param


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layers_on_a_gpu(case, product):
    check(case, product, "cuda")


@pytest.mark.gpu
@pytest.mark.usefixtures("product")
@pytest.mark.parametrize("name", ["ncsn_cifar", "ncsnv2_cifar", "ncsn_fashion"])
@torch.no_grad()
def test_networks_on_a_gpu(name):
    model, case = reference(name)
    score = ncsn_fast.accelerate(model, backend="cuda")
    x, labels = case["x"].repeat(60, 1, 1, 1).cuda(), case["labels"].repeat(60)
    first = score(x, labels)
    assert error(first, case["score"].repeat(60, 1, 1, 1)) < 5e-3
    assert all(torch.equal(score(x, labels), first) for _ in range(50))
