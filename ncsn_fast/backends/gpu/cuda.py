"""The `cuda` back end: the `triton` one, with its inner 3x3 layers on the CUDA kernel."""

import os
import warnings
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.binding import Binding, Chooser
from ncsn_fast.backends.gpu.candidates import SMALL, Card
from ncsn_fast.backends.gpu.launches import Launches, run_all, with_merge
from ncsn_fast.backends.interface import Action
from ncsn_fast.plan.operations import Conv, Plan
from ncsn_kernels import fused_conv
from ncsn_kernels.affine import affine
from ncsn_kernels.statistics import new_statistics

AGREEMENT = 1e-2  # two fp16 runs of a whole network


def inner_product(card: Card) -> str:
    """NCSN_FAST_PRODUCT=mma lets a Hopper card check the other cards' inner product."""
    return os.environ.get("NCSN_FAST_PRODUCT") or ("wgmma" if card.capability == 90 else "mma")


def suits(conv: Conv, plan: Plan) -> bool:
    """The first and last layers have other formats, and the halving ones another stride."""
    inner = conv.source != plan.input and conv.target != plan.output and not conv.halve
    channels = conv.source.channels, conv.target.channels
    return inner and not any(count % fused_conv.CHANNEL_MULTIPLE for count in channels)


class CudaBinding(Binding):
    def needs_scratch(self, conv: Conv) -> bool:
        return bool(conv.pool) if suits(conv, self.plan) else conv.has_prologue

    def conv_launches(self, index: int, card: Card, choose: Chooser) -> Launches:
        site = self.site(index)
        conv, target = site.conv, site.epilogue.target
        if not suits(conv, self.plan):
            return super().conv_launches(index, card, choose)
        before: list[Action] = []
        norm, table = None if conv.pool else self.norm(conv), None
        if norm:
            table = target.new_empty(len(target), 2, conv.source.channels, dtype=torch.float32)
            before.append(partial(affine, norm, self.statistics[conv.source], table))  # type: ignore[arg-type]
        tiles = fused_conv.tile_count(target)
        statistics = new_statistics(target, tiles) if conv.emits_statistics else None
        arguments = site.convolution, replace(site.epilogue, statistics=statistics), table
        launch = partial(
            fused_conv.fused_conv, *arguments, conv.activate_input, inner_product(card)
        )
        launches, statistics = with_merge(launch, statistics, target)
        return before + launches, statistics


class CudaBackend(TritonBackend):
    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        if self.dtype != torch.float16:  # the repeat of a level that overflowed
            return super().bind(plan, x, labels, output)
        if not any(suits(conv, plan) for conv in plan.convs):
            raise ValueError("backend 'cuda' cannot run: it needs a width that is a multiple of 32")
        run, held = self.bind_with(CudaBinding, plan, x, labels, output)
        self._check(plan, run, x, labels, output)
        return run, held

    def _check(self, plan: Plan, run: Action, x: Tensor, labels: Tensor, output: Tensor) -> None:
        """Two runs must match, and the last image be what the Triton kernels make of it."""
        x.uniform_(generator=torch.Generator(self.device).manual_seed(0))
        run()
        first = output.clone()
        run()
        expected = torch.empty_like(output[-1:])
        twin = Binding(plan, self.layers, x[-1:].clone(), labels[-1:].clone(), self.dtype)
        run_all(twin.launches(expected, self.card, lambda site, card: SMALL))
        error = ((output[-1:] - expected).norm() / expected.norm()).item()
        if not expected.isfinite().all():
            warnings.warn("the CUDA kernel is unchecked: this network overflows fp16", stacklevel=1)
        elif not torch.equal(first, output):
            raise RuntimeError(f"the CUDA kernel's results vary on {self.card.name}: use 'triton'")
        elif not error < AGREEMENT:
            raise RuntimeError(
                f"the CUDA kernel is {error:.1%} off on {self.card.name}: use 'triton'"
            )
