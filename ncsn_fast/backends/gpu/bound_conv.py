"""A convolution bound to its tensors, and the layout of its weight for the GPU kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.interface import pad_to, round_up
from ncsn_fast.compiler.operations import CHANNEL_MULTIPLE, Conv, padded
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.fused_form import FusedConv, OwnPrologue
from ncsn_kernels.prologue import Norm


@dataclass(frozen=True)
class NextPrologue:
    """The next layer's norm and activation, where they apply to this convolution's target."""

    norm: Norm | None
    activates: bool
    prepared: Tensor  # receives the result, which is the next layer's input


@dataclass(frozen=True)
class BoundConv:
    """One convolution of a plan, with the tensors that it reads and writes."""

    conv: Conv
    convolution: Convolution
    epilogue: Epilogue  # the candidate adds `activated` and `statistics`
    next_prologue: NextPrologue | None
    own_prologue: OwnPrologue | None = None  # only for a layer that runs on the CUDA kernel
    share: float = 1.0  # of the plan's arithmetic, in the layers that compile to the same kernels

    @property
    def fused(self) -> FusedConv:
        assert self.own_prologue
        return FusedConv(self.own_prologue, self.convolution, self.epilogue)

    @property
    def suits_tma(self) -> bool:
        """Whether the layer may load by TMA, which needs tiles that go straight to tensor cores.

        In fp32 and in narrow layers the tiles pass through registers, as in triton#9433's race.
        """
        convolution = self.convolution
        direct = convolution.source.dtype != torch.float32 and len(convolution.weight) > 32
        return direct and convolution.stride == 1 and not convolution.circular

    @property
    def suits_cudnn(self) -> bool:
        convolution = self.convolution
        return not convolution.circular and convolution.scales is convolution.appended is None


def pack_weight(weight: Tensor, dtype: torch.dtype, halve: bool, reads_image: bool) -> Tensor:
    """Lay a weight out as [outputs, kernel, kernel, inputs], with the channels padded.

    The weights on an image appear twice, since `ingest` splits it into a rounded part and a
    remainder.
    """
    if halve:  # a k x k convolution and a 2x2 mean are one (k + 1) x (k + 1) of stride 2
        weight = F.avg_pool2d(F.pad(weight, [1] * 4), 2, stride=1)
    if reads_image:
        weight = weight.repeat(1, 2, 1, 1)
    outputs, inputs, size, _ = weight.shape
    # A tensor core multiplies over 16 values at least, and over 32 in fp8.
    row = round_up(inputs, CHANNEL_MULTIPLE * (2 if dtype == E4M3 else 1))
    return (
        pad_to(weight.permute(0, 2, 3, 1), padded(outputs), size, size, row).contiguous().to(dtype)
    )
