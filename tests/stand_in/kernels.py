"""Each Triton kernel in torch, from its launch's arguments: the interpreter would take hours."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F

from ncsn_fast.backends.definitions import group_means, normalise
from ncsn_fast.backends.fp8 import E4M3, round_inputs
from ncsn_fast.backends.gradient_definitions import slope
from ncsn_fast.backends.interface import ChainState, pad_to
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.compiler.operations import INSTANCE_EPSILON
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.recording.fir import upfirdn2d
from ncsn_kernels import epilogue
from ncsn_kernels.launch import deferred_compilations
from tests.stand_in.streams import current, current_stream
from tests.stand_in.tensors import card_of, tensors_in, unobserved


def run(kernel, *arguments, grid, warmup, **named):
    """Replaces the interpreter's `run`."""
    named |= dict(zip(kernel.arg_names, arguments, strict=False))
    named = {key: getattr(value, "base", value) for key, value in named.items()}  # descriptors
    if {card_of(tensor) for tensor in tensors_in(named)} != {current.card}:
        raise ValueError("Pointer argument cannot be accessed from Triton")

    def work():
        with unobserved():
            globals()[kernel.fn.__name__](grid=grid, **named)

    if not warmup:
        current_stream().submit(work, f"{kernel.fn.__name__} {grid}")


def _planes(feature_map):
    return feature_map.permute(0, 3, 1, 2).float()


def _store(feature_map, planes):
    planes = round_inputs(planes) if feature_map.dtype == E4M3 else planes
    feature_map.permute(0, 3, 1, 2).copy_(planes)


def _normalised(source, statistics, table, labels, REAL_CHANNELS, **_):
    x = _planes(source)
    if table is None:
        return x
    if statistics is None:
        return x * table[:, 0, :, None, None] + table[:, 1, :, None, None]
    assert statistics.isfinite().all() or not x.isfinite().all(), "no one gathered the statistics"
    normalised = normalise(x[:, :REAL_CHANNELS], table[labels], REAL_CHANNELS, INSTANCE_EPSILON)
    return pad_to(normalised, *x.shape[1:])


def _activated(x, activation):
    return make_activation(activation)(x) if activation else x


def _finish(
    y, *, bias, scale, first, second, target, activated, statistics, AFTER, NEXT_ACTIVATION, **_
):
    residuals = (_planes(residual) for residual in (first, second) if residual is not None)
    y = sum(residuals, y + bias[..., None, None]) * (scale or 1)
    y = _activated(y, AFTER) + 0 * y if AFTER else y
    if statistics is not None:
        pixels, mean = y[0, 0].numel(), y.mean((2, 3))
        squares = (y - mean[..., None, None]).square().sum((2, 3))
        statistics.zero_()[:, 0] = torch.stack([torch.full_like(mean, pixels), mean, squares], 1)
    if target is not None:
        _store(target, y)
    if activated is not None:
        _store(activated, _activated(y, NEXT_ACTIVATION))


