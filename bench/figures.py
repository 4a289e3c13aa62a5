"""What a measuring process of the GPU check uses: its turn on the GPU, its deadline, its output."""

import json
import math
import os
import time
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

CACHES = Path(__file__).parents[1] / "build" / "gpu-check"
DEADLINE_VARIABLE = "NCSN_FAST_BENCH_DEADLINE"
MARK = "FIGURE "
STEP_UNIT = "us an image-evaluation"
ERROR_UNIT = "relative L2 error against fp32"

# Processes import, build and compile side by side, and hold this lock to use the GPU.
gpu_turn = FileLock(CACHES / "turn.lock")


@contextmanager
def turn_after_compiling(first_call):
    """Holds the turn, but not while `torch.compile` works on the host in `first_call`, if given."""
    import torch._dynamo

    try:
        if first_call:
            torch._dynamo.on_compile_end(lambda _: gpu_turn.acquire())
            first_call()
        gpu_turn.acquire()
        yield
    finally:
        gpu_turn.release(force=True)


def seconds_left():
    return float(os.environ.get(DEADLINE_VARIABLE, math.inf)) - time.time()


def report(name, value, unit):
    """Print a figure at once, so that it survives an interrupt of the process."""
    figure = {"name": name, "value": float(f"{value:.4g}"), "unit": unit}
    print(MARK + json.dumps(figure), flush=True)


def figures_in(log):
    return [json.loads(line[len(MARK) :]) for line in log.splitlines() if line.startswith(MARK)]


def with_ratios(figures):
    """The figures, then how many times as fast as the fastest peer each of our set-ups is.

    A step's unit also says what was timed, so only figures with the same unit are compared.
    """
    steps = [figure for figure in figures if figure["unit"].startswith(STEP_UNIT)]
    peers = [figure for figure in steps if not figure["name"].startswith("ours")]
    best = {peer["unit"]: peer for peer in sorted(peers, key=lambda peer: -peer["value"])}
    return figures + [
        {
            "name": ours["name"],
            "value": round(peer["value"] / ours["value"], 2),
            "unit": f"times as fast as {peer['name']}",
        }
        for ours in steps
        if ours not in peers and (peer := best.get(ours["unit"]))
    ]
