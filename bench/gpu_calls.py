"""Times calls of one workload on a GPU, by `accelerate` or by one peer.

python -m bench.gpu_calls ddpm-cifar10 ours [--backend triton] [--precision fp8]
python -m bench.gpu_calls ddpm-cifar10 compile
"""

import warnings
from functools import partial

import click
import torch
from torch.utils.benchmark import Timer

import ncsn_fast
from bench.bench_unets import as_real, make_call
from bench.figures import ERROR_UNIT, STEP_UNIT, report, turn_after_compiling
from testbed.accuracy import error
from testbed.workloads import UNETS, WORKLOADS

WARM_UP_CALLS = 5  # `torch.compile` records its CUDA graphs in the second and third


@click.command(help=__doc__)
@click.argument("name", type=click.Choice([*WORKLOADS, *UNETS]))
@click.argument("contender", type=click.Choice(["ours", "compile"]))
@click.option("--backend")
@click.option("--precision")
@click.option("--seconds", default=0.5, help="To time it for.")
@torch.no_grad()
def main(name, contender, seconds, **engine):
    warnings.simplefilter("error", ncsn_fast.FallbackWarning)
    workload = (WORKLOADS | UNETS)[name]
    model, arguments = workload.model(), workload.arguments(workload.batch)
    if contender == "compile":
        calls = {"compile-fp16": make_call("compile", model, *arguments)}
    else:
        calls = {
            ", ".join(["ours", *filter(None, engine.values()), *["frozen"] * frozen]): partial(
                ncsn_fast.accelerate(model, frozen=frozen, **engine), *arguments
            )
            for frozen in (False, True)
        }
    flags = partial(torch.backends.cudnn.flags, enabled=True)
    with flags(benchmark=True, allow_tf32=True), turn_after_compiling(calls.get("compile-fp16")):
        for title, call in calls.items():
            for _ in range(WARM_UP_CALLS):
                found = as_real(call()).float().clone()
            taken = Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=seconds)
            unit = f"{STEP_UNIT} in calls of {name}"
            report(f"{title}: {name}", 1e6 * taken.median / workload.batch, unit)
        with flags(allow_tf32=False):
            expected = as_real(model(*(argument[:1] for argument in arguments)))
        report(f"{title}: {name}", error(found[:1], expected), ERROR_UNIT)


if __name__ == "__main__":
    main()
