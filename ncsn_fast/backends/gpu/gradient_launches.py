"""The launches of the operations that only a backward pass has."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ncsn_fast.backends.program import Action
from ncsn_fast.compiler.gradient_operations import (
    MaxPoolGradient,
    NormGradient,
    PixelSums,
    PointwiseGradient,
)
from ncsn_fast.compiler.operations import padded
from ncsn_fast.compiler.plan import Operation
from ncsn_kernels.max_pool_gradient import max_pool_gradient
from ncsn_kernels.norm_gradient import new_sums, norm_coefficients, norm_sums
from ncsn_kernels.pointwise_gradient import pointwise_gradient

if TYPE_CHECKING:
    from ncsn_fast.backends.gpu.binding import Binding


def gradient_launches(op: Operation, binding: "Binding") -> list[Action]:
    maps = binding.maps
    match op:
        case NormGradient():
            return _norm_launches(op, binding)
        case PointwiseGradient():
            own = slice(op.first_channel, op.first_channel + padded(op.target.channels))
            launch = partial(
                pointwise_gradient,
                *(maps[op.gradient.value][..., own], op.gradient.factor, maps[op.target]),
                real_channels=op.target.channels,
                addends=[(maps[value], factor) for value, factor in op.addends],
                source=maps[op.source] if op.source else None,
                activation=op.activation,
                source_is_activated=op.source_is_activated,
                coefficients=maps[op.coefficients][..., own] if op.coefficients else None,
            )
            return [launch]
        case MaxPoolGradient():
            # No convolution of a backward pass has a prologue, so the scratch maps are free.
            target = maps[op.target]
            taps = binding.scratch[0].view(torch.int8)[: target.numel()].view(target.shape)
            return [partial(max_pool_gradient, maps[op.source], maps[op.gradient], taps, target)]
        case PixelSums():
            return [
                partial(
                    torch.sum,
                    maps[op.source],
                    (1, 2),
                    True,
                    dtype=torch.float32,
                    out=maps[op.target],
                )
            ]
    raise NotImplementedError(f"the GPU kernels have no '{op}'")


def _norm_launches(op: NormGradient, binding: "Binding") -> list[Action]:
    conv, gradient = op.conv, binding.maps[op.gradient]
    affine, sums, norm = binding.affines[conv], new_sums(gradient), binding.norm_of(conv)
    assert norm
    launches, start = list[Action](), 0
    for source in conv.sources:
        own = slice(start, start := start + padded(source.channels))
        parts = (tensor[..., own] for tensor in (gradient, affine, sums))
        launches.append(partial(norm_sums, binding.maps[source], *parts, conv.before))  # type: ignore[call-arg, arg-type]
    statistics: list[Any] = [binding.statistics[source] for source in conv.sources]
    finishing = norm, conv.has_instance_norm, statistics, affine, sums, binding.maps[op.target]
    return [*launches, partial(norm_coefficients, *finishing)]
