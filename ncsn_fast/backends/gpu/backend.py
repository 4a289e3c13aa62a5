"""Triton kernels and cuDNN, chosen layer by layer on the device, under a CUDA graph."""

from functools import partial

import torch
from torch import Tensor

from ncsn_fast.backends.gpu.binding import Binding, largest_map
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.graphs import Graph
from ncsn_fast.backends.gpu.launches import run_all
from ncsn_fast.backends.gpu.site import pack_layer
from ncsn_fast.backends.gpu.tuning import best_candidate
from ncsn_fast.backends.interface import Action, Backend, ChainState, Layer
from ncsn_fast.plan.operations import Conv, Plan
from ncsn_kernels.langevin import langevin

CHUNK_ELEMENTS_A_MULTIPROCESSOR = 2**18  # of the largest map: two CIFAR-10 images
MEMORY_SHARE = 1 / 64  # for the largest map; a program and its trials hold about sixteen


class TritonBackend(Backend):
    def __init__(self, device: torch.device, precision: str) -> None:
        super().__init__(device, precision)
        self.card = Card.of(device)

    def pack(self, conv: Conv, plain: Layer, is_first: bool) -> Layer:
        return pack_layer(conv, plain, self.dtype, split_input=is_first)

    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        return self.bind_with(Binding, plan, x, labels, output)

    def bind_with(
        self, kind: type[Binding], plan: Plan, x: Tensor, labels: Tensor, output: Tensor
    ) -> tuple[Action, int]:
        binding = kind(plan, self.layers, x, labels, self.dtype)
        return partial(run_all, binding.launches(output, self.card, best_candidate)), binding.bytes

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

    def capture(self, action: Action) -> Action:
        return Graph(action, self.device) if self.device.type == "cuda" else action
