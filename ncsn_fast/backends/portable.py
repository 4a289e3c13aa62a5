"""The `torch` back end: the executable definition of each operation, and the portable path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends import fp8, philox
from ncsn_fast.backends.interface import HISTORY, Backend, ChainState, Packing, Row
from ncsn_fast.backends.program import Action, Layer, Operands
from ncsn_fast.compiler.attention import attention
from ncsn_fast.compiler.operations import (
    INSTANCE_EPSILON,
    LEAKY_SLOPE,
    POOL_SIZE,
    Attention,
    Conv,
    Export,
    Filter,
    Fused,
    Ingest,
    Operation,
    Plan,
    Resize,
)
from ncsn_fast.recording.fir import upfirdn2d

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "relu": F.relu,
    "lrelu": partial(F.leaky_relu, negative_slope=LEAKY_SLOPE),
    "swish": F.silu,
}
CHUNK_ELEMENTS = {"cpu": 2**20}  # of the largest feature map; a CPU wants it to stay in the cache
GPU_CHUNK_ELEMENTS = 2**25


def convolve(
    x: Tensor, weight: Tensor, padding: int, dilation: int, stride: int = 1, *, search: bool = False
) -> Tensor:
    """`F.conv2d`, repeatable and never in TF32, whatever torch's global settings are.

    With `search`, cuDNN times its algorithms when it first meets a shape, and keeps the fastest.
    """
    if x.is_cpu and x.dtype == torch.float16:  # most CPUs lack fp16, and torch emulates it slowly
        return convolve(x.float(), weight.float(), padding, dilation, stride).half()
    return torch._convolution(  # type: ignore[no-any-return]
        *(x, weight, None, [stride] * 2, [padding] * 2, [dilation] * 2, False, [0, 0], 1),
        benchmark=search,
        deterministic=True,
        cudnn_enabled=True,
        allow_tf32=False,
    )


def normalise(x: Tensor, rows: Tensor, groups: int, epsilon: float) -> Tensor:
    """x [N, C, H, W] in float32, with rows [N or 1, 3, C or more] of a norm's table."""
    gain, mean_gain, shift = rows[..., : x.shape[1]].unbind(1)
    x = x.float()
    means = x.mean((2, 3))
    centred = x - _group_means(means, groups)[..., None, None]
    scale = gain * torch.rsqrt(_group_means(centred.square().mean((2, 3)), groups) + epsilon)
    if groups == x.shape[1] > 1:
        spread, centre = torch.var_mean(means, dim=1, keepdim=True)
        shift = shift + mean_gain * (means - centre) * torch.rsqrt(spread + INSTANCE_EPSILON)
    return torch.addcmul(shift[..., None, None], centred, scale[..., None, None])


def _group_means(values: Tensor, groups: int) -> Tensor:
    """For each channel of [N, C], the mean over its group."""
    grouped = values.unflatten(1, (groups, -1))
    return values if grouped.shape[2] == 1 else grouped.mean(2, True).expand_as(grouped).flatten(1)


def run_prologue(conv: Conv, x: Tensor, rows: Tensor | None) -> Tensor:
    """`rows` are each image's own of the norm's table."""
    if conv.norm and rows is not None:
        x = normalise(x, rows, conv.norm.groups, conv.norm.epsilon)
    if conv.before:
        x = ACTIVATIONS[conv.before](x)
    if conv.pool:
        pool = F.max_pool2d if conv.pool == "max" else F.avg_pool2d
        x = pool(x, POOL_SIZE, 1, POOL_SIZE // 2)
    return x


def run_conv(
    conv: Conv,
    layer: Layer | None,
    bias: Tensor,
    x: Tensor,
    residuals: list[Tensor],
    *,
    search: bool = False,
) -> Tensor:
    """All that follows the prologue. `bias` is [N or 1, outputs or more]."""
    outputs = conv.target.channels
    y = x.to(torch.float32, copy=True) if layer is None else _products(conv, layer, x, search)
    for term in (bias[:, :outputs, None, None], *residuals):
        y += term
    if conv.scale != 1:
        y *= conv.scale
    if conv.after:
        # 0 * y keeps an overflow to -inf from vanishing into the activation.
        y = torch.add(ACTIVATIONS[conv.after](y), y, alpha=0)
    return y


def _products(conv: Conv, layer: Layer, x: Tensor, search: bool) -> Tensor:
    if layer.scales is not None:
        x = fp8.round_inputs(x)
    x, padding = x.to(layer.weight.dtype), conv.dilation * (conv.kernel // 2)
    if conv.circular:
        x, padding = F.pad(x, [padding] * 4, mode="circular"), 0
    y = convolve(x, layer.weight, padding, conv.dilation, search=search).float()
    if layer.scales is not None:
        y *= layer.scales[: y.shape[1], None, None]
    return F.avg_pool2d(y, 2) if conv.halve else y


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
        in_fp32 = {*plan.images_ingested, *plan.only_exported}

        def run(stage: Fused, part: slice, kept: dict[int, Tensor]) -> None:
            held = dict(kept)  # a value is freed when the next one takes its buffer's number
            for op in stage:
                result = self._result(op, [held[plan.buffers[v]] for v in op.reads], operands, part)
                if isinstance(op, Export):
                    operands.tensors[op.tensor][part].copy_(result)
                    continue
                result = result if op.target in in_fp32 else result.to(self.dtype)
                held[plan.buffers[op.target]] = result
                if op.target in plan.lasting:
                    kept[plan.buffers[op.target]] = result

        pairs = list(zip(parts, lasting, strict=True))
        return [[partial(run, stage, *pair) for pair in pairs] for stage in plan.fused_stages], 0

    def _result(self, op: Operation, read: list[Tensor], operands: Operands, part: slice) -> Tensor:
        tensors = operands.tensors
        if isinstance(op, Export):
            return read[0]
        if isinstance(op, Ingest):
            mapped = (tensors[op.tensor][part] - op.centre) * op.scale
            return mapped.contiguous(memory_format=torch.channels_last)
        if isinstance(op, Resize):
            return F.interpolate(read[0], op.target[2:], mode="bilinear", align_corners=True)
        if isinstance(op, Attention):
            queries, keys, values = read
            return attention(queries, keys, values, op.heads, op.scale)
        if isinstance(op, Filter):
            return upfirdn2d(read[0].float(), tensors[op.taps], op.up, op.down, op.pad)
        sources, residuals = read[: len(op.sources)], read[len(op.sources) :]
        rows = tensors[op.norm.table] if op.norm else None
        if op.norm and op.norm.labels and rows is not None:
            rows = rows[tensors[op.norm.labels][part]]
        x = run_prologue(op, torch.cat(sources, 1) if len(sources) > 1 else sources[0], rows)
        layer, bias = operands.layers.get(op), operands.bias(op, part)
        return run_conv(op, layer, bias, x, residuals, search=self.search)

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
        if not row.carry.is_cpu or row.carry != 0:  # looking would make a GPU wait
            x += row.carry * normal(row.draw - 1)
        if state.known is not None:
            torch.where(state.known.isnan(), x, state.known + row.known_sigma * z, out=x)
