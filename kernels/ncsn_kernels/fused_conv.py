"""The launcher of the CUDA kernel in csrc/cuda: a convolution with its prologue and epilogue."""

import math

import torch
import triton
from torch import Tensor

from ncsn_kernels import _cuda  # type: ignore[attr-defined]
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue

CHANNEL_MULTIPLE: int = _cuda.CHANNEL_MULTIPLE


def tile_count(target: Tensor) -> int:
    return math.prod(triton.cdiv(side, _cuda.TILE_SIDE) for side in target.shape[1:3])


def fused_conv(
    convolution: Convolution,
    epilogue: Epilogue,
    affine: Tensor | None,
    before: str | None,
    product: str,
) -> None:
    """In fp16, on torch's current stream. `product` is "mma" or "wgmma"."""
    source, activation = convolution.source, getattr(_cuda.Activation, epilogue.activation)
    first, second, *_ = *epilogue.residuals, None, None
    tensors = {
        "source": source,
        "weight": convolution.weight,
        "affine": affine,
        "bias": epilogue.bias,
        "first": first,
        "second": second,
        "target": epilogue.target,
        "statistics": epilogue.statistics,
    }
    _cuda.conv(
        getattr(_cuda.Product, product),
        source.device.index,
        torch.cuda.current_stream(source.device).cuda_stream,
        shape=tuple(source.shape),
        outputs=len(convolution.weight),
        dilation=convolution.dilation,
        circular=convolution.circular,
        before=getattr(_cuda.Activation, before or "none"),
        after=activation if epilogue.activates else _cuda.Activation.none,
        **{name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()},
    )
