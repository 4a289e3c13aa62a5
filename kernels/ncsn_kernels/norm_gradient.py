"""A norm's backward pass: sums over spans of pixels, and from those each channel's coefficients.

ncsn_fast/compiler/gradient_operations.py defines the coefficients. The sums are float32
[image, span, 3, channel]: of d, which is the gradient of the norm's output; of d * (x - pivot); and
the pivot itself, which is the image's first pixel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.activation import slope
from ncsn_kernels.launch import launch
from ncsn_kernels.prologue import Norm
from ncsn_kernels.statistics import EPSILON, concatenated_moments, row_of

BLOCK_ELEMENTS = 4096
MOST_SPANS = 128
BLOCK_SPANS = tl.constexpr(8)
COEFFICIENTS = tl.constexpr(7)


@triton.jit(do_not_specialize=["pixels", "spans"])
def norm_sums_kernel(
    source: tl.tensor,
    gradient: tl.tensor,
    affine: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    spans: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    ALL_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Compute the sums over one span of one image's pixels.

    `source` is one of the concatenated maps. `gradient`, `affine` and `sums` have all of the
    channels.
    """
    program, span = tl.program_id(0).to(tl.int64), tl.cdiv(pixels, spans)
    image, first = program // spans, tl.program_id(0) % spans * span
    end, channels = tl.minimum(first + span, pixels), tl.arange(0, BLOCK_CHANNELS)[None, :]
    has_channel = channels < CHANNELS
    scale = tl.load(affine + image * (2 * ALL_CHANNELS) + channels, mask=has_channel, other=0.0)
    shift = tl.load(affine + (2 * image + 1) * ALL_CHANNELS + channels, mask=has_channel, other=0.0)
    source += image * pixels * CHANNELS
    gradient += image * pixels * ALL_CHANNELS
    pivot = tl.load(source + channels, mask=has_channel, other=0.0).to(tl.float32)
    plain = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
    weighted = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
    while first < end:
        pixel = first + tl.arange(0, BLOCK_PIXELS)[:, None]
        exists = (pixel < end) & has_channel
        x = tl.load(source + (pixel * CHANNELS + channels), mask=exists, other=0.0).to(tl.float32)
        g = tl.load(gradient + (pixel * ALL_CHANNELS + channels), mask=exists, other=0.0)
        d = g.to(tl.float32) * slope(x * scale + shift, ACTIVATION, False)
        plain += d
        weighted += d * (x - pivot)
        first += BLOCK_PIXELS
    own = sums + program * (3 * ALL_CHANNELS) + channels
    tl.store(own, tl.sum(plain, 0)[None, :], mask=has_channel)
    tl.store(own + ALL_CHANNELS, tl.sum(weighted, 0)[None, :], mask=has_channel)
    tl.store(own + 2 * ALL_CHANNELS, pivot, mask=has_channel)