def conv_kernel(source, appended, weight, scales, dilation, KERNEL, CIRCULAR, **rest):
    source = source if appended is None else torch.cat([source, appended], 3)
    filters = _planes(weight.reshape(len(weight), KERNEL, KERNEL, -1)[..., : source.shape[3]])
    padding = [dilation * ((KERNEL - 1) // 2)] * 4
    x = F.pad(_planes(source), padding, "circular" if CIRCULAR else "constant")
    y = F.conv2d(x, filters, stride=2 - KERNEL % 2, dilation=dilation)
    _finish(y if scales is None else y * scales[:, None, None], **rest)
    if rest["table"] is not None:
        tail = {"source": rest["target"], "target": rest["prepared"]}
        prologue_kernel(ACTIVATION=rest["NEXT_ACTIVATION"], **rest | tail)


def epilogue_kernel(products, **rest):
    _finish(_planes(products), **rest)


def prologue_kernel(target, ACTIVATION, **rest):
    _store(target, _activated(_normalised(**rest), ACTIVATION))


def pool_kernel(target, MAXIMUM, **rest):
    _store(target, (F.max_pool2d if MAXIMUM else F.avg_pool2d)(_normalised(**rest), 5, 1, 2))


def merge_kernel(statistics, merged, **_):
    merged.copy_(statistics[:, :1])  # `_finish` puts the whole image in the first tile


def resize_kernel(source, target, **_):
    size = target.shape[1:3]
    _store(target, F.interpolate(_planes(source), size, mode="bilinear", align_corners=True))


def fir_kernel(source, target, taps, pad, UP, DOWN, **_):
    whole = upfirdn2d(_planes(source), taps, UP, DOWN, (pad, len(taps) + DOWN))
    _store(target, whole[..., : target.shape[1], : target.shape[2]])


def ingest_kernel(x, target, centre, scale, SPLITS, **_):
    x = (x - centre) * scale
    rounded = x.to(target.dtype).float()
    _store(
        target,
        pad_to(torch.cat([rounded, x - rounded][: 1 + SPLITS], 1), target.shape[3], *x.shape[2:]),
    )


def ratios_kernel(**_):
    """The twin of the update finds them."""


def langevin_kernel(output, x, row, seed, indices, known, history, ratios, **_):
    TorchBackend.langevin(ChainState(x, row, seed, indices, known, history, ratios), output)


def affine_kernel(target, statistics, table, labels, REAL_CHANNELS, **_):
    count, mean, squares = statistics[:, 0, :, :REAL_CHANNELS].unbind(1)
    scale = table[labels, 0, :REAL_CHANNELS] * (squares / count + INSTANCE_EPSILON).rsqrt()
    at_mean = normalise(mean[..., None, None], table[labels], REAL_CHANNELS, INSTANCE_EPSILON)
    rows = torch.stack([scale, at_mean.flatten(1) - scale * mean], 1)
    target.copy_(pad_to(rows, target.shape[2]))


def group_affine_kernel(
    target, statistics, appended, table, labels, epsilon, grid, GROUP_CHANNELS, **_
):
    channels = grid[1] * GROUP_CHANNELS
    both = torch.cat([part[:, 0] for part in (statistics, appended) if part is not None], 2)
    count, means, squares = both[..., :channels].unflatten(2, (grid[1], -1)).unbind(1)
    mean = means.mean(2, keepdim=True)
    variance = (squares / count + (means - mean).square()).mean(2, keepdim=True)
    gain, _, shift = table[labels, :, :channels].unflatten(2, (grid[1], -1)).unbind(1)
    scale = gain * (variance + epsilon).rsqrt()
    target[..., :channels] = torch.stack([scale, shift - scale * mean], 1).flatten(2)


def norm_sums_kernel(source, gradient, affine, sums, ACTIVATION, **_):
    x, (scale, shift) = source.float(), affine[:, :, None, None].unbind(1)
    d = gradient * slope(_named(ACTIVATION), x * scale + shift)
    sums.zero_()[:, 0, :2] = torch.stack([d.sum((1, 2)), (d * x).sum((1, 2))], 1)  # a pivot of 0


def norm_coefficients_kernel(
    target,
    sums,
    affine,
    statistics,
    appended,
    table,
    labels,
    epsilon,
    grid,
    BY_CHANNEL,
    OWN_CHANNELS,
    **_,
):
    """By autograd, as the loss is linear in the sums and smooth in the moments."""
    channels = grid[1] * OWN_CHANNELS
    both = torch.cat([part[:, 0] for part in (statistics, appended) if part is not None], 2)
    count, means, squares = both[..., :channels].unbind(1)
    rows, (of_d, of_dx, _) = table[labels, :, :channels], sums[:, 0, :, :channels].unbind(1)
    with torch.enable_grad():
        leaves = [t.clone().requires_grad_() for t in (means, squares / count, rows)]
        (own_means, variances, (gain, mean_gain, shift)) = *leaves[:2], leaves[2].unbind(1)
        groups = channels if BY_CHANNEL else grid[1]
        mean = group_means(own_means, groups)
        scale = gain * (group_means(variances + (own_means - mean) ** 2, groups) + epsilon).rsqrt()
        z = (mean - mean.mean(1, True)) * (mean.var(1, keepdim=True) + INSTANCE_EPSILON).rsqrt()
        loss = scale * (of_dx - mean * of_d) + (shift + BY_CHANNEL * mean_gain * z) * of_d
        of_mean, of_variance, of_rows = torch.autograd.grad(loss.sum(), leaves)
    x_factor = 2 * of_variance / count
    own = torch.stack([x_factor, of_mean / count - x_factor * means], 1)
    target[:, 0, :, :channels] = torch.cat([affine[..., :channels], own, of_rows], 1)


def pointwise_gradient_kernel(
    gradient,
    target,
    source,
    coefficients,
    addends,
    factor,
    ACTIVATION,
    SOURCE_IS_ACTIVATED,
    REAL_CHANNELS,
    **rest,
):
    result = gradient.float()
    if coefficients is not None:
        own = pad_to(coefficients[..., :REAL_CHANNELS], target.shape[3])
        scale, shift, x_factor, offset, *_ = own.split(1, 2)
        result = result * scale * slope(_named(ACTIVATION), source * scale + shift)
        result += x_factor * source + offset
    elif source is not None:
        result = result * slope(_named(ACTIVATION), source.float(), SOURCE_IS_ACTIVATED)
    terms = (rest[f"{name}_factor"] * rest[name].float() for name in ("first", "second")[:addends])
    target.copy_(sum(terms, factor * result))


def largest_tap_kernel(source, taps, **_):
    padded = F.pad(source.float(), [0, 0, 2, 2, 2, 2], value=-torch.inf)
    taps.copy_(padded.unfold(1, 5, 1).unfold(2, 5, 1).flatten(4).argmax(4))


def gather_taps_kernel(gradient, taps, target, **_):
    chosen = F.one_hot(taps.long(), 25) * gradient.float()[..., None]
    columns = chosen.flatten(3).flatten(1, 2).mT
    _store(target, F.fold(columns, target.shape[1:3], 5, padding=2))


def _named(activation):
    return None if activation == "none" else activation


def fused_conv(layer, form):
    """Replaces the launcher of the CUDA kernel."""
    (before, norm, _), convolution, finishing = layer

    def work():
        with unobserved():
            maps = convolution.source, convolution.appended
            x = torch.cat([part.float() for part in maps if part is not None], 3)
            if norm:
                real = x[..., : norm.real_channels].permute(0, 3, 1, 2)
                real.copy_(normalise(real, norm.table[norm.labels], norm.groups, norm.epsilon))
            x = _activated(x, before)
            x = round_inputs(x) if form.fp8 else x.half()
            tile = epilogue.Tile(1, 1, 1, 1)
            arguments = convolution.arguments(tile, False) | finishing.arguments(tile)
            conv_kernel(**arguments | {"source": x, "appended": None, "table": None})

    if deferred_compilations() is None:
        current_stream().submit(work, f"fused_conv {form}")


def hash_kernel(blocks, multipliers, target, WORD_BYTES, **_):
    word = np.dtype(f"i{WORD_BYTES}")
    for block, (address, count) in enumerate(blocks.tolist()):
        words = np.frombuffer(ctypes.string_at(address, count * WORD_BYTES), word)
        target[block] = int(words.astype(np.int64) @ multipliers[:count].numpy())
