"""Triton kernels and cuDNN, chosen layer by layer on the device, under a CUDA graph."""

import warnings
from functools import cached_property

from torch import Tensor

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.failures import whole_error
from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.gpu.binding import Binding, Buffers
from ncsn_fast.backends.gpu.bound_conv import pack_weight
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.driver import CaptureInvalidated
from ncsn_fast.backends.gpu.graphs import Graph
from ncsn_fast.backends.gpu.tuning import tune
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import Backend, ChainState, Packing
from ncsn_fast.backends.program import Action, Operands
from ncsn_fast.compiler.operations import Conv
from ncsn_fast.compiler.plan import Plan
from ncsn_kernels.hash import hash_blocks
from ncsn_kernels.langevin import langevin

CHUNK_ELEMENTS_A_MULTIPROCESSOR = 2**18  # of the largest map: two CIFAR-10 images
MEMORY_SHARE = 1 / 64  # for the largest map; a program and its trials hold about sixteen
MOST_IMAGE_ELEMENTS = 2**30  # offsets within an image are 32-bit, with room for a tile's overhang


class TritonBackend(Backend):
    needs_self_test = True

    @cached_property
    def card(self) -> Card:
        return Card.of(self.device)

    def pack(self, packing: Packing, weight: Tensor) -> Tensor:
        dtype = E4M3 if packing.in_fp8 else self.dtype
        return pack_weight(weight, dtype, packing.halve, packing.reads_image)

    def check_plan(self, plan: Plan) -> None:
        if plan.largest_map > MOST_IMAGE_ELEMENTS:
            raise ValueError("a feature map of this image would pass the limit of 2^30 values")

    def on_cuda_kernel(self, plan: Plan) -> set[Conv]:
        return set()

    def bind(
        self, plan: Plan, operands: Operands, parts: list[slice]
    ) -> tuple[list[list[Action]], int]:
        chunk = max(part.stop - part.start for part in parts)
        buffers = Buffers(plan, chunk, self.dtype, self.device)
        stages: list[list[Action]] = [[] for _ in plan.fused_stages]
        for part in parts:
            binding = Binding(operands, buffers, part, self.on_cuda_kernel(plan))
            launches = binding.launches(self.card, tune(binding, self.card))
            for stage, own in zip(stages, launches, strict=True):
                stage += own
        return stages, buffers.bytes

    def chunk_size(self, plan: Plan) -> int:
        """As many images as the budget allows, rounded down to whole waves if there are enough.

        A wave is one image for each multiprocessor.
        """
        wave = self.card.multiprocessors
        elements = min(
            wave * CHUNK_ELEMENTS_A_MULTIPROCESSOR, self.card.memory_bytes * MEMORY_SHARE / 2
        )
        images = max(1, int(elements // plan.largest_map))
        return images // wave * wave or images

    @staticmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        langevin(output, **vars(state))

    @classmethod
    def hash_kernel(cls) -> HashKernel:
        return hash_blocks

    def capture(self, action: Action) -> Action:
        """Capture the action as a CUDA graph, or warn and return it unchanged if that fails.

        It fails if an operation in PyTorch waits for the device, which a graph cannot record.
        """
        try:
            return Graph(action, self.device) if self.device.type == "cuda" else action
        except CaptureInvalidated as error:
            message = f"ncsn_fast runs without a CUDA graph, which is slower: {whole_error(error)}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return action
