"""Checks and times the candidates for one layer, on random tensors of the layer's shapes."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.gpu.bound_conv import BoundConv, pack_layer
from ncsn_fast.backends.gpu.candidates import Candidate, Card
from ncsn_fast.backends.gpu.graphs import time_launches
from ncsn_fast.backends.gpu.launches import launches_for, run_all
from ncsn_fast.backends.interface import Layer, pad_to
from ncsn_fast.backends.portable import run_conv, run_prologue
from ncsn_fast.backends.self_test import image_errors

# Relative L2 errors of an image, by the operands' format. Hopper sums fp8 with fewer bits.
TOLERANCES = {E4M3: 1e-2, torch.float16: 2e-3, torch.float32: 5e-5}
REPEATS = 3


class Trial:
    """It has tensors of its own, so a faulty candidate cannot harm a program's."""

    def __init__(self, like: BoundConv, card: Card) -> None:
        self.card, conv, source = card, like.conv, like.convolution.source
        self.dtype, self.device = source.dtype, source.device
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.checked = sorted({0, len(source) // 2, len(source) - 1})
        inputs, outputs = conv.source.channels, conv.target.channels

        weight = self._normal(outputs, inputs, conv.kernel, conv.kernel)
        plain = Layer(weight / math.sqrt(weight[0].numel()), self._normal(outputs), None)
        if self.dtype == E4M3:
            plain = plain.in_fp8()
        layer = pack_layer(conv, plain, self.dtype, split_input=False)
        source = self._feature_map(source, inputs)
        residuals = tuple(self._feature_map(held, outputs) for held in like.epilogue.residuals)
        target, next_prologue = torch.empty_like(like.epilogue.target), like.next_prologue
        self.expected = run_conv(
            conv,
            plain,
            like.epilogue.activation,
            self._planes(source, inputs),
            [self._planes(residual, outputs) for residual in residuals],
        )
        if next_prologue:
            norm, table = next_prologue.norm, None
            labels = torch.arange(len(source), dtype=torch.int32, device=self.device)
            if norm:
                table = 1 + 0.2 * self._normal(len(norm.table), 3, outputs)
                labels %= len(table)
                norm = norm._replace(table=pad_to(table, target.shape[3]), labels=labels)
            next_prologue = replace(
                next_prologue, norm=norm, prepared=torch.empty_like(next_prologue.prepared)
            )
            self.prepare = partial(
                run_prologue,
                replace(conv, activate_input=next_prologue.activates, pool=None),
                replace(plain, norm=table),
                like.epilogue.activation,
                labels=labels[self.checked],
            )
        weight = pad_to(layer.weight, like.convolution.weight.shape[3])
        self.bound = BoundConv(
            conv,
            replace(like.convolution, source=source, weight=weight, scales=layer.scales),
            replace(like.epilogue, bias=layer.bias, residuals=residuals, target=target),
            next_prologue,
        )

    def _normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=dtype, device=self.device)

    def _feature_map(self, like: Tensor, channels: int) -> Tensor:
        values = self._normal(*like.shape[:3], channels, dtype=_widened(like.dtype))
        return pad_to(values, like.shape[3]).to(like.dtype)

    def _planes(self, feature_map: Tensor, channels: int) -> Tensor:
        images = torch.stack([feature_map[image].float() for image in self.checked])
        return images[..., :channels].permute(0, 3, 1, 2)

    def is_right(self, candidate: Candidate) -> bool:
        """Whether all that the candidate writes agrees with the torch back end, and repeats."""
        bound, channels = self.bound, self.bound.conv.target.channels
        target, next_prologue = bound.epilogue.target, bound.next_prologue
        written = [target] if bound.epilogue.stores else []
        written += [next_prologue.prepared] if next_prologue else []
        for tensor in written:
            tensor.fill_(math.nan)
        launches, statistics = launches_for(bound, candidate, self.card)

        def results() -> list[Tensor]:
            run_all(launches)
            return [tensor.to(_widened(tensor.dtype), copy=True) for tensor in written]

        first = results()
        if not all(tensor.isfinite().all() for tensor in first):
            return False
        for _ in range(REPEATS if self.device.type == "cuda" else 0):  # a race makes results move
            if not all(map(torch.equal, first, results())):
                return False
        expected = [self.expected] if bound.epilogue.stores else []
        if next_prologue:
            # A norm over one or two pixels magnifies any rounding, so the reference for it starts
            # from the values that the candidate stored.
            source = self._planes(target, channels) if next_prologue.norm else self.expected
            expected.append(self.prepare(source))
        tolerance = TOLERANCES[self.dtype]
        for tensor, right in zip(written, expected, strict=True):
            rounding = image_errors(right.to(E4M3).float(), right) if tensor.dtype == E4M3 else 0
            if not (
                image_errors(self._planes(tensor, channels), right) < rounding + tolerance
            ).all():
                return False
        if statistics is None:
            return True
        count, mean, squares = statistics[self.checked, ..., :channels].unbind(2)
        sums = [(count * mean).sum(1), (squares + count * mean**2).sum(1)]
        wanted = [self.expected.sum((2, 3)), self.expected.square().sum((2, 3))]
        return bool((image_errors(torch.stack(sums, 1), torch.stack(wanted, 1)) < tolerance).all())

    def seconds(self, candidate: Candidate) -> float:
        return time_launches(launches_for(self.bound, candidate, self.card)[0], self.device)


def _widened(dtype: torch.dtype) -> torch.dtype:
    """torch has few operations on fp8."""
    return torch.float16 if dtype == E4M3 else dtype
