"""The headline's figures: `sample` on the CIFAR-10 network, its peers, and bare convolutions."""

import time
import warnings
from collections import Counter
from functools import partial

import click
import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import ncsn_fast
from bench.contenders import PEERS
from bench.figures import (
    ERROR_UNIT,
    STEP_UNIT,
    gpu_turn,
    report,
    seconds_left,
    turn_after_compiling,
)
from ncsn_fast.backends.gpu.tuning import cache_folder
from ncsn_fast.backends.self_test import image_errors
from testbed.official_style import copy_of, langevin_loop
from testbed.workloads import DEVICE, WORKLOADS

SHORT_STEPS_A_LEVEL, PUBLISHED_STEPS_A_LEVEL = 10, 100
STEP_SIZE = 2e-5


def seconds(action):
    """The action must end by bringing its result to the host."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def error_of(score, model, x):
    labels = torch.zeros(len(x), dtype=torch.int64, device=DEVICE)
    found = score(x, labels)[:1].float().clone()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return image_errors(found, copy_of(model)(x[:1], labels[:1])).item()


@click.group(help=__doc__)
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="cifar10")
@click.pass_context
def main(context, workload):
    context.obj = WORKLOADS[workload]
    context.with_resource(torch.no_grad())
    context.with_resource(
        warnings.catch_warnings(action="error", category=ncsn_fast.FallbackWarning)
    )


@main.command()
@click.option("--backend")
@click.option("--precision")
@click.option("--n", default=1000)
@click.option("--whole-chain", is_flag=True, help="Also the published chain, if it fits the time.")
@click.pass_obj
def ours(workload, n, whole_chain, **engine):
    """Times `sample`: its first call, and then ten steps at each noise level."""
    model, name = workload.model(), ", ".join(["ours", *filter(None, engine.values())])
    levels = len(model.sigmas)

    def draw(steps, **options):
        options |= {"steps_per_level": steps, "seed": 0, "denoise": False, "progress": False}
        return seconds(partial(ncsn_fast.sample, model, n, **engine, **options))

    with gpu_turn:
        caches = "some kernels cached" if cache_folder().exists() else "nothing cached"
        first, second = draw(1), draw(1)
        report(f"{name}: set-up beside other stages, {caches}", first - second, "s")
        if not whole_chain:
            steps = SHORT_STEPS_A_LEVEL * levels
            each = 1e6 * draw(SHORT_STEPS_A_LEVEL) / (n * steps)
            report(f"{name}: sample(n={n}), {steps} steps", each, STEP_UNIT)
            x = torch.rand(min(n, workload.batch), *workload.shape, device=DEVICE)
            report(name, error_of(ncsn_fast.accelerate(model, **engine), model, x), ERROR_UNIT)
            return
        for method, share in (("langevin", 1), ("fast", 1 / 5)):
            expected = second * PUBLISHED_STEPS_A_LEVEL * share
            if expected > seconds_left():
                print(f"method={method!r} is left out: it would take about {expected:.0f} s")
                continue
            taken = draw(PUBLISHED_STEPS_A_LEVEL, method=method)
            report(f"{name}: sample(n={n}, method={method!r})", taken, "s")


@main.command()
@click.argument("name", type=click.Choice(list(PEERS)))
@click.option("--batch", type=int)
@click.option("--seconds", "duration", default=2.0, help="To time it for.")
@click.pass_obj
def peer(workload, name, batch, duration):
    """Times a peer in a plain Langevin loop."""
    model, batch = workload.model(), batch or workload.batch
    x = torch.rand(batch, *workload.shape, device=DEVICE)
    score = PEERS[name](model, x)
    loop = partial(langevin_loop, score, x, [1.0], step_size=STEP_SIZE)
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True),
        turn_after_compiling(partial(loop, 1) if name.startswith("compile") else None),
    ):
        loop(3)  # CUDA graphs are recorded in the second and third calls
        steps = max(2, round(2 * duration / seconds(partial(loop, 2))))
        each = 1e6 * seconds(partial(loop, steps)) / (batch * steps)
        report(f"{name}, batch {batch}", each, STEP_UNIT)
        report(f"{name}, batch {batch}", error_of(score, model, x), ERROR_UNIT)


@main.command()
@click.option("--seconds", "duration", default=0.5, help="To time each for.")
@click.pass_obj
def convolutions(workload, duration):
    """Times torch's bare convolution (cuDNN on a GPU) on the two layers with most arithmetic."""
    flops = Counter()
    for conv in workload.plan(1).convs:
        flops[conv.source[1:], conv.target.channels, conv.kernel, conv.dilation] += conv.flops
    like = {
        "dtype": torch.float16 if DEVICE.type == "cuda" else torch.float32,
        "device": DEVICE,
        "memory_format": torch.channels_last,
    }
    with gpu_turn, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for (source, outputs, kernel, dilation), _ in flops.most_common(2):
            x = torch.randn(workload.batch, *source).to(**like)
            weight = torch.randn(outputs, source[0], kernel, kernel).to(**like)
            run = partial(F.conv2d, x, weight, padding=dilation * (kernel // 2), dilation=dilation)
            timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
            taken = timer.blocked_autorange(min_run_time=duration).median
            rate = 2 * x.numel() * outputs * kernel**2 / taken / 1e12
            title = f"bare convolution, {'x'.join(map(str, x.shape))} to {outputs} channels"
            report(title, 1e6 * taken, "us")
            report(title, rate, "TFLOP/s")


if __name__ == "__main__":
    main()
