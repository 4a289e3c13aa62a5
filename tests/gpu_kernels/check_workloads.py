"""Compiles every benchmark workload for an H100. It needs a process with the interpreter off."""

from bench.workloads import WORKLOADS
from ncsn_fast.backends.gpu.candidates import candidates_for
from ncsn_fast.backends.gpu.launches import run_all
from tests.gpu_kernels.offline import CARDS, MachineCode, compiling_for, meta_binding

CARD = CARDS[90]


def likeliest_launches(workload, precision="fp16"):
    shape = workload.gpu_batch, *workload.shape
    binding, output = meta_binding(workload.architecture, shape, precision)
    launches = binding.launches(output, CARD, lambda bound, card: candidates_for(bound, card)[0])
    return binding.plan, launches


def check(name):
    with compiling_for(CARD) as kernels:
        plan, launches = likeliest_launches(WORKLOADS[name])
        run_all(launches)
    assert sum(kernel.name == "conv_kernel" for kernel in kernels) == len(plan.convs)
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    for kernel in distinct:
        assert kernel.metadata.shared <= CARD.shared_bytes, kernel.name
        assert kernel.name != "conv_kernel" or "mma" in kernel.asm["ptx"]
    spills = max(MachineCode(kernel).spilled_bytes for kernel in distinct)
    counts = f"{len(plan.convs)} convolutions, {len(kernels)} launches, {len(distinct)} kernels"
    print(f"{name}: {counts}, at most {spills} bytes of spills", flush=True)


if __name__ == "__main__":
    for name in WORKLOADS:
        check(name)
