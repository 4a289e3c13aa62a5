"""The hardware and versions that results were measured on, and peak memory."""

import ctypes
import datetime
import gc
import platform
import re
from importlib import metadata
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

from testbed.workloads import DEVICE

RESULTS = Path(__file__).parent / "results"


def describe():
    names = re.findall(r"(?:model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
        "processor": f"{names[1]}, family {names[0]}" if names else platform.machine(),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("torch", "triton", "openvino")},
    }


def half_precision_rate():
    """The measured FLOP/s of a large fp16 matrix product."""
    square = torch.randn(4096, 4096, dtype=torch.float16, device=DEVICE)
    timer = Timer("square @ square", globals={"square": square})
    return 2 * len(square) ** 3 / timer.blocked_autorange().median


class PeakMemory:
    """From what was in use at creation to the peak since `reset`. On a CPU, resident memory."""

    def __init__(self):
        self.reset()
        self.before = self._peak()

    def reset(self):
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def _peak(self):
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_reserved()  # a graph's pool is reserved, not allocated
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    @property
    def megabytes(self):
        return round((self._peak() - self.before) / 1e6)
