"""Every candidate's time for each kind of layer, and the CUDA kernel's, on this GPU.

python -m bench.gpu_layers cifar10 cifar10-batch1 [--cuda | --precision fp8]
"""

import click
import torch

from bench.figures import gpu_turn
from bench.workloads import DEVICE, WORKLOADS
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.binding import Binding
from ncsn_fast.backends.gpu.graphs import time_launches
from ncsn_fast.backends.gpu.launches import run_all
from ncsn_fast.backends.gpu.tuning import best_candidate, describe, measure, tune
from ncsn_fast.compiler.fuse import make_plan
from ncsn_fast.compiler.operations import Conv


@torch.no_grad()
def table(name, with_cuda_kernel, precision):
    workload, backend = WORKLOADS[name], TritonBackend(DEVICE, precision)
    plan, card = make_plan(workload.architecture, *workload.size), backend.card
    backend.load(plan, dict(workload.model().named_parameters()))
    x = torch.rand(workload.batch, *workload.shape, device=DEVICE)
    arguments = plan, backend.layers, x, x.new_zeros(len(x), dtype=torch.int32), backend.dtype
    if with_cuda_kernel:
        from ncsn_fast.backends.gpu.cuda import CudaBinding, suits

        binding = CudaBinding(*arguments)
    else:
        binding = Binding(*arguments)
    # This compiles in parallel, and leaves real values in the buffers.
    output = torch.empty_like(x)
    run_all(binding.launches(output, card, tune(binding, output, card)))

    print(f"{name}, batch {len(x)}: microseconds, and TFLOP/s of the plain convolution")
    seen = set()
    for index, op in enumerate(plan.operations):
        if not isinstance(op, Conv):
            continue
        bound = binding.bound_conv(index)
        title = describe(bound) + " with its norm" * (
            with_cuda_kernel and bool(op.norm) and not op.pool
        )
        if title in seen or (with_cuda_kernel and not suits(op, plan)):
            continue
        seen.add(title)
        if with_cuda_kernel:
            seconds = {
                "cuda": time_launches(binding.conv_launches(index, card, best_candidate)[0], DEVICE)
            }
        else:
            seconds = measure(bound, card)
        cells = [
            f"{c}: {1e6 * s:.1f} ({op.flops * len(x) / s / 1e12:.0f})" for c, s in seconds.items()
        ]
        print(f"  {title}\n      {' | '.join(cells)}", flush=True)


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(WORKLOADS)), nargs=-1)
@click.option("--cuda", "with_cuda_kernel", is_flag=True)
@click.option("--precision", default="fp16")
def main(names, **options):
    for name in names:
        with gpu_turn:
            table(name, **options)


if __name__ == "__main__":
    main()
