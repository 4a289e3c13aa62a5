"""Points torch, Triton and our driver calls at the pretend cards, for the rest of the process."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch._dynamo  # it reads torch.cuda when it is imported
from triton.runtime.interpreter import InterpretedFunction

from ncsn_fast.backends.gpu import driver
from ncsn_fast.recording.recorder import Recorder
from ncsn_kernels import fused_conv
from tests.stand_in import kernels, streams
from tests.stand_in.streams import Cards, current
from tests.stand_in.tensors import DeviceArguments, DeviceOperations, Generator

H100 = SimpleNamespace(
    name="stand-in H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 * 1024,
    total_memory=80 * 2**30,
)


@contextmanager
def modes():
    with DeviceArguments(), DeviceOperations():
        yield


def install():
    """Returns the context in which this thread sees the cards. New threads enter it themselves."""
    _replace_torch_cuda()
    _replace_data_parallel_copies()
    libcuda = streams.Driver()
    driver.library = lambda: libcuda
    InterpretedFunction.run = kernels.run
    fused_conv.fused_conv = kernels.fused_conv
    torch.Generator = Generator
    threading.Thread._bootstrap_inner = modes()(threading.Thread._bootstrap_inner)

    # A torch function runs with its mode off, and a backward pass calls more of them.
    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        with DeviceArguments():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = backward
    # So does an operation that is being recorded, which computes literals on the card.
    record = Recorder.operation

    def operation(*args):
        with DeviceArguments():
            return record(*args)

    Recorder.operation = operation
    start_autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start_autocast(
        self, "cpu", *args, **kwargs
    )
    return modes()


def _replace_torch_cuda():
    def reserve(has_pool):
        return lambda card, pool: setattr(current, "has_pool", has_pool)

    def nothing(*args, **kwargs):
        pass

    both = {
        "is_available": lambda: True,
        "device_count": lambda: len(streams.default_streams),
        "current_stream": streams.current_stream,
        "synchronize": streams.synchronize,
    }
    vars(torch.accelerator).update(
        both,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=lambda: current.card,
        device_index=streams.OnCard,
    )
    vars(torch.cuda).update(
        both,
        _lazy_init=nothing,
        empty_cache=nothing,
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
        current_device=lambda: current.card,
        device=streams.OnCard,
        get_device_properties=lambda device=None: H100,
        get_device_capability=lambda device=None: (H100.major, H100.minor),
        get_device_name=lambda device=None: H100.name,
        is_bf16_supported=lambda including_emulation=True: True,
        Stream=streams.PooledStream,
        ExternalStream=lambda handle, device: streams.all_streams[handle],
        stream=streams.on_stream,
        Event=streams.Event,
        CUDAGraph=streams.UsersGraph,
        graph=streams.UsersGraph.capturing,
        graph_pool_handle=lambda: (0, next(streams.handles)),
        is_current_stream_capturing=lambda: streams.current_stream().is_capturing(),
        memory_stats=lambda: {"allocation.all.allocated": Cards.allocations},
        set_sync_debug_mode=lambda mode: setattr(Cards, "waits_are_errors", mode == "error"),
    )
    vars(torch._C).update(
        _cuda_beginAllocateCurrentThreadToPool=reserve(True),
        _cuda_endAllocateToPool=reserve(False),
        _cuda_releasePool=nothing,
    )


def _replace_data_parallel_copies():
    def broadcast(tensors, cards, *_):
        return [[tensor.detach().cuda(card) for tensor in tensors] for card in cards]

    def scatter(tensor, cards, sizes, dim, streams):
        parts = tensor.chunk(len(cards), dim)
        return tuple(part.cuda(card) for part, card in zip(parts, cards, strict=False))

    def gather(tensors, dim, card):
        return torch.cat([tensor.cuda(card) for tensor in tensors], dim)

    vars(torch.nn.parallel.comm).update(
        broadcast_coalesced=broadcast, scatter=scatter, gather=gather
    )
