"""Every candidate's time for each kind of layer, on this GPU.

python -m bench.gpu_layers cifar10 cifar10-batch1 [--backend triton] [--precision fp8]
"""

import click
import torch

from bench.figures import gpu_turn
from ncsn_fast.backends.choice import choose
from ncsn_fast.backends.gpu.binding import Binding, Buffers
from ncsn_fast.backends.gpu.tuning import describe, measure, tune
from ncsn_fast.backends.program import Operands
from ncsn_fast.models.score_graph import score_plan
from testbed.workloads import DEVICE, WORKLOADS


@torch.no_grad()
def table(name, backend, precision):
    workload, choice = WORKLOADS[name], choose(DEVICE, backend, precision)
    backend, images = choice.backend_class(DEVICE, precision), workload.batch
    plan, card = score_plan(workload.model(), (images, *workload.shape)), backend.card
    operands = Operands.around(plan, *backend.load(plan), DEVICE, exports_float32=False)
    buffers = Buffers(plan, images, backend.dtype, DEVICE)
    binding = Binding(operands, buffers, slice(0, images), backend.on_cuda_kernel(plan))
    tune(binding, card)  # which compiles in parallel

    print(f"{name}, batch {images}: microseconds, and TFLOP/s of the plain convolution")
    seen = set()
    for op in plan.convs:
        bound = binding.bound_conv(op)
        title = describe(bound)
        if title in seen:
            continue
        seen.add(title)
        seconds = measure(bound, card)
        cells = [
            f"{c}: {1e6 * s:.1f} ({op.flops * images / s / 1e12:.0f})" for c, s in seconds.items()
        ]
        print(f"  {title}\n      {' | '.join(cells)}", flush=True)


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(WORKLOADS)), nargs=-1)
@click.option("--backend")
@click.option("--precision", default="fp16")
def main(names, **options):
    for name in names:
        with gpu_turn:
            table(name, **options)


if __name__ == "__main__":
    main()
