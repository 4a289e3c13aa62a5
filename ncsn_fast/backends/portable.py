"""The `torch` back end: each operation by its definition, on any device."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends import philox
from ncsn_fast.backends.definitions import run_conv, run_prologue
from ncsn_fast.backends.gradient_definitions import (
    max_pool_gradient,
    norm_gradient,
    pointwise_gradient,
)
from ncsn_fast.backends.interface import HISTORY, Backend, ChainState, Packing, Row
from ncsn_fast.backends.program import Action, Operands
from ncsn_fast.compiler.attention import attention
from ncsn_fast.compiler.gradient_operations import (
    MaxPoolGradient,
    NormGradient,
    PixelSums,
    PointwiseGradient,
    WeightGradient,
)
from ncsn_fast.compiler.operations import Attention, Conv, Export, Filter, Ingest, Resize
from ncsn_fast.compiler.plan import Fused, Operation, Plan
from ncsn_fast.recording.fir import upfirdn2d

CHUNK_ELEMENTS = {"cpu": 2**20}  # of the largest feature map; a CPU wants it to stay in the cache
GPU_CHUNK_ELEMENTS = 2**25


class TorchBackend(Backend):
    search = True  # whether cuDNN times its algorithms, which pays only over many steps

    def pack(self, packing: Packing, weight: Tensor) -> Tensor:
        # The noise at the lowest sigma is only 20 fp16 steps of a pixel, so the image stays fp32.
        # Sums of fp8 products, before their scales, would overflow fp16.
        dtype = torch.float32 if packing.reads_image or packing.in_fp8 else self.dtype
        return weight.to(dtype, memory_format=torch.channels_last)

    def bind(
        self, plan: Plan, operands: Operands, parts: list[slice]
    ) -> tuple[list[list[Action]], int]:
        lasting: list[dict[int, Tensor]] = [{} for _ in parts]
        in_fp32 = {*plan.images_ingested, *plan.in_float32}

        def run(stage: Fused, part: slice, kept: dict[int, Tensor]) -> None:
            held = dict(kept)  # a value is freed when the next one takes its buffer's number
            for op in stage:
                result = self._result(op, [held[plan.buffers[v]] for v in op.reads], operands, part)
                if isinstance(op, Export):
                    operands.tensors[op.tensor][part].copy_(result)
                    continue
                assert not isinstance(op, WeightGradient)
                result = result if op.target in in_fp32 else result.to(self.dtype)
                held[plan.buffers[op.target]] = result
                if op.target in plan.lasting:
                    kept[plan.buffers[op.target]] = result

        pairs = list(zip(parts, lasting, strict=True))
        return [[partial(run, stage, *pair) for pair in pairs] for stage in plan.fused_stages], 0

    def _result(self, op: Operation, read: list[Tensor], operands: Operands, part: slice) -> Tensor:
        tensors = operands.tensors
        match op:
            case Export():
                return read[0]
            case Ingest():
                mapped = (tensors[op.tensor][part] - op.centre) * op.scale
                return mapped.contiguous(memory_format=torch.channels_last)
            case Resize():
                return F.interpolate(read[0], op.target[2:], mode="bilinear", align_corners=True)
            case Attention():
                queries, keys, values = read
                return attention(queries, keys, values, op.heads, op.scale)
            case Filter():
                pad = op.pad, op.pad_after
                whole = upfirdn2d(read[0].float(), tensors[op.taps], op.up, op.down, pad)
                return whole[..., : op.target.height, : op.target.width]
            case Conv():
                x = run_prologue(op, _joined(read[: len(op.sources)]), _rows(op, operands, part))
                layer, bias = operands.layers.get(op), operands.bias(op, part)
                return run_conv(op, layer, bias, x, read[len(op.sources) :], search=self.search)
            case NormGradient(conv):
                return norm_gradient(
                    conv, _joined(read[:-1]), _rows(conv, operands, part), read[-1]
                )
            case PointwiseGradient():
                return pointwise_gradient(op, dict(zip(op.reads, read, strict=True)))
            case MaxPoolGradient():
                return max_pool_gradient(*read)
            case PixelSums():
                return read[0].sum((2, 3), keepdim=True, dtype=torch.float32)
        raise NotImplementedError(f"the torch back end has no '{op}'")

    def chunk_size(self, plan: Plan) -> int:
        budget = CHUNK_ELEMENTS.get(self.device.type, GPU_CHUNK_ELEMENTS)
        return max(1, budget // plan.largest_map)

    @staticmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        x, history = state.x, state.history
        row: Any = Row._make(state.row)

        def normal(draw: Tensor) -> Tensor:
            return philox.normal(state.seed, state.indices, draw, x[0].numel()).reshape(x.shape)

        z = normal(row.draw)
        if history is None or state.ratios is None:
            x += row.drift * output + row.noise * z
        else:
            ratios = z.flatten(1).norm(dim=1) / output.flatten(1).norm(dim=1)
            ratios = state.ratios.copy_(ratios.where(row.adapts != 0, 1))
            ratios = ratios.view(-1, *[1] * (x.ndim - 1))
            denoised = (x + row.to_denoised * output).clamp(row.low, row.high)
            images = torch.cat([denoised[:, None], history], 1)
            x.mul_(row.keep).add_(ratios**2 * row.drift * output + ratios * row.noise * z)
            x += (images.movedim(1, -1) * state.row[-1 - HISTORY :]).sum(-1)
            history.copy_(images[:, :HISTORY])
        if not row.carry.is_cpu or row.carry != 0:  # reading it on a GPU would synchronise
            x += row.carry * normal(row.draw - 1)
        if state.known is not None:
            torch.where(state.known.isnan(), x, state.known + row.known_sigma * z, out=x)


def _joined(sources: list[Tensor]) -> Tensor:
    return torch.cat(sources, 1) if len(sources) > 1 else sources[0]


def _rows(conv: Conv, operands: Operands, part: slice) -> Tensor | None:
    """Each image's row of the norm's table, or the one that they share."""
    if conv.norm is None:
        return None
    table, labels = operands.tensors[conv.norm.table], conv.norm.labels
    return table[operands.tensors[labels][part]] if labels else table