@triton.jit(do_not_specialize=["spans", "tiles", "appended_tiles", "levels"])
def norm_coefficients_kernel(
    target: tl.tensor,
    sums: tl.tensor,
    spans: tl.tensor,
    affine: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    appended: tl.tensor,
    appended_tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    labels: tl.tensor,
    epsilon: tl.tensor,
    BY_CHANNEL: tl.constexpr,
    FIRST_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OWN_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Reduce the spans' sums to the coefficients of one image.

    A program takes one group, or for InstanceNorm++ (`BY_CHANNEL`) all of the channels. Each `of_y`
    is the gradient of y.
    """
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHANNELS)
    real = lanes < OWN_CHANNELS
    channels = tl.where(real, tl.program_id(1) * OWN_CHANNELS + lanes, CHANNELS)
    count, mean, squares = concatenated_moments(
        statistics, tiles, appended, appended_tiles, image, channels, FIRST_CHANNELS, CHANNELS
    )
    pixels = tl.max(count)
    if BY_CHANNEL:
        inverse = tl.rsqrt(squares / pixels + epsilon)
    else:
        centre = tl.sum(mean) / OWN_CHANNELS
        variance = tl.sum(squares + count * (mean - centre) * (mean - centre)) / tl.sum(count)
        mean, inverse = (
            tl.where(real, centre, 0.0),
            tl.where(real, tl.rsqrt(variance + epsilon), 0.0),
        )

    own = sums + image * spans * (3 * CHANNELS)
    of_shift = tl.zeros([BLOCK_CHANNELS], tl.float32)
    weighted = tl.zeros([BLOCK_CHANNELS], tl.float32)
    first = 0
    while first < spans:
        span = first + tl.arange(0, BLOCK_SPANS)[:, None]
        at, exists = own + span * (3 * CHANNELS) + channels[None, :], (span < spans) & real[None, :]
        of_shift += tl.sum(tl.load(at, mask=exists, other=0.0), 0)
        weighted += tl.sum(tl.load(at + CHANNELS, mask=exists, other=0.0), 0)
        first += BLOCK_SPANS
    pivot = tl.load(own + 2 * CHANNELS + channels, mask=real, other=0.0)
    of_gain = inverse * (weighted + (pivot - mean) * of_shift)

    rows = table + row_of(labels, image, levels) * (3 * CHANNELS) + channels
    gain = tl.load(rows, mask=real, other=0.0)
    if BY_CHANNEL:
        offsets = tl.where(real, mean - tl.sum(mean) / OWN_CHANNELS, 0.0)
        inverse_spread = tl.rsqrt(tl.sum(offsets * offsets) / (OWN_CHANNELS - 1) + EPSILON)
        z = offsets * inverse_spread
        of_z = tl.load(rows + CHANNELS, mask=real, other=0.0) * of_shift
        of_mean = of_z - tl.sum(of_z) / OWN_CHANNELS - z * tl.sum(of_z * z) / (OWN_CHANNELS - 1)
        x_factor = -inverse * inverse * gain * of_gain / pixels
        offset = (inverse_spread * of_mean - inverse * gain * of_shift) / pixels
    else:
        z = tl.zeros([BLOCK_CHANNELS], tl.float32)
        x_factor = -inverse * inverse * tl.sum(gain * of_gain) / (OWN_CHANNELS * pixels)
        offset = -inverse * tl.sum(gain * of_shift) / (OWN_CHANNELS * pixels)

    out, forward = (
        target + image * (COEFFICIENTS * CHANNELS) + channels,
        affine + image * (2 * CHANNELS) + channels,
    )
    tl.store(out, tl.load(forward, mask=real, other=0.0), mask=real)
    tl.store(out + CHANNELS, tl.load(forward + CHANNELS, mask=real, other=0.0), mask=real)
    tl.store(out + 2 * CHANNELS, x_factor, mask=real)
    tl.store(out + 3 * CHANNELS, offset - x_factor * mean, mask=real)
    tl.store(out + 4 * CHANNELS, of_gain, mask=real)
    tl.store(out + 5 * CHANNELS, z * of_shift, mask=real)
    tl.store(out + 6 * CHANNELS, of_shift, mask=real)


def new_sums(gradient: Tensor) -> Tensor:
    """Allocate the sums for a gradient [N, H, W, C]."""
    images, height, width, channels = gradient.shape
    pixels = height * width
    span = max(triton.cdiv(pixels, MOST_SPANS), triton.cdiv(2 * BLOCK_ELEMENTS, channels))
    return gradient.new_empty(images, triton.cdiv(pixels, span), 3, channels, dtype=torch.float32)


def norm_sums(
    source: Tensor, gradient: Tensor, affine: Tensor, sums: Tensor, activation: str | None
) -> None:
    """Fill `sums` for one source. The other tensors may be slices of wider ones' channels."""
    (images, height, width, channels), spans = source.shape, sums.shape[1]
    block_channels = triton.next_power_of_2(channels)
    launch(
        norm_sums_kernel,
        (images * spans,),
        *(source, gradient, affine, sums, height * width, spans),
        ACTIVATION=activation or "none",
        CHANNELS=channels,
        ALL_CHANNELS=affine.stride(1),
        BLOCK_CHANNELS=block_channels,
        BLOCK_PIXELS=max(1, BLOCK_ELEMENTS // block_channels),
        num_warps=8,
    )


def norm_coefficients(
    norm: Norm,
    by_channel: bool,
    statistics: list[Tensor],
    affine: Tensor,
    sums: Tensor,
    target: Tensor,
) -> None:
    """Write each channel's coefficients to `target`, from the sums and the forward statistics.

    `by_channel` is true for InstanceNorm++. The target's padding is left as it is.
    """
    first, appended, *_ = *statistics, None
    programs = 1 if by_channel else norm.groups  # for each image
    size = norm.real_channels // programs
    launch(
        norm_coefficients_kernel,
        (len(target), programs),
        *(target, sums, sums.shape[1], affine),
        *(first, first.shape[1], appended, 0 if appended is None else appended.shape[1]),
        *(norm.table, len(norm.table), norm.labels, float(norm.epsilon)),
        BY_CHANNEL=by_channel,
        FIRST_CHANNELS=first.shape[3],
        CHANNELS=target.shape[3],
        OWN_CHANNELS=size,
        BLOCK_CHANNELS=triton.next_power_of_2(size),
        num_warps=4 if by_channel else 1,
    )
