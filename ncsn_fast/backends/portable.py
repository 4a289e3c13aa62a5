"""The `torch` back end: the executable definition of each operation, and the portable path."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends import fp8, philox
from ncsn_fast.backends.interface import Action, Backend, ChainState, Layer
from ncsn_fast.compiler.operations import POOL_SIZE, Conv, Plan, Resize
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.norm import instance_norm_plus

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


def run_prologue(conv: Conv, layer: Layer, activation: str, x: Tensor, labels: Tensor) -> Tensor:
    if layer.norm is not None:
        x = instance_norm_plus(x, layer.norm[labels] if len(layer.norm) > 1 else layer.norm)
    if conv.activate_input:
        x = make_activation(activation)(x)
    if conv.pool:
        pool = F.max_pool2d if conv.pool == "max" else F.avg_pool2d
        x = pool(x, POOL_SIZE, 1, POOL_SIZE // 2)
    return x


def run_conv(
    conv: Conv,
    layer: Layer,
    activation: str,
    x: Tensor,
    residuals: list[Tensor],
    *,
    search: bool = False,
) -> Tensor:
    """All that follows the prologue."""
    if layer.scales is not None:
        x = fp8.round_inputs(x)
    x, padding = x.to(layer.weight.dtype), conv.dilation * (conv.kernel // 2)
    if conv.circular:
        x, padding = F.pad(x, [padding] * 4, mode="circular"), 0
    y = convolve(x, layer.weight, padding, conv.dilation, search=search).float()
    if layer.scales is not None:
        y *= layer.scales[:, None, None]
    if conv.halve:
        y = F.avg_pool2d(y, 2)
    for term in (layer.bias[:, None, None], *residuals):
        y += term
    if conv.activate_output:
        # 0 * y keeps an overflow to -inf from vanishing into the activation.
        y = torch.add(make_activation(activation)(y), y, alpha=0)
    return y


def run_resize(resize: Resize, x: Tensor) -> Tensor:
    return F.interpolate(x, resize.target[2:], mode="bilinear", align_corners=True)


class TorchBackend(Backend):
    search = True  # whether cuDNN times its algorithms, which pays only over many steps

    def pack(self, conv: Conv, plain: Layer, is_first: bool) -> Layer:
        # The noise at the lowest sigma is only 20 fp16 steps of a pixel, so the input stays fp32.
        # Sums of fp8 products, before their scales, would overflow fp16.
        dtype = torch.float32 if is_first or plain.scales is not None else self.dtype
        weight = plain.weight.to(dtype, memory_format=torch.channels_last)
        return replace(plain, weight=weight)

    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        def run() -> None:
            image = plan.input_map(x)
            at = plan.buffers  # a value is freed when the next one takes its buffer's number
            held = {at[plan.input]: image.contiguous(memory_format=torch.channels_last)}
            for op in plan.operations:
                source = held[at[op.source]]
                if isinstance(op, Resize):
                    held[at[op.target]] = run_resize(op, source)
                    continue
                layer = self.layers[op.name]
                prepared = run_prologue(op, layer, plan.activation, source, labels)
                residuals = [held[at[residual]] for residual in op.residuals]
                result = run_conv(
                    op, layer, plan.activation, prepared, residuals, search=self.search
                )
                held[at[op.target]] = result.to(self.dtype)
            output.copy_(held[at[plan.output]])

        return run, 0

    def chunk_size(self, plan: Plan) -> int:
        budget = CHUNK_ELEMENTS.get(self.device.type, GPU_CHUNK_ELEMENTS)
        return max(1, budget // max(value.channels * value.pixels for value in plan.values))

    @staticmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        x, (_, draw, drift, noise, carry, known_sigma) = state.x, state.row

        def normal(draw: Tensor) -> Tensor:
            return philox.normal(state.seed, state.indices, draw, x[0].numel()).reshape(x.shape)

        z = normal(draw)
        x += drift * output + noise * z
        if not carry.is_cpu or carry != 0:  # looking would make a GPU wait
            x += carry * normal(draw - 1)
        if state.known is not None:
            torch.where(state.known.isnan(), x, state.known + known_sigma * z, out=x)
