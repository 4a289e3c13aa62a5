"""Triton kernels and cuDNN, chosen layer by layer on the device, under a CUDA graph."""

from functools import partial

import torch
from torch import Tensor

from ncsn_fast.backends.gpu.binding import Binding, largest_map
from ncsn_fast.backends.gpu.bound_conv import pack_layer
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.graphs import Graph
from ncsn_fast.backends.gpu.launches import run_all
from ncsn_fast.backends.gpu.tuning import tune
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import Action, Backend, ChainState, Layer
from ncsn_fast.compiler.operations import Conv, Plan
from ncsn_kernels.hash import hash_blocks
from ncsn_kernels.langevin import langevin

CHUNK_ELEMENTS_A_MULTIPROCESSOR = 2**18  # of the largest map: two CIFAR-10 images
MEMORY_SHARE = 1 / 64  # for the largest map; a program and its trials hold about sixteen
MOST_IMAGE_ELEMENTS = 2**30  # offsets within an image are 32-bit, with room for a tile's overhang


class TritonBackend(Backend):
    needs_self_test = True

    def __init__(self, device: torch.device, precision: str) -> None:
        super().__init__(device, precision)
        self.card = Card.of(device)

    def pack(self, conv: Conv, plain: Layer, is_first: bool) -> Layer:
        return pack_layer(conv, plain, self.dtype, split_input=is_first)

    def check_plan(self, plan: Plan) -> None:
        if largest_map(plan) > MOST_IMAGE_ELEMENTS:
            raise ValueError("a feature map of this image would pass the limit of 2^30 values")

    @property
    def binding_class(self) -> type[Binding]:
        return Binding

    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        binding = self.binding_class(plan, self.layers, x, labels, self.dtype)
        launches = binding.launches(output, self.card, tune(binding, output, self.card))
        return partial(run_all, launches), binding.bytes

    def chunk_size(self, plan: Plan) -> int:
        """Whole waves of images, where there are enough."""
        wave = self.card.multiprocessors
        elements = min(
            wave * CHUNK_ELEMENTS_A_MULTIPROCESSOR, self.card.memory_bytes * MEMORY_SHARE / 2
        )
        images = max(1, int(elements // largest_map(plan)))
        return images // wave * wave or images

    @staticmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        langevin(state.x, output, state.known, state.row, state.indices, state.seed)

    @classmethod
    def hash_kernel(cls) -> HashKernel:
        return hash_blocks

    def capture(self, action: Action) -> Action:
        return Graph(action, self.device) if self.device.type == "cuda" else action
