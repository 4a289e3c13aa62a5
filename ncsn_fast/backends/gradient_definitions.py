"""The operations of a backward pass in plain PyTorch, which is their definition."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends.definitions import group_means
from ncsn_fast.compiler.gradient_operations import PointwiseGradient
from ncsn_fast.compiler.operations import INSTANCE_EPSILON, LEAKY_SLOPE, POOL_SIZE, Conv, Value


def slope(activation: str | None, x: Tensor, is_output: bool = False) -> Tensor:
    """The activation's derivative at x. With `is_output`, x is its output and not its input."""
    if activation == "swish":
        return x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    if activation == "elu":
        return torch.where(x > 0, 1, x + 1 if is_output else x.exp())
    return torch.ones_like(x).where(x > 0, {"relu": 0, "lrelu": LEAKY_SLOPE, None: 1}[activation])


def norm_gradient(conv: Conv, x: Tensor, rows: Tensor | None, gradient: Tensor) -> Tensor:
    """Compute the `NORM_COEFFICIENTS` of a norm's backward pass, as float32 [N, C, 1, 7]."""
    assert conv.norm
    assert rows is not None
    (_, channels, height, width), groups, x = x.shape, conv.norm.groups, x.float()
    gain, mean_gain, shift = rows[..., :channels].unbind(1)
    mean = group_means(x.mean((2, 3)), groups)
    centred = x - mean[..., None, None]
    inverse = torch.rsqrt(group_means(centred.square().mean((2, 3)), groups) + conv.norm.epsilon)
    # InstanceNorm++ adds z, each channel's mean standardised over the channels.
    offsets, others = mean - mean.mean(1, True), max(channels - 1, 1)
    inverse_spread = torch.rsqrt(offsets.square().sum(1, True) / others + INSTANCE_EPSILON)
    z, scale = offsets * inverse_spread, gain * inverse
    shift = shift + mean_gain * z - scale * mean

    # d is the gradient of the norm's output, and each `of_y` is the gradient of y.
    d = gradient * slope(conv.before, x * scale[..., None, None] + shift[..., None, None])
    of_shift, of_gain = d.sum((2, 3)), inverse * (d * centred).sum((2, 3))
    of_z = mean_gain * of_shift
    of_mean = inverse_spread * (of_z - of_z.mean(1, True) - z * (of_z * z).sum(1, True) / others)
    x_factor = -(inverse**2) * group_means(gain * of_gain, groups) / (height * width)
    offset = (of_mean - inverse * group_means(gain * of_shift, groups)) / (height * width)
    columns = scale, shift, x_factor, offset - x_factor * mean, of_gain, z * of_shift, of_shift
    return torch.stack(columns, 2)[:, :, None]


def pointwise_gradient(op: PointwiseGradient, maps: dict[Value, Tensor]) -> Tensor:
    own = slice(op.first_channel, op.first_channel + op.target.channels)
    result = maps[op.gradient.value][:, own].float()
    if op.source and op.coefficients:
        x, (scale, shift, x_factor, offset, *_) = (
            maps[op.source],
            maps[op.coefficients][:, own].split(1, 3),
        )
        result = scale * result * slope(op.activation, x * scale + shift) + (x_factor * x + offset)
    elif op.source:
        result = result * slope(op.activation, maps[op.source].float(), op.source_is_activated)
    terms = (factor * maps[value].float() for value, factor in op.addends)
    return sum(terms, op.gradient.factor * result)


def max_pool_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    window = [POOL_SIZE] * 2, [1, 1], [POOL_SIZE // 2] * 2, [1, 1]
    _, places = F.max_pool2d_with_indices(x.float(), *window)
    backward = torch.ops.aten.max_pool2d_with_indices_backward
    return backward(gradient.float(), x.float(), *window, False, places)  # type: ignore[no-any-return]
