"""The parts of a fused convolution in plain PyTorch, which is their definition."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends import fp8
from ncsn_fast.backends.program import Layer
from ncsn_fast.compiler.operations import (
    INSTANCE_EPSILON,
    LEAKY_SLOPE,
    POOL_SIZE,
    Conv,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "relu": F.relu,
    "lrelu": partial(F.leaky_relu, negative_slope=LEAKY_SLOPE),
    "swish": F.silu,
}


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
    """Apply GroupNorm or InstanceNorm++ to x [N, C, H, W], in float32.

    `rows` is [N or 1, 3, C or more], from the norm's table: the gain, the mean's gain and the
    shift.
    """
    gain, mean_gain, shift = rows[..., : x.shape[1]].unbind(1)
    x = x.float()
    means = x.mean((2, 3))
    centred = x - group_means(means, groups)[..., None, None]
    scale = gain * torch.rsqrt(group_means(centred.square().mean((2, 3)), groups) + epsilon)
    if groups == x.shape[1] > 1:
        spread, centre = torch.var_mean(means, dim=1, keepdim=True)
        shift = shift + mean_gain * (means - centre) * torch.rsqrt(spread + INSTANCE_EPSILON)
    return torch.addcmul(shift[..., None, None], centred, scale[..., None, None])


def group_means(values: Tensor, groups: int) -> Tensor:
    """For each channel of [N, C], the mean over its group."""
    grouped = values.unflatten(1, (groups, -1))
    return values if grouped.shape[2] == 1 else grouped.mean(2, True).expand_as(grouped).flatten(1)


def run_prologue(conv: Conv, x: Tensor, rows: Tensor | None) -> Tensor:
    """Apply the norm, activation and pool that precede a convolution.

    `rows` holds each image's row of the norm's table.
    """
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
    """Convolve the prologue's result, then apply the bias, residuals, scale and activation.

    `bias` is [N or 1, outputs or more].
    """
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
