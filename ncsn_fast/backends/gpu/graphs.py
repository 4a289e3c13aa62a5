"""CUDA graphs."""

import gc
import threading
from functools import cache, partial
from itertools import pairwise

import torch

from ncsn_fast.backends.gpu.launches import run_all
from ncsn_fast.backends.interface import Action

TIMED_COPIES, TIMED_REPLAYS = 4, 5

# Held by whatever would break another thread's capture, as cuDNN's search does by synchronising.
capture_lock = threading.RLock()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graph:
    """Replays an action's launches. It holds the action, and so every buffer that they use."""

    def __init__(self, action: Action, device: torch.device) -> None:
        self.action, self.graph = action, torch.cuda.CUDAGraph()
        caller, side = torch.cuda.current_stream(device), _side_stream(device)
        with capture_lock, torch.cuda.device(device), torch.cuda.stream(side):
            side.wait_stream(caller)
            action()  # compiling and cuDNN's search cannot be captured
            side.synchronize()
            collecting = gc.isenabled()
            gc.disable()  # freeing an old graph in the middle would break the capture
            try:
                self._record()
            finally:
                if collecting:
                    gc.enable()

    def _record(self) -> None:
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.action()
        finally:
            self.graph.capture_end()

    def __call__(self) -> None:
        self.graph.replay()


def time_launches(launches: list[Action], device: torch.device) -> float:
    """Seconds inside a graph, as they will run: a launch from Python outlasts a small layer."""
    graph = Graph(partial(run_all, launches * TIMED_COPIES), device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
    for event in events:
        graph()
        event.record()
    events[-1].synchronize()
    return (
        float(min(start.elapsed_time(end) for start, end in pairwise(events))) / 1000 / TIMED_COPIES
    )
