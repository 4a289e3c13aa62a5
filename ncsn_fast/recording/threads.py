"""Runs a function apart from the caller's autocast, inference mode, torch modes and profiler."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def in_new_thread[Result](function: Callable[[], Result], device: torch.device) -> Future[Result]:
    """Run the function in a new thread, wait for it, and return its finished future.

    If `device` is a GPU, the thread makes it current and uses the caller's stream.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> Result:
        if stream is None:
            return function()
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run)
