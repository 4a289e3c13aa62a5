"""Checks and times the candidates for one layer, on random tensors of the layer's shapes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.backends.definitions import ACTIVATIONS, normalise, run_conv
from ncsn_fast.backends.fp8 import E4M3, round_weights
from ncsn_fast.backends.gpu.bound_conv import BoundConv, NextPrologue, pack_weight
from ncsn_fast.backends.gpu.candidates import Candidate, Card
from ncsn_fast.backends.gpu.graphs import time_launches
from ncsn_fast.backends.gpu.launches import launches_for
from ncsn_fast.backends.interface import pad_to
from ncsn_fast.backends.program import Layer, run_all
from ncsn_fast.backends.self_test import image_errors
from ncsn_kernels.prologue import Norm

# Relative L2 errors of an image, by the operands' format. Hopper sums fp8 with fewer bits.
TOLERANCES = {E4M3: 1e-2, torch.float16: 2e-3, torch.float32: 5e-5}
REPEATS = 3
STATISTICS_TILES = 3


class Trial:
    """A copy of one layer with random tensors, on which candidates are checked and timed.

    The tensors are its own, so a faulty candidate cannot harm a program's.
    """

    def __init__(self, like: BoundConv, card: Card) -> None:
        self.card, conv, source = card, like.conv, like.convolution.source
        self.dtype, self.device = like.convolution.weight.dtype, source.device
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.checked = sorted({0, len(source) // 2, len(source) - 1})
        outputs, target = conv.target.channels, torch.empty_like(like.epilogue.target)

        weight = self._normal(outputs, conv.source.channels, conv.kernel, conv.kernel)
        layer = Layer(weight / math.sqrt(weight[0].numel()))
        if self.dtype == E4M3:
            rounded, scales = round_weights(layer.weight)
            layer = Layer(rounded.float(), pad_to(scales, target.shape[3]))
        packed = pack_weight(layer.weight, self.dtype, conv.halve, reads_image=False)
        packed = pad_to(packed, like.convolution.weight.shape[3])
        convolution = replace(like.convolution, weight=packed, scales=layer.scales)
        self.bound = replace(like, convolution=convolution)
        x = self._fill_sources()

        rows = len(source) if like.epilogue.bias.stride(0) else 1
        bias = pad_to(self._normal(rows, outputs), target.shape[3]).expand(len(source), -1)
        residuals = tuple(self._feature_map(held, outputs) for held in like.epilogue.residuals)
        added = [self._planes(residual, outputs) for residual in residuals]
        self.expected = run_conv(conv, layer, bias[self.checked], x, added)
        self.bound = replace(
            self.bound,
            epilogue=replace(like.epilogue, bias=bias, residuals=residuals, target=target),
            next_prologue=like.next_prologue and self._random_like(like.next_prologue),
        )

    def _fill_sources(self) -> Tensor:
        """Give the layer random sources, and return the checked images as its products see them.

        That is after the prologue, for a layer that applies its own.
        """
        conv, convolution, own = self.bound.conv, self.bound.convolution, self.bound.own_prologue
        maps = {"source": conv.source.channels}
        if convolution.appended is not None:
            maps = {"source": conv.sources[0].channels, "appended": conv.sources[1].channels}
        filled: Any = {
            name: self._feature_map(getattr(convolution, name), c) for name, c in maps.items()
        }
        x = torch.cat([self._planes(filled[name], count) for name, count in maps.items()], 1)
        if own and own.norm:
            norm = self._random_norm(own.norm)
            own = own._replace(norm=norm, statistics=tuple(map(_statistics_of, filled.values())))
            x = self._normalised(x, norm)
        self.bound = replace(
            self.bound, convolution=replace(convolution, **filled), own_prologue=own
        )
        return ACTIVATIONS[own.activation](x) if own and own.activation else x

    def _random_like(self, like: NextPrologue) -> NextPrologue:
        norm = like.norm and self._random_norm(like.norm)
        return replace(like, norm=norm, prepared=torch.empty_like(like.prepared))

    def _random_norm(self, like: Norm) -> Norm:
        table = 1 + 0.2 * self._normal(len(like.table), 3, like.real_channels)
        labels = torch.arange(len(like.labels), device=self.device) % len(table)
        return like._replace(table=pad_to(table, like.table.shape[2]), labels=labels)

    def _normalised(self, planes: Tensor, norm: Norm) -> Tensor:
        return normalise(planes, norm.table[norm.labels[self.checked]], norm.groups, norm.epsilon)

    def _prepared(self, next_prologue: NextPrologue) -> Tensor:
        """What the next layer's input should be, for the checked images."""
        x, channels = self.expected, self.bound.conv.target.channels
        if norm := next_prologue.norm:
            # A norm over one or two pixels magnifies any rounding, so the reference for it starts
            # from the values that the candidate stored.
            x = self._normalised(self._planes(self.bound.epilogue.target, channels), norm)
        return ACTIVATIONS[self.bound.epilogue.activation](x) if next_prologue.activates else x

    def _normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=dtype, device=self.device)

    def _feature_map(self, like: Tensor, channels: int) -> Tensor:
        values = self._normal(*like.shape[:3], channels, dtype=_widened(like.dtype))
        return pad_to(values, like.shape[3]).to(like.dtype)

    def _planes(self, feature_map: Tensor, channels: int) -> Tensor:
        """The images that are checked, as float32 [images, channels, H, W]."""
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
        for _ in range(REPEATS if self.device.type == "cuda" else 0):  # a race would vary the bits
            if not all(map(torch.equal, first, results())):
                return False
        expected = [self.expected] if bound.epilogue.stores else []
        expected += [self._prepared(next_prologue)] if next_prologue else []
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


def _statistics_of(feature_map: Tensor) -> Tensor:
    """Compute a map's statistics in the kernels' format, with its pixels cut into a few tiles."""
    tiles = []
    for pixels in feature_map.flatten(1, 2).chunk(STATISTICS_TILES, 1):
        count, (variance, mean) = pixels.shape[1], torch.var_mean(pixels.float(), 1, correction=0)
        tiles.append(torch.stack([torch.full_like(mean, count), mean, count * variance], 1))
    return torch.stack(tiles, 1)


def _widened(dtype: torch.dtype) -> torch.dtype:
    """fp16 in place of fp8, on which torch has few operations. Other dtypes are unchanged."""
    return torch.float16 if dtype == E4M3 else dtype
