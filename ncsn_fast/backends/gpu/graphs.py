"""CUDA graphs, captured through the driver.

`torch.cuda.CUDAGraph` would take over the device's random generator. Before torch 2.13 that makes
`randn` fail in every other thread during a capture, and in all threads after a broken one.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ncsn_fast.backends.gpu import driver
from ncsn_fast.backends.program import Action, run_all

TIMED_COPIES, TIMED_REPLAYS = 4, 5
CAPTURE_ATTEMPTS = 5  # a device-wide `synchronize` in any thread invalidates a capture

# Held by whatever would break another thread's capture, as cuDNN's search does by synchronising.
capture_lock = threading.RLock()


class Lane:
    """A stream that one live graph has to itself, and the memory for cuBLAS on that stream.

    `torch.cuda.Stream()` lends from a pool, so a user's work on it could join a capture. A graph
    also records the address of its stream's cuBLAS workspace. So two graphs must not share a
    stream, and the workspace needs a pool that is never freed, as `torch.compile` may drop it.
    """

    def __init__(self, device: torch.device) -> None:
        torch.cuda.current_stream(device).synchronize()  # makes the context current in this thread
        self.stream = torch.cuda.ExternalStream(driver.create_stream(), device)
        self.pool = torch.cuda.graph_pool_handle()

    def reserve_workspaces(self) -> None:
        """Make cuBLAS and cuBLASLt allocate their workspaces from this lane's pool.

        A product with a bias goes to cuBLASLt, and one without to cuBLAS.
        """
        matrix = torch.zeros(16, 16, dtype=torch.float32, device=self.stream.device)
        with _allocating_from(self.pool, self.stream.device):
            torch.addmm(matrix[0], matrix @ matrix, matrix)


_idle_lanes: defaultdict[torch.device, list[Lane]] = defaultdict(list)


@contextmanager
def _allocating_from(pool: Any, device: torch.device) -> Iterator[None]:
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


class Graph:
    """Replays an action's launches. It holds the action, and so every buffer that they use.

    Call it with its device current.
    """

    def __init__(self, action: Action, device: torch.device) -> None:
        self.action, self.device = action, device
        with capture_lock, torch.cuda.device(device):
            idle = _idle_lanes[device]
            lane = idle.pop() if idle else Lane(device)
            weakref.finalize(self, idle.append, lane)
            stream = lane.stream
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                try:
                    lane.reserve_workspaces()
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
        # What PyTorch allocates during the capture must stay reserved while the graph lives.
        index, pool = self.device.index, torch.cuda.graph_pool_handle()
        with _allocating_from(pool, self.device):
            weakref.finalize(self, torch._C._cuda_releasePool, index, pool).atexit = False
            driver.begin_capture(stream)
            try:
                self.action()
            finally:
                self.executable = driver.end_capture(stream)
                weakref.finalize(self, driver.destroy_graph, self.executable).atexit = False

    def __call__(self) -> None:
        driver.launch_graph(self.executable, torch.cuda.current_stream(self.device).cuda_stream)


def time_launches(launches: list[Action], device: torch.device) -> float:
    """The seconds that the launches take inside a CUDA graph, which is how they will run.

    Timing them from Python would mislead, as a launch there takes longer than a small layer.
    """
    graph = Graph(partial(run_all, launches * TIMED_COPIES), device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
    for event in events:
        graph()
        event.record()
    events[-1].synchronize()
    return (
        float(min(start.elapsed_time(end) for start, end in pairwise(events))) / 1000 / TIMED_COPIES
    )
