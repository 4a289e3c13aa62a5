"""Times and tests ncsn_fast on a GPU, offline from a bare checkout, and writes one report.

    python -m bench.gpu_check [--out FOLDER] [--only STAGE]... [--seconds 530] [--fresh]

The most wanted figures come first. Each stage is a process of its own, so a crash costs that stage
alone. Compiled kernels and tuning results are kept for the next run, unless it is --fresh.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import click

from bench.figures import CACHES
from bench.stages import ROOT, run_groups

CORES = len(os.sched_getaffinity(0))
HEADLINE = "{python} -m bench.headline"
LAYERS = "{python} -m bench.gpu_layers"
TESTS = "{python} -m pytest -q --tb=short -p no:cacheprovider"
BENCH = "{python} -m pytest -q bench -p no:cacheprovider"
JSON = "--benchmark-json {out}"
OURS_AND_PEERS = "-k 'bench_peer or bench_ours and (sample or accelerate)'"
OURS_AND_OFFICIAL = "-k 'bench_peer and official or bench_ours and sample'"
CALLS = "{python} -m bench.gpu_calls"
CUDA = "tests/kernels/cuda/test_results.py"
SANITIZER = "compute-sanitizer --error-exitcode 1"
GPU_TESTS = " ".join(
    f"tests/{path}"
    for path in (
        *("backends/gpu", "backends/test_noise.py", "backends/test_fp8.py", "runtime", "recording"),
        *(f"kernels/triton/test_{name}kernels.py" for name in ("", "fp8_", "gradient_")),
        *(f"sampling/test_{name}.py" for name in ("editing", "chains", "units", "schedules")),
        "compiler/test_gradients.py",
    )
)
SMALL_CASES = "tests/kernels/triton/test_kernels.py -k 'every_candidate and 64-17-19 and 128x256'"
SANITIZED = f"env PYTORCH_NO_CUDA_MEMORY_CACHING=1 {SANITIZER} {TESTS}"
OTHER_WORKLOADS = "cifar10-batch1", "mnist", "v2-ffhq", "ddpm-cifar10"
PEER_BATCHES = (250, 500, 125, 1000)[: max(1, CORES // 3)]  # each compiles in its own process

# The stages of a group start together. Those that time take turns on the GPU (bench/figures.py).
GROUPS = [
    {
        "machine": "{python} -c 'from bench.machine import describe; print(describe())'",
        "build": "{python} setup.py -q build_ext --inplace",
        "headline": f"{HEADLINE} ours",
        **{f"peer-{n}": f"{HEADLINE} peer compile-fp16 --batch {n}" for n in PEER_BATCHES},
        "official": f"{HEADLINE} peer official",
        "cudnn": f"{HEADLINE} convolutions",
    },
    # A hang in hand-written CUDA would hold the turn, so it waits until the peers have had theirs.
    {"cuda-headline": f"{HEADLINE} ours --backend cuda"},
    {
        "fp8-headline": f"{HEADLINE} ours --precision fp8",
        "layers": f"{LAYERS} cifar10",
        "cuda-fp8-headline": f"{HEADLINE} ours --backend cuda --precision fp8",
        "cuda-layers": f"{LAYERS} cifar10 --backend cuda",
    },
    {"whole-chain": f"{HEADLINE} ours --whole-chain"},
    {
        "tests": f"{TESTS} -n {min(12, CORES)} {GPU_TESTS}",
        "cuda-tests": f"{TESTS} -n {min(4, CORES)} {CUDA}",
        "sanitizer": f"{SANITIZED} {SMALL_CASES}",
        "cuda-sanitizer": f"{SANITIZED} {CUDA} -k 'among_the_triton and 128x256'",
    },
    {
        f"{name}-{contender}": f"{CALLS} {name} {contender}"
        for name in OTHER_WORKLOADS
        for contender in ("ours", "compile")
    },
    {"peer-autotuned": f"{HEADLINE} peer autotune-fp16"},
    {
        "batch1-layers": f"{LAYERS} cifar10-batch1",
        "fp8-layers": f"{LAYERS} cifar10 --precision fp8",
    },
    {"interfaces": f"{BENCH} {OURS_AND_PEERS} {JSON}/interfaces.json"},
    {"workloads": f"{BENCH} --workloads all {OURS_AND_OFFICIAL} {JSON}/workloads.json"},
    {"unets": f"{BENCH} -k bench_unet {JSON}/unets.json"},
    {"gradients": f"{BENCH} -k bench_gradient {JSON}/gradients.json"},
    {"training": f"{BENCH} -k training {JSON}/training.json"},
    {
        "workloads-compiled": f"{BENCH} --workloads all {OURS_AND_PEERS} "
        f"{JSON}/workloads-compiled.json"
    },
]
STAGES = {name: command for group in GROUPS for name, command in group.items()}


def chosen_groups(only, out):
    """The commands to run. With `only`, those stages and the two that every run needs."""
    places = {"python": shlex.quote(sys.executable), "out": shlex.quote(str(out.resolve()))}
    wanted = ("machine", "build", *only) if only else STAGES
    groups = [
        {name: command.format_map(places) for name, command in group.items() if name in wanted}
        for group in GROUPS
    ]
    return [group for group in groups if group]


@click.command(help=__doc__)
@click.option("--out", type=Path, envvar="OUT", default="gpu-report", help="Default: $OUT, if set.")
@click.option("--only", type=click.Choice(list(STAGES)), multiple=True)
@click.option("--seconds", default=530, help="For the whole run.")
@click.option("--fresh", is_flag=True, help="Empty the caches first, to time a true first call.")
def main(out, only, seconds, fresh):
    if not shutil.which("nvidia-smi"):
        raise click.ClickException("this check needs an NVIDIA GPU, and nvidia-smi is not here")
    if fresh:
        shutil.rmtree(CACHES, ignore_errors=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        ),
        "TRITON_CACHE_DIR": str(CACHES / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(CACHES / "inductor"),
        "XDG_CACHE_HOME": str(CACHES),
    }
    sys.exit(not run_groups(chosen_groups(only, out), out, seconds, environment))


if __name__ == "__main__":
    main()
