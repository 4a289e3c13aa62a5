"""All that a GPU can tell us, offline from a bare checkout, in nine minutes, as one report.

    python -m bench.gpu_check [--out FOLDER] [--only STAGE]...

Each stage is a process of its own with a time limit, so a crash or a hang costs that stage alone.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
TESTS = "{python} -m pytest -q --tb=short -p no:cacheprovider"
BENCH = "{python} -m pytest -q bench -p no:cacheprovider"
OURS_AND_PEERS = "-k 'bench_peer or bench_ours and (sample or accelerate)'"
OURS_AND_OFFICIAL = "-k 'bench_peer and official or bench_ours and sample'"
FP8_AND_PEER = "-k 'fp8 or compile-fp16 or bench_ours and sample'"
CUDA = "tests/cuda_kernel -m gpu"
SANITIZER = "compute-sanitizer --error-exitcode 1"
GPU_TESTS = (
    "tests/gpu_kernels/test_kernels.py tests/gpu_kernels/test_replay.py tests/test_on_a_gpu.py "
    "tests/test_noise.py tests/test_fp16_range.py tests/test_accelerate.py tests/test_editing.py "
    "tests/test_chains.py tests/test_fp8.py tests/gpu_kernels/test_fp8_kernels.py"
)
SMALL_CASES = (
    "tests/gpu_kernels/test_kernels.py tests/cuda_kernel "
    "-k '(every_candidate and 64-17-19 and 128x256) or layers_on_a_gpu'"
)

# name: (seconds at most, command), by their worth. Later ones get the time that is left.
STAGES = {
    "build": (60, "{python} setup.py -q build_ext --inplace"),
    "headline": (120, "{python} -m bench.headline"),
    "warm-start": (20, "{python} -m bench.headline --set-up-only"),
    "tests": (120, f"{TESTS} -n {{workers}} {GPU_TESTS}"),
    "cuda-wgmma": (120, f"{TESTS} {CUDA} -k wgmma"),
    "cuda-mma": (120, f"{TESTS} {CUDA} -k 'not wgmma'"),
    "sanitizer": (120, f"PYTORCH_NO_CUDA_MEMORY_CACHING=1 {SANITIZER} {TESTS} {SMALL_CASES}"),
    "layers": (40, "{python} -m bench.gpu_layers cifar10 cifar10-batch1"),
    "cuda-layers": (20, "{python} -m bench.gpu_layers cifar10 --cuda"),
    "peers": (
        200,
        f"{BENCH} {OURS_AND_PEERS} --results {{out}}/peers.json",
    ),
    "fp8-headline": (100, "{python} -m bench.headline --precision fp8"),
    "fp8-peers": (120, f"{BENCH} --workloads cifar10 {FP8_AND_PEER} --results {{out}}/fp8.json"),
    "fp8-layers": (20, "{python} -m bench.gpu_layers cifar10 --precision fp8"),
    "cuda-headline": (70, "{python} -m bench.headline --backend cuda"),
    "racecheck": (60, f"{SANITIZER} --tool racecheck {TESTS} {CUDA} -k layers"),
    "workloads": (
        480,
        f"{BENCH} --workloads all {OURS_AND_OFFICIAL} --results {{out}}/workloads.json",
    ),
    "workloads-compiled": (
        3000,
        f"{BENCH} --workloads all {OURS_AND_PEERS} --results {{out}}/workloads-compiled.json",
    ),
    "training": (300, f"{BENCH} -k training --results {{out}}/training.json"),
}
UNTIMED = ("tests", "cuda-wgmma", "cuda-mma", "sanitizer")  # so they run side by side


def run_stage(command, seconds, environment):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        child = subprocess.Popen(
            command, shell=True, cwd=ROOT, env=environment, process_group=0, **streams
        )
        try:
            status = "passed" if child.wait(seconds) == 0 else f"FAILED ({child.returncode})"
        except subprocess.TimeoutExpired:
            status = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return status, log.read()


def run_stages(stages, out, seconds):
    """Returns whether all passed."""
    out.mkdir(parents=True, exist_ok=True)
    deadline, summary, details = time.monotonic() + seconds, [], []
    with tempfile.TemporaryDirectory() as scratch:
        # Empty caches, so that the first call's set-up is really the first.
        environment = os.environ | {
            "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
            "PYTHONUNBUFFERED": "1",
            "TRITON_CACHE_DIR": f"{scratch}/triton",
            "XDG_CACHE_HOME": scratch,
        }
        places = {
            "python": sys.executable,
            "out": out.resolve(),
            "scratch": scratch,
            "workers": min(12, os.cpu_count()),
        }

        def attempt(name):
            (limit, template), start = stages[name], time.monotonic()
            status, log = f"NOT REACHED: run with --only {name}", ""
            if deadline - start > 5:
                command = template.format_map({k: shlex.quote(str(v)) for k, v in places.items()})
                # Choices timed on a shared GPU must not reach the stages that measure.
                own = {"XDG_CACHE_HOME": f"{scratch}/untimed"} if name in UNTIMED else {}
                status, log = run_stage(command, min(limit, deadline - start), environment | own)
            line = f"- {name}: {status}, {time.monotonic() - start:.0f} s"
            return line, f"## {name}\n\n```\n{log.replace(str(ROOT), '.')}\n```"

        for is_untimed, names in groupby(stages, UNTIMED.__contains__):
            with ThreadPoolExecutor(len(UNTIMED) if is_untimed else 1) as pool:
                for line, detail in pool.map(attempt, names):
                    summary.append(line)
                    details.append(detail)
                    print(line, flush=True)
                    parts = ["# GPU check", "\n".join(summary), *details]
                    (out / "report.md").write_text("\n\n".join(parts) + "\n")
    return not any("FAILED" in line or "OUT OF TIME" in line for line in summary)


@click.command(help=__doc__)
@click.option("--out", type=Path, default="gpu-report")
@click.option("--only", type=click.Choice(list(STAGES)), multiple=True, help="After the build.")
@click.option("--seconds", default=530)
def main(out, only, seconds):
    machine = "{python} -c 'from bench.machine import *; print(describe()); torch.cuda.init()'"
    chosen = {name: stage for name, stage in STAGES.items() if not only or name in ("build", *only)}
    if not shutil.which("nvidia-smi"):
        raise click.ClickException("this check needs an NVIDIA GPU, and nvidia-smi is not here")
    sys.exit(not run_stages({"machine": (30, machine)} | chosen, out, seconds))


if __name__ == "__main__":
    main()
