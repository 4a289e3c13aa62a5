"""The `cpu` back end: Winograd F(4x4, 3x3) in fp32, in the C++ of csrc/cpu."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import Backend, ChainState, Packing, pad_to, round_up
from ncsn_fast.backends.program import Action, Operands
from ncsn_fast.compiler.operations import (
    Attention,
    Conv,
    Export,
    Filter,
    Ingest,
    Operation,
    Plan,
    Value,
)
from ncsn_kernels import _cpu  # type: ignore[attr-defined]

# G for the points 0, 1, -1, 2, -2 and infinity.
WINOGRAD_G = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
CHUNK_FLOPS_A_THREAD = 160e9  # keeps a stage, and so the wait after Ctrl-C, under a second
MOST_IMAGES_A_THREAD = 32
PACK_COLUMNS = 4096  # so that the float64 product stays in the cache
LINE_FLOATS = 16
RESIDUALS = "first_residual", "second_residual"


Step = dict[str, Any]  # the fields that csrc/cpu/bindings.cpp reads


def active_points(kernel: int, form: Conv | Packing) -> list[int]:
    """A 1x1 kernel is zero at 0 and infinity. A 2x2 mean cancels -1, and so do doubled pixels.

    A 1x1 kernel with no such mean gains nothing from Winograd, and has no points.
    """
    idle = (0, 5) * (kernel == 1) + (2,) * (form.halve or form.reads_doubled)
    return [p for p in range(len(WINOGRAD_G)) if p not in idle and (kernel == 3 or form.halve)]


def _on_huge_pages(rows: int, columns: int) -> Tensor:
    """NumPy asks for huge pages where torch does not, but does not align to a cache line."""
    memory = torch.from_numpy(np.empty(rows * columns + LINE_FLOATS, np.float32))
    start = -(memory.data_ptr() // memory.itemsize) % LINE_FLOATS
    return memory[start : start + rows * columns].view(rows, columns)


class CpuBackend(Backend):
    exports_float32 = True
    isa = _cpu.instruction_sets()[0]

    def pack(self, packing: Packing, weight: Tensor) -> Tensor:
        (outputs, inputs, kernel, _), lanes = weight.shape, self.isa.lanes
        taps = pad_to(weight.flatten(2), round_up(outputs, lanes), inputs, kernel**2)
        panels = taps.unflatten(0, (-1, self._panel_blocks(outputs) * lanes)).permute(3, 0, 2, 1)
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

    def _panel_blocks(self, outputs: int) -> int:
        blocks = -(-outputs // self.isa.lanes)
        return max(count for count in range(1, self.isa.panel_blocks + 1) if blocks % count == 0)

    def bind(
        self, plan: Plan, operands: Operands, parts: list[slice]
    ) -> tuple[list[list[Action]], int]:
        stages = [[s for op in ops for s in self._steps(op, operands)] for ops in plan.fused_stages]
        buffers: dict[Any, int] = dict(plan.buffers)
        for step in (step for stage in stages for step in stage):
            for name, value in step.items():
                if isinstance(value, Value):
                    buffer = buffers.setdefault(value, len(buffers))
                    step[name] = buffer, value in plan.lasting, *value.shape
        chunk = max(part.stop - part.start for part in parts)
        network = _cpu.Network(self.isa, stages, plan.images, chunk)

        def run(stage: int, part: slice) -> None:
            network.run(stage, part.start, part.stop - part.start, torch.get_num_threads())

        run.operands = operands  # type: ignore[attr-defined]  # the network holds only addresses
        actions: list[list[Action]] = [
            [partial(run, stage, part) for part in parts] for stage in range(len(stages))
        ]
        return actions, network.reserve(torch.get_num_threads())

    def _steps(self, op: Operation, operands: Operands) -> list[Step]:
        if isinstance(op, Conv):
            return self._conv_steps(op, operands)
        step = {"kind": getattr(_cpu.Kind, type(op).__name__.lower()), **vars(op)}
        if isinstance(op, Ingest | Export):
            tensor = operands.tensors[op.tensor]
            step |= {"tensor": tensor.data_ptr(), "strides": tensor.stride()}
        if isinstance(op, Attention):
            step |= dict(zip(("source", *RESIDUALS), op.reads, strict=True))
        if isinstance(op, Filter):
            taps = operands.tensors[op.taps]
            step |= {"taps": taps.data_ptr(), "size": len(taps), "pad": op.pad[0]}
        return [step]

    def _conv_steps(self, conv: Conv, operands: Operands) -> list[Step]:
        reading: Step = dict(zip(("source", "appended"), conv.sources, strict=False))
        if conv.norm:
            table, index = operands.tensors[conv.norm.table], conv.norm.labels
            reading |= conv.norm._asdict() | {"rows": len(table), "columns": table.shape[2]}
            reading["table"] = table.data_ptr()
            reading["labels"] = operands.tensors[index].data_ptr() if index else 0
        steps = []
        if conv.pool:
            pooled = conv.source._replace(number=-1)  # all pools of one shape share a buffer
            steps = [reading | {"kind": getattr(_cpu.Kind, f"{conv.pool}_pool"), "target": pooled}]
            reading = {"source": pooled}
        points, bias = active_points(conv.kernel, conv), operands.tensors[conv.bias]
        step = {
            **vars(conv),
            **dict(zip(RESIDUALS, conv.residuals, strict=False)),
            "kind": _cpu.Kind.conv,
            "before": getattr(_cpu.Activation, conv.before or "none"),
            "after": getattr(_cpu.Activation, conv.after or "none"),
            "weights": operands.layers[conv].weight.data_ptr() if conv.weight else 0,
            "bias": bias.data_ptr(),
            "bias_step": bias.stride(0) * (len(bias) > 1),
            "active": sum(1 << (len(WINOGRAD_G) * row + col) for row in points for col in points),
            "panel_blocks": self._panel_blocks(conv.target.channels),
        }
        return [*steps, step | reading]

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
