"""The few calls to the CUDA driver that capture and replay a graph. Names are those of cuda.h."""

import ctypes
from ctypes import c_char_p, c_int, c_uint, c_ulonglong, c_void_p, pointer
from functools import cache
from typing import Any

import torch

OUT_OF_MEMORY, CAPTURE_INVALIDATED = 2, 901
NON_BLOCKING = 1  # a stream that the default stream does not wait for
RELAXED = 2  # a capture mode that allows any call, in any thread, that leaves its stream alone


class CaptureInvalidated(RuntimeError):
    """Something that cannot be captured happened on the device during a capture."""


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def create_stream() -> int:
    stream = c_void_p()
    _call("cuStreamCreate", pointer(stream), c_uint(NON_BLOCKING))
    return stream.value or 0


def begin_capture(stream: int) -> None:
    _call("cuStreamBeginCapture_v2", c_void_p(stream), c_int(RELAXED))


def end_capture(stream: int) -> c_void_p:
    """End the capture, and return the graph, ready to launch."""
    recorded, executable = c_void_p(), c_void_p()
    _call("cuStreamEndCapture", c_void_p(stream), pointer(recorded))
    try:
        _call("cuGraphInstantiateWithFlags", pointer(executable), recorded, c_ulonglong(0))
    finally:
        library().cuGraphDestroy(recorded)
    return executable


def launch_graph(executable: c_void_p, stream: int) -> None:
    _call("cuGraphLaunch", executable, c_void_p(stream))


def destroy_graph(executable: c_void_p) -> None:
    """Destroy the graph, ignoring errors. The driver lets a running graph finish first."""
    library().cuGraphExecDestroy(executable)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        text = c_char_p()
        library().cuGetErrorString(c_int(status), pointer(text))
        kinds = {OUT_OF_MEMORY: torch.OutOfMemoryError, CAPTURE_INVALIDATED: CaptureInvalidated}
        message = f"{name}: CUDA error {status}: {(text.value or b'unknown').decode()}"
        raise kinds.get(status, RuntimeError)(message)
