"""Compile what the engine would launch on a given card, with no GPU, and read the machine code."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ncsn_fast.backends.gpu import launches
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.binding import Binding, Buffers
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.program import Operands

CARDS = {
    80: Card("A100", 80, 108, 163 * 1024, 40 * 2**30),
    89: Card("RTX 4090", 89, 128, 99 * 1024, 24 * 2**30),
    90: Card("H100", 90, 132, 227 * 1024, 80 * 2**30),
    100: Card("B200", 100, 148, 227 * 1024, 180 * 2**30),
    120: Card("RTX 5090", 120, 170, 99 * 1024, 32 * 2**30),
}


@contextmanager
def compiling_for(card):
    """Every launch inside compiles instead, and joins the list that this yields."""
    driver = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
    driver.get_current_target.return_value = GPUTarget("cuda", card.capability, 32)
    driver.get_current_device.return_value = card.capability
    driver.get_current_stream.return_value = 0
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    def convolve_on_meta(x, weight, padding, dilation, stride, search):
        return torch.conv2d(x, weight, None, stride, padding, dilation)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(launches, "convolve", convolve_on_meta),
    ):
        yield kernels


def meta_binding(plan, precision="fp16", kind=TritonBackend):
    """The binding of the plan's whole batch, with no memory behind it."""
    device = torch.device("meta")
    backend = kind(device, precision)
    operands = Operands.around(plan, *backend.load(plan), device, exports_float32=False)
    buffers = Buffers(plan, plan.images, backend.dtype, device)
    return Binding(operands, buffers, slice(0, plan.images), backend.on_cuda_kernel(plan))


def all_launches(binding, card, choose):
    return [launch for stage in binding.launches(card, choose) for launch in stage]


def bound_layer(binding, name):
    return next(binding.bound_conv(conv) for conv in binding.plan.convs if conv.name == name)


class MachineCode:
    def __init__(self, cubin):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            dump = partial(subprocess.check_output, text=True, stderr=subprocess.DEVNULL)
            tool = triton.knobs.nvidia.cuobjdump.path
            usage, sass = dump([tool, "-res-usage", file.name]), dump([tool, "-sass", file.name])
        self.registers = int(re.search(r"REG:(\d+)", usage)[1])
        self.spilled_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
        found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)
        self.instructions = {int(address, 16): text for address, text in found}

    def loops(self):
        """Each loop's instructions. A jump back from past the exit only resumes after a wait."""
        last = max(at for at, text in self.instructions.items() if "EXIT" in text)
        jumps = {at: re.search(r"BRA.* 0x([0-9a-f]+)", t) for at, t in self.instructions.items()}
        spans = [(int(jump[1], 16), end) for end, jump in jumps.items() if jump and end < last]
        return [
            [text for at, text in self.instructions.items() if start <= at <= end]
            for start, end in spans
            if start < end
        ]

    def main_loop(self):
        """The shortest loop that holds a tensor-core instruction."""
        with_products = (loop for loop in self.loops() if any("MMA" in t for t in loop))
        return min(with_products, key=len, default=[])

    def epilogue(self):
        """The instructions after the last product."""
        backwards = reversed(self.instructions.values())
        return [t for t in takewhile(lambda t: "MMA" not in t, backwards) if "NOP" not in t]
