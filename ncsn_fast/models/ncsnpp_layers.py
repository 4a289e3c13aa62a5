"""The layers of NCSN++, under the names that score_sde's checkpoints give their weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HALF_ROOT = math.sqrt(0.5)  # a sum of two independent maps times this has the variance of one
DROPOUT = 0.1
NEAR_ZERO = 1e-5  # the gain of each block's last layer, so that a new block starts as its shortcut
FOURIER_DEVIATION = 16
# (up, down, pad) of each use of the FIR filter.
RESAMPLING = {"up": (2, 1, (2, 1)), "down": (1, 2, (1, 1)), "blur": (1, 1, (2, 2))}


def upfirdn2d(x: Tensor, kernel: Tensor, up: int, down: int, pad: tuple[int, int]) -> Tensor:
    """Upsample, pad, apply a FIR filter and downsample, for the cases in RESAMPLING only.

    The recorder finds this function by its name, so that the call can be fused.
    """
    channels, filters = x.shape[1], kernel.expand(x.shape[1], 1, -1, -1)
    if up > 1:
        return F.conv_transpose2d(x, filters, None, up, len(kernel) - 1 - pad[0], groups=channels)
    return F.conv2d(x, filters.flip(2, 3), None, down, pad[0], groups=channels)


def resample(x: Tensor, how: str | None) -> Tensor:
    if how is None:
        return x
    up, down, pad = RESAMPLING[how]
    taps = x.new_tensor([1, 3, 3, 1]) * (up / 8)
    return upfirdn2d(x, taps.outer(taps), up, down, pad)


def initialised[Layer: nn.Conv2d | nn.Linear](layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


def convolution(inputs: int, outputs: int, size: int = 3, gain: float = 1.0) -> nn.Conv2d:
    return initialised(nn.Conv2d(inputs, outputs, size, padding=size // 2), gain)


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(channels // 4, 32), channels, eps=1e-6)


class FourierAngles(nn.Module):
    """The angles 2 pi * W * log(sigma) of Gaussian Fourier features. W is random and fixed."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.W = nn.Parameter(FOURIER_DEVIATION * torch.randn(count), requires_grad=False)

    def forward(self, sigma: Tensor) -> Tensor:
        return sigma.log().outer(self.W.float()) * (2 * math.pi)


class PixelLinear(nn.Module):
    """A linear layer over each pixel's channels, which score_sde calls NIN."""

    def __init__(self, channels: int, gain: float) -> None:
        super().__init__()
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(channels, channels), gain))
        self.b = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.W.T[:, :, None, None], self.b)


class SelfAttention(nn.Module):
    """Single-head self-attention over the pixels, with a residual connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.GroupNorm_0 = group_norm(channels)
        self.NIN_0, self.NIN_1, self.NIN_2 = (PixelLinear(channels, 0.1**0.5) for _ in range(3))
        self.NIN_3 = PixelLinear(channels, NEAR_ZERO)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.GroupNorm_0(x)
        tokens = (mix(normed).flatten(2).mT for mix in (self.NIN_0, self.NIN_1, self.NIN_2))
        mixed = F.scaled_dot_product_attention(*tokens).mT.unflatten(2, x.shape[2:])  # type: ignore[arg-type]
        return (x + self.NIN_3(mixed)) * HALF_ROOT


class ConditionedBlock(nn.Module):
    """A residual block that may resample, with a bias from the noise level's embedding."""

    def __init__(self, inputs: int, outputs: int, embedded: int, how: str | None = None) -> None:
        super().__init__()
        self.how = how
        self.GroupNorm_0, self.Conv_0 = group_norm(inputs), convolution(inputs, outputs)
        self.Dense_0 = initialised(nn.Linear(embedded, outputs))
        self.GroupNorm_1 = group_norm(outputs)
        self.Conv_1 = convolution(outputs, outputs, gain=NEAR_ZERO)
        self.Conv_2 = convolution(inputs, outputs, 1) if how or inputs != outputs else None

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Apply the block. The caller has already applied SiLU to `embedding`."""
        h = self.Conv_0(resample(F.silu(self.GroupNorm_0(x)), self.how))
        h = F.silu(self.GroupNorm_1(h + self.Dense_0(embedding)[..., None, None]))
        h = self.Conv_1(F.dropout(h, DROPOUT) if self.training else h)
        return (h + (self.Conv_2(resample(x, self.how)) if self.Conv_2 else x)) * HALF_ROOT


class InputPath(nn.Module):
    """Downsamples a second path, `bypass`, and adds it to the encoder's feature map `h`.

    In a pyramid, `bypass` is the input image. Otherwise it is the image at first, and then the
    previous `InputPath`'s sum. `forward` returns the new (bypass, h).
    """

    def __init__(self, inputs: int, outputs: int, is_pyramid: bool) -> None:
        super().__init__()
        self.is_pyramid = is_pyramid
        if is_pyramid:
            self.Conv_0 = convolution(inputs, outputs, 1)
        else:
            self.Conv2d_0 = initialised(nn.Conv2d(inputs, outputs, 3, stride=2))

    def forward(self, bypass: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_pyramid:
            bypass = resample(bypass, "down")
            return bypass, h + self.Conv_0(bypass)
        h = (h + self.Conv2d_0(resample(bypass, "blur"))) * HALF_ROOT
        return h, h
