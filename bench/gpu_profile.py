"""Where the GPU's time goes in one call through `accelerate`, kernel by kernel.

python -m bench.gpu_profile cifar10 ddpm-cifar10 [--backend cuda] [--precision fp8] [--launches]
"""

from collections import defaultdict

import click
import torch
from torch.profiler import ProfilerActivity, profile

import ncsn_fast
from bench.figures import gpu_turn
from testbed.workloads import UNETS, WORKLOADS

WARM_UP_CALLS = 10
SHORTEST_ROW = 0.003  # of the total


@torch.no_grad()
def launches_of(workload, **engine):
    """Each launch's name, start and length, in microseconds."""
    score = ncsn_fast.accelerate(workload.model(), frozen=True, **engine)
    arguments = workload.arguments(workload.batch)
    for _ in range(WARM_UP_CALLS):
        score(*arguments)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        score(*arguments)
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return sorted((e.time_range.start, e.time_range.elapsed_us(), e.name[:90]) for e in events)


@click.command(help=__doc__)
@click.argument("names", type=click.Choice([*WORKLOADS, *UNETS]), nargs=-1)
@click.option("--backend")
@click.option("--precision")
@click.option("--launches", "lists_launches", is_flag=True, help="Also each launch, in order.")
def main(names, lists_launches, **engine):
    for name in names:
        workload = (WORKLOADS | UNETS)[name]
        with gpu_turn:
            launches = launches_of(workload, **engine)
        by_kernel = defaultdict(list)
        for _, length, kernel in launches:
            by_kernel[kernel].append(length)
        busy = sum(length for _, length, _ in launches)
        span = max(start + length for start, length, _ in launches) - launches[0][0]
        print(
            f"{name}, batch {workload.batch}: {len(launches)} launches take {busy:.0f} us", end=""
        )
        print(f", in a span of {span:.0f} us")
        for kernel, lengths in sorted(by_kernel.items(), key=lambda row: -sum(row[1])):
            if sum(lengths) > SHORTEST_ROW * busy:
                print(f"  {sum(lengths):8.1f} us  {len(lengths):4} x  {kernel}")
        if lists_launches:
            print(" ".join(f"{kernel[:12]}:{length:.1f}" for _, length, kernel in launches))


if __name__ == "__main__":
    main()
