"""From a plan to a list of launches over device buffers."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from ncsn_fast.backends.gpu.bound_conv import BoundConv, NextPrologue, padded
from ncsn_fast.backends.gpu.candidates import Candidate, Card
from ncsn_fast.backends.gpu.launches import Launches, launches_for
from ncsn_fast.backends.interface import Action, Layer
from ncsn_fast.compiler.operations import Conv, Plan, Value
from ncsn_kernels.conv import Convolution
from ncsn_kernels.epilogue import Epilogue
from ncsn_kernels.ingest import ingest
from ncsn_kernels.pool import pool
from ncsn_kernels.prologue import Norm, prologue
from ncsn_kernels.resize import resize

Chooser = Callable[[BoundConv, Card], Candidate]


def largest_map(plan: Plan) -> int:
    return max(padded(value.channels) * value.pixels for value in plan.values)


class Binding:
    """Feature maps are [N, H, W, C], with C padded by zeros.

    A convolution cannot apply its own prologue without repeating it for every tap. So prologues go
    to two scratch maps in turn, written by the preceding convolution where that can be arranged.
    """

    def __init__(
        self, plan: Plan, layers: Mapping[str, Layer], x: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> None:
        self.plan, self.layers, self.x, self.labels = plan, layers, x, labels
        buffers: dict[int, Tensor] = {}
        for value, buffer in plan.buffers.items():
            if buffer not in buffers:
                channels = padded(value.channels * (2 if value == plan.input else 1))
                kind = torch.float32 if value == plan.output else dtype
                buffers[buffer] = allocate((len(x), *value[2:], channels), kind, x.device)
        self.maps = {value: buffers[buffer] for value, buffer in plan.buffers.items()}
        self.readers = Counter(value for op in plan.operations for value in op.reads)
        scratch = [allocate((len(x) * largest_map(plan),), dtype, x.device) for _ in range(2)]
        self.bytes = sum(tensor.nbytes for tensor in (*buffers.values(), *scratch))
        self.prepared: dict[Conv, Tensor] = {}
        for conv, flat in zip(filter(self.needs_scratch, plan.convs), cycle(scratch), strict=False):
            source, operands = self.maps[conv.source], flat.view(layers[conv.name].weight.dtype)
            self.prepared[conv] = operands[: source.numel()].view(source.shape)
        self.statistics: dict[Value, Tensor | None] = {}
        self.served: set[Conv] = set()  # those whose prologue an earlier convolution runs

    def needs_scratch(self, conv: Conv) -> bool:
        return conv.has_prologue

    def launches(self, output: Tensor, card: Card, choose: Chooser) -> list[Action]:
        plan, maps = self.plan, self.maps
        launches: list[Action] = [partial(ingest, self.x, maps[plan.input], *plan.input_map)]
        for index, op in enumerate(plan.operations):
            if not isinstance(op, Conv):
                launches.append(partial(resize, maps[op.source], maps[op.target]))
                continue
            if op in self.prepared and op not in self.served:
                launches.append(self._prologue(op))
            added, self.statistics[op.target] = self.conv_launches(index, card, choose)
            launches += added
        planes = maps[plan.output][..., : plan.output.channels].permute(0, 3, 1, 2)
        return [*launches, partial(output.copy_, planes)]  # type: ignore[list-item]

    def conv_launches(self, index: int, card: Card, choose: Chooser) -> Launches:
        bound = self.bound_conv(index)
        if reader := self._next_reader(index):
            self.served.add(reader)
        return launches_for(bound, choose(bound, card), card)

    def bound_conv(self, index: int) -> BoundConv:
        conv, reader = self.plan.operations[index], self._next_reader(index)
        assert isinstance(conv, Conv)
        layer, source = self.layers[conv.name], self.prepared.get(conv, self.maps[conv.source])
        epilogue = Epilogue(
            bias=layer.bias,
            residuals=tuple(self.maps[value] for value in conv.residuals),
            activation=self.plan.activation,
            activates=conv.activate_output,
            target=self.maps[conv.target],
            stores=reader is None or bool(reader.norm) or self.readers[conv.target] > 1,
        )
        return BoundConv(
            conv,
            Convolution(source, layer.weight, conv.dilation, conv.circular, layer.scales),
            epilogue,
            None
            if reader is None
            else NextPrologue(self.norm(reader), reader.activate_input, self.prepared[reader]),
        )

    def _next_reader(self, index: int) -> Conv | None:
        """The next layer with a prologue, if that is pointwise and applies to this target."""
        writer, *later = self.plan.operations[index:]
        for op in later:
            if isinstance(op, Conv) and op in self.prepared:
                return op if op.source == writer.target and not op.pool else None
        return None

    def norm(self, conv: Conv) -> Norm | None:
        table = self.layers[conv.name].norm
        return None if table is None else Norm(table, self.labels, conv.source.channels)

    def _prologue(self, conv: Conv) -> Action:
        statistics = self.statistics[conv.source] if conv.norm else None
        common = self.maps[conv.source], self.prepared[conv], self.norm(conv), statistics
        if conv.pool:
            assert not conv.activate_input
            return partial(pool, *common, conv.pool == "max")
        return partial(prologue, *common, self.plan.activation, conv.activate_input)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
