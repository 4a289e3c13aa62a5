"""The `cpu` back end: Winograd F(4x4, 3x3) in fp32, in the C++ of csrc/cpu."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.backends.cpu_steps import WINOGRAD_G, Steps, active_points, panel_blocks
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import Backend, ChainState, Packing, pad_to, round_up
from ncsn_fast.backends.program import Action, Operands
from ncsn_fast.compiler.plan import Plan
from ncsn_kernels import _cpu  # type: ignore[attr-defined]

CHUNK_FLOPS_A_THREAD = 160e9  # keeps a stage, and so the wait after Ctrl-C, under a second
MOST_IMAGES_A_THREAD = 32
PACK_COLUMNS = 4096  # so that the float64 product stays in the cache
LINE_FLOATS = 16


def _on_huge_pages(rows: int, columns: int) -> Tensor:
    """Allocate an empty matrix that starts on a cache line.

    It goes through NumPy, which asks for huge pages, unlike torch.
    """
    memory = torch.from_numpy(np.empty(rows * columns + LINE_FLOATS, np.float32))
    start = -(memory.data_ptr() // memory.itemsize) % LINE_FLOATS
    return memory[start : start + rows * columns].view(rows, columns)


class CpuBackend(Backend):
    exports_float32 = True
    has_weight_gradients = True
    isa = _cpu.instruction_sets()[0]

    def pack(self, packing: Packing, weight: Tensor) -> Tensor:
        """Apply Winograd's weight transform, G w G', at only the points that the layer uses."""
        (outputs, inputs, kernel, _), lanes = weight.shape, self.isa.lanes
        taps = pad_to(weight.flatten(2), round_up(outputs, lanes), inputs, kernel**2)
        # [taps, panels, inputs, a panel's outputs]
        panels = taps.unflatten(0, (-1, panel_blocks(outputs, self.isa) * lanes)).permute(
            3, 0, 2, 1
        )
        g = weight.new_ones(1, 1, dtype=torch.float64)
        if points := active_points(kernel, packing):
            g = g.new_tensor(WINOGRAD_G)[points]
            g = (g[:, 1:2] if kernel == 1 else g) / (2 if packing.halve else 1)
        columns, transform = panels.flatten(1), torch.kron(g, g)
        packed = _on_huge_pages(len(transform), columns.shape[1])
        for source, target in zip(
            columns.split(PACK_COLUMNS, 1), packed.split(PACK_COLUMNS, 1), strict=True
        ):
            target.copy_(transform @ source.double())
        return packed

    def bind(
        self, plan: Plan, operands: Operands, parts: list[slice]
    ) -> tuple[list[list[Action]], int]:
        steps = Steps(plan, operands, self.isa)
        stages = [[step for op in ops for step in steps.of(op)] for ops in plan.fused_stages]
        chunk = max(part.stop - part.start for part in parts)
        network = _cpu.Network(self.isa, stages, plan.images, chunk)

        def run(stage: int, part: slice) -> None:
            network.run(stage, part.start, part.stop - part.start, torch.get_num_threads())

        run.operands = operands  # type: ignore[attr-defined]  # the network holds only addresses
        actions: list[list[Action]] = [
            [partial(run, stage, part) for part in parts] for stage in range(len(stages))
        ]
        return actions, network.reserve(torch.get_num_threads())

    def chunk_size(self, plan: Plan) -> int:
        each = min(CHUNK_FLOPS_A_THREAD / plan.longest_stage_flops, MOST_IMAGES_A_THREAD)
        return max(1, int(torch.get_num_threads() * (int(each) or each)))

    @classmethod
    def langevin(cls, state: ChainState, output: Tensor) -> None:
        tensors = output, *vars(state).values()
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        images = state.x.shape[0]
        _cpu.langevin(
            cls.isa, *addresses, images, state.x.numel() // images, torch.get_num_threads()
        )

    @classmethod
    def hash_kernel(cls) -> HashKernel:
        def hash_blocks(
            blocks: Tensor, word_bytes: int, multipliers: Tensor, target: Tensor
        ) -> None:
            source = blocks.data_ptr(), len(blocks), word_bytes
            addresses = multipliers.data_ptr(), target.data_ptr()
            _cpu.hash_blocks(cls.isa, *source, *addresses, torch.get_num_threads())

        return hash_blocks
