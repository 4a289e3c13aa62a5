"""Turns a plan's fused stages into lists of kernel launches over device buffers."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.backends.gpu.bound_conv import BoundConv, NextPrologue
from ncsn_fast.backends.gpu.candidates import CUDNN, Candidate, Card
from ncsn_fast.backends.gpu.gradient_launches import gradient_launches
from ncsn_fast.backends.gpu.launches import attend, launches_for, sum_launches
from ncsn_fast.backends.program import Action, Operands
from ncsn_fast.compiler.gradient_operations import NormGradient
from ncsn_fast.compiler.operations import (
    Attention,
    Conv,
    Export,
    Filter,
    Ingest,
    Resize,
    Value,
    padded,
)
from ncsn_fast.compiler.plan import Operation, Plan
from ncsn_kernels.affine import affine, group_affine
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.fir import fir
from ncsn_kernels.fused_form import OwnPrologue
from ncsn_kernels.ingest import ingest
from ncsn_kernels.pool import pool
from ncsn_kernels.prologue import Norm, prologue
from ncsn_kernels.resize import resize

Chooser = Callable[[BoundConv, Card], Candidate]


class Buffers:
    """The feature maps that all chunks of a batch use in turn: [N, H, W, C], C padded by zeros."""

    def __init__(self, plan: Plan, images: int, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.dtype, self.device, self.bytes = plan, dtype, device, 0
        shared = {buffer: v for v, buffer in plan.buffers.items() if v not in plan.lasting}
        self.shared = {buffer: self.new_map(value, images) for buffer, value in shared.items()}
        self.scratch = [allocate((images * plan.largest_map,), dtype, device) for _ in range(2)]
        self.bytes += sum(tensor.nbytes for tensor in self.scratch)

    def new_map(self, value: Value, images: int) -> Tensor:
        channels = padded(value.channels * (2 if value in self.plan.images_ingested else 1))
        dtype = torch.float32 if value in self.plan.in_float32 else self.dtype
        tensor = allocate((images, *value[2:], channels), dtype, self.device)
        self.bytes += tensor.nbytes
        return tensor


class Binding:
    """Assigns device buffers to a plan's operations for one chunk, and builds their launches.

    A Triton convolution cannot apply its own prologue without repeating it for every tap. So
    prologues go to two scratch maps in turn, written by the preceding convolution where possible.
    `prepared` maps each convolution that reads a scratch map to that map.
    """

    def __init__(
        self,
        operands: Operands,
        buffers: Buffers,
        part: slice,
        on_cuda_kernel: Collection[Conv] = (),
    ) -> None:
        self.plan = plan = buffers.plan
        self.operands, self.part, self.on_cuda_kernel = operands, part, on_cuda_kernel
        images = part.stop - part.start
        self.maps = {
            value: buffers.new_map(value, images)
            if value in plan.lasting
            else buffers.shared[buffer][:images]
            for value, buffer in plan.buffers.items()
        }
        # The labels for a norm that has none: every image reads row 0 of its table.
        self.first_rows = torch.zeros(images, dtype=torch.int64, device=buffers.device)
        self.readers = Counter(value for op in plan.operations for value in op.reads)
        # A kernel is compiled for one activation, so layers that have none share the commonest.
        activations = Counter(conv.before for conv in plan.convs if conv.before)
        self.usual_activation = max(activations, key=activations.__getitem__, default="elu")
        self.flops = Counter[Hashable]()
        for conv in plan.convs:
            self.flops[_kernel_kind(conv)] += conv.flops
        self.prepared: dict[Conv, Tensor] = {}
        scratch = cycle(buffers.scratch)
        for conv in filter(self._needs_scratch, plan.convs):
            shape = torch.Size([images, *conv.source[2:], padded(conv.source.channels)])
            flat = next(scratch)
            if conv not in on_cuda_kernel:  # the CUDA kernel rounds to fp8 by itself
                flat = flat.view(operands.layers[conv].weight.dtype)
            self.prepared[conv] = flat[: shape.numel()].view(shape)
        self.next_readers = self._next_readers()
        self.scratch = buffers.scratch
        differentiated = {op.conv for op in plan.operations if isinstance(op, NormGradient)}
        self.affines = {
            op: self.first_rows.new_zeros(
                images, 2, padded(op.source.channels), dtype=torch.float32
            )
            for op in plan.operations
            if isinstance(op, Conv)
            and op.norm
            and (op in differentiated or not (op.has_instance_norm or self._is_fused(op)))
        }
        self.statistics: dict[Value, Tensor | None] = {}

    def _is_fused(self, conv: Conv) -> bool:
        """Whether the CUDA kernel applies its prologue."""
        return conv in self.on_cuda_kernel and conv not in self.prepared

    def _needs_scratch(self, conv: Conv) -> bool:
        if conv in self.on_cuda_kernel:
            return bool(conv.pool)
        return conv.has_prologue or (len(conv.sources) > 1 and (conv.kernel > 1 or conv.halve))

    def _next_readers(self) -> dict[Conv, Conv]:
        """Map each convolution to the next layer with a prologue, if it can run that prologue."""
        found = {}
        for stage in self.plan.fused_stages:
            writers: dict[Value, Conv] = {}
            for op in (op for op in stage if isinstance(op, Conv) and op.weight):
                if op in self.prepared:
                    writer, writers = writers.get(op.sources[0]), {}
                    is_simple = op.has_instance_norm if op.norm else len(op.sources) == 1
                    activations = {writer and writer.after, op.before} - {None}
                    if writer and is_simple and not op.pool and len(activations) < 2:
                        found[writer] = op
                if op not in self.on_cuda_kernel:
                    writers[op.target] = op
        return found

    def launches(self, card: Card, choose: Chooser) -> list[list[Action]]:
        """The launches of each fused stage. `choose` picks each convolution's candidate."""
        return [
            [launch for op in stage for launch in self._launches(op, card, choose)]
            for stage in self.plan.fused_stages
        ]

    def _launches(self, op: Operation, card: Card, choose: Chooser) -> list[Action]:
        maps, tensors = self.maps, self.operands.tensors
        if isinstance(op, Ingest):
            mapping = op.centre, op.scale, op.is_image
            return [partial(ingest, tensors[op.tensor][self.part], maps[op.target], *mapping)]
        if isinstance(op, Export):
            planes = maps[op.source][..., : op.source.channels].permute(0, 3, 1, 2)
            return [partial(tensors[op.tensor][self.part].copy_, planes)]
        if isinstance(op, Resize):
            return [partial(resize, maps[op.source], maps[op.target])]
        if isinstance(op, Attention):
            return [
                partial(attend, [maps[v] for v in op.reads], maps[op.target], op.heads, op.scale)
            ]
        if isinstance(op, Filter):
            options = tensors[op.taps], op.up, op.down, op.pad
            return [partial(fir, maps[op.source], maps[op.target], *options)]
        if not isinstance(op, Conv):
            return gradient_launches(op, self)
        before = self._affine_launches(op)
        if op.weight:
            if op in self.prepared and op not in self.next_readers.values():
                before += self._prologue_launches(op, self.prepared[op])
            bound = self.bound_conv(op)
            launches, self.statistics[op.target] = launches_for(bound, choose(bound, card), card)
            return before + launches
        source, has_prologue = maps[op.sources[0]], op.has_prologue or len(op.sources) > 1
        if has_prologue:
            before += self._prologue_launches(op, source := maps[op.target])
            if not op.emits_statistics:
                return before
        epilogue = self._epilogue(op, stores=not has_prologue)
        tile = CUDNN.tile_for(epilogue.target)
        launches, self.statistics[op.target] = sum_launches(
            source, epilogue, tile, op.emits_statistics
        )
        return before + launches

    def bound_conv(self, conv: Conv) -> BoundConv:
        reader, (weight, scales) = self.next_readers.get(conv), self.operands.layers[conv]
        sources = (
            [self.prepared[conv]] if conv in self.prepared else [self.maps[v] for v in conv.sources]
        )
        epilogue, next_prologue, own_prologue = self._epilogue(conv, stores=True), None, None
        if reader:
            is_read = bool(reader.norm) or self.readers[conv.target] > 1
            epilogue = self._epilogue(conv, is_read, reader.before)
            next_prologue = NextPrologue(
                self.norm_of(reader), bool(reader.before), self.prepared[reader]
            )
        if self._is_fused(conv):
            statistics: Any = tuple(map(self.statistics.get, conv.sources if conv.norm else ()))
            own_prologue = OwnPrologue(conv.before, self.norm_of(conv), statistics)
        elif conv in self.on_cuda_kernel:
            own_prologue = OwnPrologue()
        convolution = Convolution(
            sources[0], weight, conv.dilation, conv.circular, scales, *sources[1:]
        )
        share = self.flops[_kernel_kind(conv)] / self.flops.total()
        return BoundConv(conv, convolution, epilogue, next_prologue, own_prologue, share)

    def _epilogue(self, conv: Conv, stores: bool, next_activation: str | None = None) -> Epilogue:
        return Epilogue(
            bias=self.operands.bias(conv, self.part),
            residuals=tuple(self.maps[value] for value in conv.residuals),
            activation=conv.after or next_activation or self.usual_activation,
            activates=bool(conv.after),
            target=self.maps[conv.target],
            stores=stores,
            scale=conv.scale,
        )

    def norm_of(self, conv: Conv) -> Norm | None:
        if conv.norm is None:
            return None
        tensors, index = self.operands.tensors, conv.norm.labels
        labels = tensors[index][self.part] if index else self.first_rows
        table, _, groups, epsilon = conv.norm
        return Norm(tensors[table], labels, conv.source.channels, groups, epsilon)

    def _affine_launches(self, conv: Conv) -> list[Action]:
        """The launch that computes a norm's scales and shifts, if they are needed as a table."""
        norm, table = self.norm_of(conv), self.affines.get(conv)
        if norm is None or table is None:
            return []
        statistics: list[Any] = [self.statistics[source] for source in conv.sources]
        if conv.has_instance_norm:
            return [partial(affine, norm, statistics[0], table)]
        return [partial(group_affine, norm, statistics, table)]

    def _prologue_launches(self, conv: Conv, target: Tensor) -> list[Action]:
        """Run the prologue in one launch for each source, which writes its part of the channels."""
        launches: list[Action] = []
        start = 0
        for value in conv.sources:
            channels = slice(start, start := start + padded(value.channels))
            norm: tuple[Norm | Tensor | None, Tensor | None] = None, None
            if conv in self.affines:
                norm = self.affines[conv][..., channels], None
            elif conv.norm:
                norm = self.norm_of(conv), self.statistics[value]
            common = self.maps[value], target[..., channels], *norm
            if conv.pool:
                launches.append(partial(pool, *common, conv.pool == "max"))
            else:
                launches.append(partial(prologue, *common, conv.before))
        return launches


def _kernel_kind(conv: Conv) -> Hashable:
    """Roughly what a Triton convolution is compiled for."""
    products = conv.source.channels, conv.target.channels, conv.kernel, conv.halve
    return products, len(conv.residuals), conv.after, conv.emits_statistics


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
