"""NCSN++ as researchers have it: plain eager PyTorch, with score_sde's names for the weights.

It is written from the paper's description, and shares no code with ncsn_fast. It is the
benchmarks' baseline, and the tests hold it to the official code's outputs.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ROOT_TWO = np.sqrt(2.0)


def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)):
    """Each channel as an image of its own, as the official version for a CPU does."""
    images, channels, height, width = input.shape
    planes = input.new_zeros(images * channels, 1, height * up, width * up)
    planes[:, :, ::up, ::up] = input.reshape(-1, 1, height, width)
    filtered = F.conv2d(F.pad(planes, [*pad, *pad]), kernel.flip(0, 1)[None, None], stride=down)
    return filtered.view(images, channels, *filtered.shape[2:])


def fir(x, up=1, down=1, pad=(1, 1)):
    taps = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype(np.float32) / 64 * up**2
    return upfirdn2d(
        x, torch.tensor(taps, dtype=x.dtype, device=x.device), up=up, down=down, pad=pad
    )


RESAMPLE = {
    None: lambda x: x,
    "down": lambda x: fir(x, down=2),
    "up": lambda x: fir(x, up=2, pad=(2, 1)),
}


def norm(channels):
    return nn.GroupNorm(min(channels // 4, 32), channels, eps=1e-6)


def conv(inputs, outputs, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


class Fourier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.W = nn.Parameter(16 * torch.randn(width), requires_grad=False)

    def forward(self, sigma):
        return sigma.log()[:, None] * self.W[None, :] * 2 * np.pi


class Mix(nn.Module):
    """A linear layer on each pixel."""

    def __init__(self, channels):
        super().__init__()
        self.W = nn.Parameter(torch.randn(channels, channels) / math.sqrt(channels))
        self.b = nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        mixed = torch.einsum("abcd,dE->abcE", x.permute(0, 2, 3, 1), self.W) + self.b
        return mixed.permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.GroupNorm_0 = norm(channels)
        self.NIN_0, self.NIN_1, self.NIN_2, self.NIN_3 = (Mix(channels) for _ in range(4))

    def forward(self, x):
        images, channels, height, width = x.shape
        t = self.GroupNorm_0(x)
        logits = torch.einsum("bchw,bcij->bhwij", self.NIN_0(t), self.NIN_1(t)) * channels**-0.5
        shares = F.softmax(logits.reshape(images, height, width, -1), dim=-1).reshape(logits.shape)
        return (x + self.NIN_3(torch.einsum("bhwij,bcij->bchw", shares, self.NIN_2(t)))) / ROOT_TWO


class Block(nn.Module):
    def __init__(self, inputs, outputs, width, resample=None):
        super().__init__()
        self.resample = resample
        self.GroupNorm_0, self.Conv_0 = norm(inputs), conv(inputs, outputs)
        self.Dense_0 = nn.Linear(4 * width, outputs)
        self.GroupNorm_1, self.Dropout_0 = norm(outputs), nn.Dropout(0.1)
        self.Conv_1 = conv(outputs, outputs)
        self.Conv_2 = conv(inputs, outputs, 1) if resample or inputs != outputs else nn.Identity()

    def forward(self, x, embedding):
        resample = RESAMPLE[self.resample]
        h = self.Conv_0(resample(F.silu(self.GroupNorm_0(x))))
        h += self.Dense_0(F.silu(embedding))[:, :, None, None]
        h = self.Conv_1(self.Dropout_0(F.silu(self.GroupNorm_1(h))))
        return (self.Conv_2(resample(x)) + h) / ROOT_TWO


class ResidualPath(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.Conv2d_0 = nn.Conv2d(inputs, outputs, 3, stride=2)

    def forward(self, side, h):
        h = (h + self.Conv2d_0(fir(side, pad=(2, 2)))) / ROOT_TWO
        return h, h


class PyramidPath(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.Conv_0 = conv(inputs, outputs, 1)

    def forward(self, side, h):
        side = RESAMPLE["down"](side)
        return side, self.Conv_0(side) + h


class NCSNpp(nn.Module):
    """`attention` is the level that has it. With `sigmas`, it takes labels and not sigma."""

    def __init__(self, channels, width, mult, blocks, attention, pyramid=False, sigmas=None):
        super().__init__()
        self.levels, self.blocks, self.attention = len(mult), blocks, attention
        self.width, self.pyramid, self.is_discrete = width, pyramid, sigmas is not None
        self.register_buffer("sigmas", torch.ones(1).double() if sigmas is None else sigmas)
        layers = [] if self.is_discrete else [Fourier(width)]
        layers += [nn.Linear(width * (1 + len(layers)), 4 * width), nn.Linear(4 * width, 4 * width)]
        layers.append(conv(channels, width))
        kept, side = [width], channels
        for level, count in enumerate(width * times for times in mult):
            for _ in range(blocks):
                layers += [Block(kept[-1], count, width)]
                layers += [Attention(count)] if level == attention else []
                kept.append(count)
            if level < len(mult) - 1:
                path = (PyramidPath if pyramid else ResidualPath)(side, count)
                layers += [Block(count, count, width, "down"), path]
                side = channels if pyramid else count
                kept.append(count)
        now = kept[-1]
        layers += [Block(now, now, width), Attention(now), Block(now, now, width)]
        for level in reversed(range(len(mult))):
            for _ in range(blocks + 1):
                layers.append(Block(now + kept.pop(), now := width * mult[level], width))
            layers += [Attention(now)] if level == attention else []
            layers += [norm(now), conv(now, channels)] if pyramid or level == 0 else []
            layers += [Block(now, now, width, "up")] if level else []
        self.all_modules = nn.ModuleList(layers)

    def forward(self, x, time_cond):
        layers = iter(self.all_modules)
        if self.is_discrete:
            sigma, half = self.sigmas[time_cond.long()], self.width // 2
            rates = torch.exp(torch.arange(half, device=x.device) * -(math.log(10000) / (half - 1)))
            angles = time_cond.float()[:, None] * rates[None, :]
        else:
            sigma, angles = time_cond, next(layers)(time_cond)
        embedding = next(layers)(torch.cat([angles.sin(), angles.cos()], dim=-1))
        embedding = next(layers)(F.silu(embedding))
        side = 2 * x - 1.0
        kept = [next(layers)(side)]
        for level in range(self.levels):
            for _ in range(self.blocks):
                h = next(layers)(kept[-1], embedding)
                kept.append(next(layers)(h) if level == self.attention else h)
            if level < self.levels - 1:
                h = next(layers)(kept[-1], embedding)
                side, h = next(layers)(side, h)
                kept.append(h)
        h = next(layers)(kept[-1], embedding)
        h = next(layers)(h)
        h, out = next(layers)(h, embedding), None
        for level in reversed(range(self.levels)):
            for _ in range(self.blocks + 1):
                h = next(layers)(torch.cat([h, kept.pop()], dim=1), embedding)
            h = next(layers)(h) if level == self.attention else h
            if self.pyramid or level == 0:
                activated = F.silu(next(layers)(h))
                head = next(layers)(activated)
                out = head if out is None else RESAMPLE["up"](out) + head
            h = next(layers)(h, embedding) if level else h
        return out / sigma.reshape(-1, 1, 1, 1)


class Speech(NCSNpp):
    """As speech enhancement uses it: complex spectrograms [N, 2, F, T] in, and one of them out."""

    def __init__(self, *layout):
        super().__init__(4, *layout, pyramid=True)
        self.output_layer = conv(4, 2, 1)

    def forward(self, x, time_cond):
        parts = [part for k in range(2) for part in (x[:, [k]].real, x[:, [k]].imag)]
        h = self.on_parts(torch.cat(parts, dim=1), time_cond)
        return torch.view_as_complex(h.permute(0, 2, 3, 1).contiguous())[:, None]

    def on_parts(self, x, time_cond):
        return self.output_layer(super().forward(x, time_cond))
