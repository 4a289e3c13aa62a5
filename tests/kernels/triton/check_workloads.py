"""Compiles the benchmark workloads named, or all, for an H100. It needs the interpreter off."""

import sys

from ncsn_fast.backends.gpu.candidates import candidates_for
from ncsn_fast.backends.program import run_all
from testbed.offline import CARDS, MachineCode, all_launches, compiling_for, meta_binding
from testbed.workloads import UNETS, WORKLOADS

CARD = CARDS[90]
ALL_WORKLOADS = WORKLOADS | UNETS


def likeliest_launches(workload, precision="fp16"):
    binding = meta_binding(workload.plan(workload.gpu_batch), precision)
    return binding.plan, all_launches(
        binding, CARD, lambda bound, card: candidates_for(bound, card)[0]
    )


def check(name):
    with compiling_for(CARD) as kernels:
        plan, launches = likeliest_launches(ALL_WORKLOADS[name])
        run_all(launches)
    assert sum(kernel.name == "conv_kernel" for kernel in kernels) == len(plan.convs)
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    for kernel in distinct:
        assert kernel.metadata.shared <= CARD.shared_bytes, kernel.name
        assert kernel.name != "conv_kernel" or "mma" in kernel.asm["ptx"]
    spills = max(MachineCode(kernel.asm["cubin"]).spilled_bytes for kernel in distinct)
    counts = f"{len(plan.convs)} convolutions, {len(kernels)} launches, {len(distinct)} kernels"
    print(f"{name}: {counts}, at most {spills} bytes of spills", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ALL_WORKLOADS:
        check(name)
