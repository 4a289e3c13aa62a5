"""The `cpu` back end: Winograd F(4x4, 3x3) in fp32, in the C++ of csrc/cpu."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import Action, Backend, ChainState, Layer, pad_to, round_up
from ncsn_fast.compiler.operations import Conv, Plan, Value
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
CHUNK_FLOPS_A_THREAD = 160e9  # keeps a step, and so the wait after Ctrl-C, under a second
MOST_IMAGES_A_THREAD = 32
PACK_COLUMNS = 4096  # so that the float64 product stays in the cache
LINE_FLOATS = 16


def active_points(conv: Conv) -> list[int]:
    """A 1x1 kernel is zero at 0 and infinity, and a sum of two neighbours cancels the point -1."""
    idle = (0, 5) * (conv.kernel == 1) + (2,) * conv.halve
    return [point for point in range(len(WINOGRAD_G)) if point not in idle]


def _on_huge_pages(rows: int, columns: int) -> Tensor:
    """NumPy asks for huge pages where torch does not, but does not align to a cache line."""
    memory = torch.from_numpy(np.empty(rows * columns + LINE_FLOATS, np.float32))
    start = -(memory.data_ptr() // memory.itemsize) % LINE_FLOATS
    return memory[start : start + rows * columns].view(rows, columns)


class CpuBackend(Backend):
    isa = _cpu.instruction_sets()[0]

    def pack(self, conv: Conv, plain: Layer, is_first: bool) -> Layer:
        lanes = self.isa.lanes
        inputs, outputs = conv.source.channels, round_up(conv.target.channels, lanes)
        g = plain.weight.new_tensor(WINOGRAD_G, dtype=torch.float64)[active_points(conv)]
        g = (g[:, 1:2] if conv.kernel == 1 else g) / (2 if conv.halve else 1)
        taps = pad_to(plain.weight.flatten(2), outputs, inputs, conv.kernel**2)
        panels = taps.unflatten(0, (-1, self._panel_blocks(conv) * lanes)).permute(3, 0, 2, 1)
        columns, transform = panels.flatten(1), torch.kron(g, g)
        weight = _on_huge_pages(len(transform), columns.shape[1])
        for source, target in zip(
            columns.split(PACK_COLUMNS, 1), weight.split(PACK_COLUMNS, 1), strict=True
        ):
            target.copy_(transform @ source.double())
        norm = None if plain.norm is None else pad_to(plain.norm, round_up(inputs, lanes))
        return Layer(weight, pad_to(plain.bias, outputs), norm)

    def _panel_blocks(self, conv: Conv) -> int:
        blocks = -(-conv.target.channels // self.isa.lanes)
        return max(count for count in range(1, self.isa.panel_blocks + 1) if blocks % count == 0)

    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        steps: list[dict[str, Any]] = []
        pooled: dict[tuple[int, ...], Value] = {}
        for op in plan.operations:
            if not isinstance(op, Conv):
                steps.append({"kind": _cpu.Kind.resize, "values": [op.source, op.target]})
                continue
            layer, source = self.layers[op.name], op.source
            norm = (
                {}
                if layer.norm is None
                else {"norm": layer.norm.data_ptr(), "norm_levels": len(layer.norm)}
            )
            if op.pool:
                assert not op.activate_input
                assert op.pool == "mean" or not norm
                source = pooled.setdefault(source.shape, source._replace(number=-1 - len(pooled)))
                kind = getattr(_cpu.Kind, f"{op.pool}_pool")
                steps.append({"kind": kind, "values": [op.source, source], **norm})
                norm = {}
            steps.append(self._conv_step(op, source, plan.activation) | norm)
        buffers = plan.buffers | {value: value.number for value in pooled.values()}
        for step in steps:
            step["values"] = [(buffers[value], *value.shape) for value in step["values"]]
        network = _cpu.Network(self.isa, steps, *plan.input_map, len(x))

        def run() -> None:
            network.run(x.data_ptr(), labels.data_ptr(), output.data_ptr(), torch.get_num_threads())

        run.weights = self.layers  # type: ignore[attr-defined]  # the network holds only addresses
        return run, network.reserve(torch.get_num_threads())

    def _conv_step(self, conv: Conv, source: Value, activation: str) -> dict[str, Any]:
        layer, points = self.layers[conv.name], active_points(conv)
        return {
            "kind": _cpu.Kind.conv,
            "values": [source, conv.target, *conv.residuals],
            "before": getattr(_cpu.Activation, activation if conv.activate_input else "none"),
            "after": getattr(_cpu.Activation, activation if conv.activate_output else "none"),
            "weights": layer.weight.data_ptr(),
            "bias": layer.bias.data_ptr(),
            "active": sum(1 << (len(WINOGRAD_G) * row + col) for row in points for col in points),
            "panel_blocks": self._panel_blocks(conv),
            "dilation": conv.dilation,
            "circular": conv.circular,
            "halve": conv.halve,
            "emits_statistics": conv.emits_statistics,
        }

    def chunk_size(self, plan: Plan) -> int:
        each = min(CHUNK_FLOPS_A_THREAD / plan.flops, MOST_IMAGES_A_THREAD)
        return max(1, int(torch.get_num_threads() * (int(each) or each)))

    @classmethod
    def langevin(cls, state: ChainState, output: Tensor) -> None:
        tensors = state.x, output, state.known, state.row, state.indices, state.seed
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
