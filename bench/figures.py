"""What a measuring process of the GPU check uses: its turn on the GPU, its deadline, its output."""

import json
import math
import os
import time
from pathlib import Path

from filelock import FileLock

CACHES = Path(__file__).parents[1] / "build" / "gpu-check"
DEADLINE_VARIABLE = "NCSN_FAST_BENCH_DEADLINE"
MARK = "FIGURE "
STEP_UNIT = "us an image-evaluation"

# Processes import, build and compile side by side, and hold this lock to use the GPU.
gpu_turn = FileLock(CACHES / "turn.lock")


def seconds_left():
    return float(os.environ.get(DEADLINE_VARIABLE, math.inf)) - time.time()


def report(name, value, unit):
    """Print a figure at once, so that it survives an interrupt of the process."""
    figure = {"name": name, "value": float(f"{value:.4g}"), "unit": unit}
    print(MARK + json.dumps(figure), flush=True)


def figures_in(log):
    return [json.loads(line[len(MARK) :]) for line in log.splitlines() if line.startswith(MARK)]


def with_ratios(figures):
    """The figures, then how many times as fast as the fastest peer each of our set-ups is."""
    steps = [figure for figure in figures if figure["unit"] == STEP_UNIT]
    peers = [figure for figure in steps if not figure["name"].startswith("ours")]
    best = min(peers, key=lambda figure: figure["value"], default=None)
    return figures + [
        {
            "name": ours["name"],
            "value": round(best["value"] / ours["value"], 2),
            "unit": f"times as fast as {best['name']}",
        }
        for ours in steps
        if best and ours not in peers
    ]
