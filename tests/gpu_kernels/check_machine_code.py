"""Compiles for one card and checks the result. It needs a process with the interpreter off."""

import re
import sys

import torch

from ncsn_fast.backends.gpu.candidates import CUDNN, candidates_for
from ncsn_fast.backends.gpu.launches import launches_for, run_all
from ncsn_fast.checkpoint.load import circular_convs
from ncsn_fast.models.architecture import Architecture
from ncsn_kernels.affine import affine
from ncsn_kernels.hash import hash_blocks
from ncsn_kernels.langevin import langevin
from ncsn_kernels.statistics import new_statistics
from tests.gpu_kernels.offline import CARDS, MachineCode, compiling_for, meta_binding

KERNELS = {
    "affine",
    "conv",
    "epilogue",
    "hash",
    "ingest",
    "langevin",
    "merge",
    "pool",
    "prologue",
    "resize",
}
TENSOR_CORES = {90: "{}GMMA", 100: "UTC{}MMA"}  # with H for fp16, and Q for fp8
CIFAR = Architecture(3, 128, norm_levels=10)
LIDAR = Architecture(2, 128, circular_convs=circular_convs(Architecture(2, 128), "circular"))
SITES = [  # every candidate of these layers; the first two carry the headline
    (CIFAR, (250, 3, 32, 32), "fp16", ["res2.1.conv1", "res2.0.conv2.conv"]),
    (CIFAR, (1, 3, 32, 32), "fp16", ["res2.1.conv1"]),
    (CIFAR, (250, 3, 32, 32), "fp32", ["refine4.output_convs.3_2_conv"]),
    (LIDAR, (8, 2, 64, 1024), "fp16", ["res4.1.conv2"]),
    (Architecture(1, 24), (7, 1, 28, 28), "fp16", ["end_conv"]),
    (CIFAR, (250, 3, 32, 32), "fp8", ["res2.1.conv1"]),
    (Architecture(1, 24), (7, 1, 28, 28), "fp8", ["refine2.output_convs.1_1_conv"]),
]


def check_main_loop(code, card, candidate, hot, precision):
    loop = "\n".join(code.main_loop() or ([] if hot else code.instructions.values()))  # unrolled
    assert "MMA" in loop, "no tensor cores"
    assert ("UTMALDG" if candidate.tma else "LDGSTS") in loop, "no asynchronous loads"
    assert not re.search(r"\b(LDL|STL)\b", loop), "spills in the main loop"
    if hot:
        letter = "Q" if precision == "fp8" else "H"
        assert TENSOR_CORES.get(card.capability, "{}MMA").format(letter) in loop
        assert code.spilled_bytes == 0, f"{code.spilled_bytes} bytes of spills"
        assert not re.search(r"GMMA\S* R\d+, R\d+", loop), "an operand goes through registers"
        assert not re.search(r"DEPBAR.LE (gsb0|SB0), 0x0", loop), "a full wait in the main loop"


def check(card):
    with compiling_for(card) as kernels:
        for architecture, shape, precision, names in SITES:
            if precision == "fp8" and card.capability < 89:
                continue
            binding, output = meta_binding(architecture, shape, precision)
            for index, op in enumerate(binding.plan.operations):
                bound = binding.bound_conv(index) if op.name in names else None
                for candidate in candidates_for(bound, card) if bound else []:
                    print(op.name, shape, precision, candidate, flush=True)
                    launches, start = launches_for(bound, candidate, card)[0], len(kernels)
                    run_all(launches)
                    if candidate != CUDNN:
                        hot = architecture == CIFAR and precision != "fp32"
                        code = MachineCode(kernels[start])
                        check_main_loop(code, card, candidate, hot, precision)
        for architecture in (CIFAR, Architecture(3, 128)):
            binding, output = meta_binding(architecture, (250, 3, 32, 32))
            run_all(binding.launches(output, card, lambda bound, card: CUDNN))
        bound = binding.bound_conv(0)
        affine(
            bound.next_prologue.norm,
            new_statistics(bound.epilogue.target, 4),
            output.new_empty(250, 2, 128),
        )
        row, indices = output.new_empty(6), output.new_empty(250, dtype=torch.int64)
        for word_bytes in (2, 4):
            hash_blocks(indices.view(-1, 2), word_bytes, row.new_empty(4096).int(), indices)
        for known in (None, output):
            langevin(output, output, known, row, indices, indices[:1])

    assert {kernel.name.removesuffix("_kernel") for kernel in kernels} == KERNELS
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        assert kernel.metadata.shared <= card.shared_bytes, kernel.name
        if kernel.name in ("epilogue_kernel", "pool_kernel", "prologue_kernel", "resize_kernel"):
            accesses = re.findall(r"st\.global\S*", kernel.asm["ptx"])
            assert any(".v4." in access for access in accesses), f"{kernel.name}: narrow stores"


if __name__ == "__main__":
    check(CARDS[int(sys.argv[1])])
