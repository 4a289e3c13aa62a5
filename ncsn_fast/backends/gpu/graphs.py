"""CUDA graphs, captured through the driver.

`torch.cuda.CUDAGraph` would take over the device's random generator. Before torch 2.13 that makes
`randn` fail in every other thread during a capture, and in all threads after a broken one.
"""

import threading
import weakref
from functools import cache, partial
from itertools import pairwise

import torch

from ncsn_fast.backends.gpu import driver
from ncsn_fast.backends.program import Action, run_all

TIMED_COPIES, TIMED_REPLAYS = 4, 5
CAPTURE_ATTEMPTS = 5  # a device-wide `synchronize` in any thread invalidates a capture

# Held by whatever would break another thread's capture, as cuDNN's search does by synchronising.
capture_lock = threading.RLock()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` lends from a pool, so a user's work on it could join a capture."""
    torch.cuda.current_stream(device).synchronize()  # makes the context current in this thread
    return torch.cuda.ExternalStream(driver.create_stream(), device)


class Graph:
    """Replays an action's launches. It holds the action, and so every buffer that they use.

    Call it with its device current.
    """

    def __init__(self, action: Action, device: torch.device) -> None:
        self.action, self.device = action, device
        with capture_lock, torch.cuda.device(device):
            stream = _capture_stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                try:
                    action()  # loading kernels and cuDNN's search cannot be captured
                finally:
                    stream.synchronize()  # after a failure too, before the buffers are freed
                for attempts_left in reversed(range(CAPTURE_ATTEMPTS)):
                    try:
                        self._record(stream.cuda_stream)
                        break
                    except driver.CaptureInvalidated as error:
                        if not attempts_left:
                            raise error from error.__context__  # the launch that failed

    def _record(self, stream: int) -> None:
        # What cuDNN allocates during the capture must stay reserved for as long as the graph lives.
        index, pool = self.device.index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, index, pool).atexit = False
        try:
            driver.begin_capture(stream)
            try:
                self.action()
            finally:
                self.executable = driver.end_capture(stream)
                weakref.finalize(self, driver.destroy_graph, self.executable).atexit = False
        finally:
            torch._C._cuda_endAllocateToPool(index, pool)

    def __call__(self) -> None:
        driver.launch_graph(self.executable, torch.cuda.current_stream(self.device).cuda_stream)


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
