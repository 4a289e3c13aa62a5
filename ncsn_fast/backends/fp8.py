"""Chooses the layers that `precision="fp8"` rounds to e4m3, and rounds them. The rest is fp16."""

import math

import torch
from torch import Tensor

from ncsn_fast.compiler.operations import Conv
from ncsn_fast.compiler.plan import Plan

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max


def takes_fp8(conv: Conv, plan: Plan) -> bool:
    """Whether this layer runs in fp8.

    Layers at full resolution do not, as they carry the noise itself and fp8 would blur it. Nor does
    a layer with no prologue, which reads the fp16 residual stream as it is stored, or one that ends
    in a 2x2 mean.
    """
    return conv.source.pixels < plan.values[0].pixels and conv.has_prologue and not conv.halve


def round_inputs(x: Tensor) -> Tensor:
    """Round to e4m3. Values out of range become NaN, so that the overflow shows in the output."""
    return x.masked_fill(x.abs() > LARGEST, math.nan).to(E4M3)


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise to e4m3 weights [outputs, ...], with a float32 scale for each output."""
    scales = weight.abs().amax((1, 2, 3)).clamp(min=torch.finfo(torch.float32).eps) / LARGEST
    return (weight / scales[:, None, None, None]).to(E4M3), scales
