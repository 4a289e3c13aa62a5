"""Compiles for one card and checks the result. It needs a process with the interpreter off."""

import re
import sys
from itertools import product

import torch

from ncsn_fast.backends.gpu.candidates import CUDNN, LARGE, SMALL, candidates_for
from ncsn_fast.backends.gpu.launches import launches_for
from ncsn_fast.backends.program import run_all
from ncsn_fast.checkpoint.load import circular_convs
from ncsn_fast.models.architecture import Architecture
from ncsn_kernels.affine import affine
from ncsn_kernels.hash import hash_blocks
from ncsn_kernels.langevin import langevin
from ncsn_kernels.statistics import new_statistics
from testbed.offline import (
    CARDS,
    MachineCode,
    all_launches,
    bound_layer,
    compiling_for,
    meta_binding,
)
from testbed.workloads import UNETS, plan_of
from tests.kernels.triton.rig import every_operation, gradient_plan, unet_operations

KERNELS = {
    "affine",
    "conv",
    "epilogue",
    "fir",
    "gather_taps",
    "group_affine",
    "hash",
    "ingest",
    "langevin",
    "largest_tap",
    "merge",
    "norm_coefficients",
    "norm_sums",
    "pointwise_gradient",
    "pool",
    "prologue",
    "ratios",
    "resize",
}
TENSOR_CORES = {90: "{}GMMA", 100: "UTC{}MMA"}  # with H for fp16, and Q for fp8
CIFAR = Architecture(3, 128, norm_levels=10)
LIDAR = Architecture(2, 128, circular_convs=circular_convs(Architecture(2, 128), "circular"))
UNET = "ncsnpp-cifar10"
LAYERS = [  # every candidate of these layers; the first three carry the headline
    (CIFAR, (250, 32, 32), "fp16", ["res2.1.conv1", "res2.1.conv2", "res2.0.conv2.conv"]),
    (CIFAR, (1, 32, 32), "fp16", ["res2.1.conv1"]),
    (CIFAR, (250, 32, 32), "fp32", ["refine4.output_convs.3_2_conv"]),
    (LIDAR, (8, 64, 1024), "fp16", ["res4.1.conv2"]),
    (Architecture(1, 24), (7, 28, 28), "fp16", ["end_conv"]),
    (CIFAR, (250, 32, 32), "fp8", ["res2.1.conv1"]),
    (Architecture(1, 24), (7, 28, 28), "fp8", ["refine2.output_convs.1_1_conv"]),
    # A scaled residual, and a 1x1 convolution of two maps.
    (UNET, (), "fp16", ["all_modules.52.Conv_1", "all_modules.52.Conv_2"]),
]


def plan_for(network, shape):
    return UNETS[network].plan(250) if network == UNET else plan_of(network, *shape)


def holds_an_image(candidate, card):
    return candidate.design == "whole image" and candidate.tma and card.capability == 90


def check_main_loop(code, card, candidate, hot, precision, is_1x1):
    loop = "\n".join(code.main_loop() or ([] if hot else code.instructions.values()))  # unrolled
    assert "MMA" in loop, "no tensor cores"
    # A 1x1 layer has so few steps that the pipeline starts all of its loads before the loop.
    loads = "\n".join(code.instructions.values()) if is_1x1 else loop
    assert ("UTMALDG" if candidate.tma else "LDGSTS") in loads, "no asynchronous loads"
    assert not re.search(r"\b(LDL|STL)\b", str(code.loops())), "spills in a loop"
    if hot:
        letter = "Q" if precision == "fp8" else "H"
        assert TENSOR_CORES.get(card.capability, "{}MMA").format(letter) in loop
        # An image held in registers fills all 255, and Triton 3.6 then parks one value, once.
        allowed = 8 if holds_an_image(candidate, card) else 0
        assert code.spilled_bytes <= allowed, f"{code.spilled_bytes} bytes of spills"
        assert not re.search(r"GMMA\S* R\d+, R\d+", loop), "an operand goes through registers"
        assert not re.search(r"DEPBAR.LE (gsb0|SB0), 0x0", loop), "a full wait in the main loop"


