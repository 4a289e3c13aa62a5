"""Streams, events, graph capture and the CUDA driver. Work runs at once, or joins a capture."""

import itertools
import threading
import zlib
from contextlib import contextmanager

import torch

STREAM_POOL = 32  # torch lends this many streams in turn
OK, CAPTURE_INVALIDATED = 0, 901


class ThreadState(threading.local):
    def __init__(self):
        self.card, self.streams = 0, {}
        self.has_pool = False  # whether this thread's allocations are reserved for a graph
        self.timing = False  # between a timed event's creation and its wait, replays do no work


current = ThreadState()
handles = itertools.count(1)


class Cards:
    lost = False  # as after an illegal memory access
    waits_are_errors = False
    allocations = 0


def card_index(device):
    """None for any device but a GPU."""
    if device is None or isinstance(device, int):
        return current.card if device is None else device
    device = torch.device(device)
    return card_index(device.index) if device.type == "cuda" else None


def check_context():
    if Cards.lost:
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


class Stream:
    def __init__(self, card):
        self.device, self.cuda_stream = torch.device("cuda", card), next(handles)
        self.recording, self.is_invalid, self.milliseconds = None, False, 0.0
        all_streams[self.cuda_stream] = self

    def submit(self, work, name):
        """`name` decides the time that the work is said to take."""
        check_context()
        if self.recording is None:
            work()
        elif self.is_invalid:
            raise torch.AcceleratorError("CUDA error: a previous error during capture")
        else:
            self.recording.append((work, name))

    def synchronize(self):
        check_context()
        if self.recording is not None:
            self.is_invalid = True
            raise torch.AcceleratorError("CUDA error: not permitted when stream is capturing")
        if Cards.waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")

    def wait_stream(self, other):
        check_context()

    def is_capturing(self):
        return self.recording is not None

    def __enter__(self):
        self.use = on_stream(self)
        self.use.__enter__()

    def __exit__(self, *error):
        self.use.__exit__(*error)

    def record_event(self):
        return Event().record()


all_streams = {}
default_streams = [Stream(card) for card in range(2)]
stream_pools = [itertools.cycle([Stream(card) for _ in range(STREAM_POOL)]) for card in range(2)]


class PooledStream:
    """`torch.cuda.Stream`, which has to be a class because libraries use it in annotations."""

    def __new__(cls, device=None):
        return next(stream_pools[card_index(device)])


def current_stream(device=None):
    card = card_index(device)
    return current.streams.get(card, default_streams[card])


def synchronize(device=None):
    for stream in list(all_streams.values()):
        if stream.device.index == card_index(device):
            stream.synchronize()


class OnCard:
    def __init__(self, device):
        self.card = card_index(device)

    def __enter__(self):
        self.before, current.card = current.card, self.card

    def __exit__(self, *_):
        current.card = self.before


@contextmanager
def on_stream(stream):
    before, current.streams = current.streams, current.streams | {stream.device.index: stream}
    try:
        with OnCard(stream.device):
            yield
    finally:
        current.streams = before


class Event:
    def __init__(self, enable_timing=False):
        self.stream, self.polls = None, 0
        current.timing |= enable_timing

    def record(self):
        stream = current_stream()
        assert self.stream is None or self.stream.device == stream.device, "another card's event"
        self.stream, self.milliseconds = stream, stream.milliseconds
        return self

    def wait(self):
        check_context()

    def query(self):
        """False the first time, as the work of a real card takes a while."""
        check_context()
        self.polls += 1
        return self.polls > 1

    def synchronize(self):
        current.timing = False

    def elapsed_time(self, end):
        return end.milliseconds - self.milliseconds


def replay(recording, stream):
    for work, name in recording:
        stream.milliseconds += 1 + zlib.crc32(name.encode()) % 7
        if not current.timing:
            stream.submit(work, name)


class UsersGraph:
    """`torch.cuda.CUDAGraph`, for the tests of a user's own capture."""

    @contextmanager
    def capturing(self):
        stream = next(stream_pools[current.card])
        stream.recording = self.recording = []
        current.has_pool = True
        try:
            with on_stream(stream):
                yield
        finally:
            stream.recording, current.has_pool = None, False
        assert not stream.is_invalid

    def replay(self):
        replay(self.recording, current_stream())


class Driver:
    """libcuda as `ctypes` shows it: every argument is a ctypes value."""

    def __init__(self):
        self.graphs = {}

    def cuStreamCreate(self, result, flags):
        assert flags.value == 1, "the default stream would wait for a capture on this one"
        result.contents.value = Stream(current.card).cuda_stream
        return OK

    def cuStreamBeginCapture_v2(self, handle, mode):
        stream = all_streams[handle.value]
        assert stream.recording is None
        assert stream not in default_streams
        stream.recording, stream.is_invalid = [], False
        return OK

    def cuStreamEndCapture(self, handle, result):
        stream = all_streams[handle.value]
        recording, stream.recording = stream.recording, None
        if stream.is_invalid:
            return CAPTURE_INVALIDATED
        return self._new_graph(result, (recording, stream.device))

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        return self._new_graph(result, self.graphs[graph.value])

    def _new_graph(self, result, graph):
        result.contents.value = next(handles)
        self.graphs[result.contents.value] = graph
        return OK

    def cuGraphLaunch(self, graph, handle):
        (recording, device), stream = self.graphs[graph.value], all_streams[handle.value]
        assert device.index == stream.device.index == current.card, "another card's graph"
        replay(recording, stream)
        return OK

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]
        return OK

    cuGraphExecDestroy = cuGraphDestroy

    def cuGetErrorString(self, status, result):
        result.contents.value = b"operation failed due to a previous error during capture"
        return OK
