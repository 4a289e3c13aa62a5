"""The `cuda` back end: the `triton` one, with its inner 3x3 layers on the CUDA kernel."""

import os
from dataclasses import replace
from functools import partial

import torch

from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.binding import Binding, Chooser
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.launches import Launches, with_merge
from ncsn_fast.backends.interface import Action
from ncsn_fast.compiler.operations import Conv, Plan
from ncsn_kernels import fused_conv
from ncsn_kernels.affine import affine
from ncsn_kernels.statistics import new_statistics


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
        bound = self.bound_conv(index)
        conv, target = bound.conv, bound.epilogue.target
        if not suits(conv, self.plan):
            return super().conv_launches(index, card, choose)
        before: list[Action] = []
        norm, table = None if conv.pool else self.norm(conv), None
        if norm:
            table = target.new_empty(len(target), 2, conv.source.channels, dtype=torch.float32)
            before.append(partial(affine, norm, self.statistics[conv.source], table))  # type: ignore[arg-type]
        tiles = fused_conv.tile_count(target)
        statistics = new_statistics(target, tiles) if conv.emits_statistics else None
        arguments = bound.convolution, replace(bound.epilogue, statistics=statistics), table
        launch = partial(
            fused_conv.fused_conv, *arguments, conv.activate_input, inner_product(card)
        )
        launches, statistics = with_merge(launch, statistics, target)
        return before + launches, statistics


class CudaBackend(TritonBackend):
    def check_plan(self, plan: Plan) -> None:
        super().check_plan(plan)
        if not any(suits(conv, plan) for conv in plan.convs):
            raise ValueError("backend 'cuda' cannot run: it needs a width that is a multiple of 32")

    @property
    def binding_class(self) -> type[Binding]:
        """The CUDA kernel has no fp32 form, so Triton repeats the work that overflowed fp16."""
        return CudaBinding if self.dtype == torch.float16 else Binding