def check_epilogue(code, residuals):
    """Of the large tile with statistics, on Hopper."""
    epilogue = code.epilogue()
    assert len(epilogue) <= (1400 if residuals else 1100), f"{len(epilogue)} instructions"
    assert sum("SHFL" in text for text in epilogue) <= 16


def check_in_registers(code, precision):
    """A 16x16x256 image is never read back, so no loop loads pixels but the products'."""
    assert all("MMA" in str(loop) for loop in code.loops() if "LDG" in str(loop))
    assert "UTMASTG" in str(code.instructions)
    most = 6800 if precision == "fp8" else 6200  # fp8 also checks each value's range
    assert len(code.instructions) < most, f"{len(code.instructions)} instructions"


def check_prologue(kernel):
    code = list(MachineCode(kernel.asm["cubin"]).instructions.values())
    first_load = next(i for i, text in enumerate(code) if re.search(r"LDG\.E\.128", text))
    assert not any("MUFU.RSQ" in t or "SHFL" in t for t in code[:first_load]), "the norm is first"


def compile_backward_kernels(card):
    """Its convolutions and filters are the forward pass's."""
    for module in every_operation(2, 128), unet_operations(128, 256):
        binding = meta_binding(gradient_plan(module.plan((250, 3, 32, 32), "cpu")))
        launches = all_launches(binding, card, lambda *_: SMALL)
        run_all([launch for launch in launches if "_gradient" in str(launch.func.__module__)])


def check(card):
    with compiling_for(card) as kernels:
        for network, shape, precision, names in LAYERS:
            if precision == "fp8" and card.capability < 89:
                continue
            binding = meta_binding(plan_for(network, shape), precision)
            for name in names:
                bound = bound_layer(binding, name)
                for candidate in candidates_for(bound, card):
                    print(name, shape, precision, candidate, flush=True)
                    launches, start = launches_for(bound, candidate, card)[0], len(kernels)
                    run_all(launches)
                    if candidate != CUDNN:
                        hot = network == CIFAR and precision != "fp32"
                        code = MachineCode(kernels[start].asm["cubin"])
                        is_1x1 = bound.convolution.weight.shape[1] == 1
                        check_main_loop(code, card, candidate, hot, precision, is_1x1)
                        if candidate == LARGE._replace(tma=True) and hot and card.capability == 90:
                            check_epilogue(code, bound.conv.residuals)
                        if holds_an_image(candidate, card) and hot:
                            check_in_registers(code, precision)
                if (network, shape, precision) == LAYERS[0][:3]:
                    assert candidates_for(bound, card)[0]._replace(tma=False) == LARGE
        for network in (UNET, CIFAR, Architecture(3, 128)):
            binding = meta_binding(plan_for(network, (250, 32, 32)))
            run_all(all_launches(binding, card, lambda b, _: CUDNN if b.suits_cudnn else SMALL))
        compile_backward_kernels(card)
        bound, output = (
            bound_layer(binding, "begin_conv"),
            torch.empty(250, 3, 32, 32, device="meta"),
        )
        affine(
            bound.next_prologue.norm,
            new_statistics(bound.epilogue.target, 4),
            output.new_empty(250, 2, 128),
        )
        row, indices = output.new_empty(6), output.new_empty(250, dtype=torch.int64)
        for word_bytes in (2, 4):
            hash_blocks(indices.view(-1, 2), word_bytes, row.new_empty(4096).int(), indices)
        for known, extension in product((None, output), repeat=2):
            langevin(output, output, row, indices[:1], indices, known, extension, extension)

    assert {kernel.name.removesuffix("_kernel") for kernel in kernels} == KERNELS
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        assert kernel.metadata.shared <= card.shared_bytes, kernel.name
        if kernel.name == "prologue_kernel":
            check_prologue(kernel)
        if kernel.name.removesuffix("_kernel") in ("epilogue", "fir", "pool", "prologue", "resize"):
            accesses = re.findall(r"st\.global\S*", kernel.asm["ptx"])
            assert any(".v4." in access for access in accesses), f"{kernel.name}: narrow stores"


if __name__ == "__main__":
    check(CARDS[int(sys.argv[1])])
