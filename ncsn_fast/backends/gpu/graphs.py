"""CUDA graphs."""

import gc
import threading

import torch

from ncsn_fast.backends.interface import Action

_capture_lock = threading.Lock()


class Graph:
    """Replays an action's launches. It holds the action, and so every buffer that they use."""

    def __init__(self, action: Action, device: torch.device) -> None:
        self.action, self.graph = action, torch.cuda.CUDAGraph()
        caller, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        side.wait_stream(caller)
        with _capture_lock, torch.cuda.device(device), torch.cuda.stream(side):
            action()  # compiling and cuDNN's search cannot be captured
            side.synchronize()
            collecting = gc.isenabled()
            gc.disable()  # freeing an old graph in the middle would break the capture
            try:
                self._record()
            finally:
                if collecting:
                    gc.enable()
        caller.wait_stream(side)

    def _record(self) -> None:
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.action()
        finally:
            self.graph.capture_end()

    def __call__(self) -> None:
        self.graph.replay()
