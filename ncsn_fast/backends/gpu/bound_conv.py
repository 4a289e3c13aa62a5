"""A convolution among its tensors, and the kernels' layout for them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.interface import Layer, pad_to, round_up
from ncsn_fast.compiler.operations import Conv
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.prologue import Norm

CHANNEL_MULTIPLE = 16  # the least that a tensor core multiplies over, and twice that in fp8


@dataclass(frozen=True)
class NextPrologue:
    """The next layer's norm and activation, where they apply to this convolution's target."""

    norm: Norm | None
    activates: bool
    prepared: Tensor


@dataclass(frozen=True)
class BoundConv:
    """One convolution of a plan, with the tensors that it reads and writes."""

    conv: Conv
    convolution: Convolution
    epilogue: Epilogue  # the candidate adds `activated` and `statistics`
    next_prologue: NextPrologue | None

    @property
    def suits_tma(self) -> bool:
        """Only where its tiles go straight to the tensor cores.

        In fp32 and in narrow layers they pass through registers, as in triton#9433's race.
        """
        convolution = self.convolution
        direct = convolution.source.dtype != torch.float32 and len(convolution.weight) > 32
        return direct and convolution.stride == 1 and not convolution.circular

    @property
    def suits_cudnn(self) -> bool:
        return not self.convolution.circular and self.convolution.scales is None


def padded(channels: int) -> int:
    return round_up(channels, CHANNEL_MULTIPLE)


def pack_layer(conv: Conv, plain: Layer, dtype: torch.dtype, split_input: bool) -> Layer:
    """Weights as [outputs, kernel, kernel, inputs]. `split_input` matches `ingest`'s channels."""
    weight = plain.weight
    if conv.halve:  # a k x k convolution and a 2x2 mean are one (k + 1) x (k + 1) of stride 2
        weight = F.avg_pool2d(F.pad(weight, [1] * 4), 2, stride=1)
    if split_input:
        weight = weight.repeat(1, 2, 1, 1)
    outputs, inputs, size, _ = weight.shape
    in_fp8 = plain.scales is not None
    row = round_up(inputs, CHANNEL_MULTIPLE * (2 if in_fp8 else 1))
    weight = pad_to(weight.permute(0, 2, 3, 1), padded(outputs), size, size, row)
    return Layer(
        weight.contiguous().to(E4M3 if in_fp8 else dtype),
        pad_to(plain.bias, padded(outputs)),
        None if plain.norm is None else pad_to(plain.norm, padded(inputs)),
        None if plain.scales is None else pad_to(plain.scales, padded(outputs)),
    )
