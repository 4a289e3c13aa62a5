"""A plan's operations as the structs of csrc/cpu/types.h, which the C++ kernels run."""

from collections.abc import Sequence
from typing import Any

from ncsn_fast.backends.interface import Packing
from ncsn_fast.backends.program import Operands
from ncsn_fast.compiler.gradient_operations import (
    MaxPoolGradient,
    NormGradient,
    PixelSums,
    PointwiseGradient,
    WeightGradient,
)
from ncsn_fast.compiler.operations import (
    MOST_RESIDUALS,
    Attention,
    Conv,
    Export,
    Filter,
    Ingest,
    Resize,
    Value,
)
from ncsn_fast.compiler.plan import Operation, Plan
from ncsn_fast.recording.graph import Node
from ncsn_kernels import _cpu  # type: ignore[attr-defined]

Kind = _cpu.Kind
# Winograd's weight transform G, for the points 0, 1, -1, 2, -2 and infinity.
WINOGRAD_G = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)


def active_points(kernel: int, form: Conv | Packing) -> list[int]:
    """The Winograd points whose products this convolution needs, as rows of `WINOGRAD_G`.

    A 1x1 kernel is zero at 0 and infinity. A 2x2 mean cancels -1, and so do doubled pixels. A 1x1
    kernel with no such mean gains nothing from Winograd, and has no points.
    """
    idle = (0, 5) * (kernel == 1) + (2,) * (form.halve or form.reads_doubled)
    return [p for p in range(len(WINOGRAD_G)) if p not in idle and (kernel == 3 or form.halve)]


def panel_blocks(outputs: int, isa: Any) -> int:
    """The size of a panel: how many vectors of output channels one product takes at a time."""
    blocks = -(-outputs // isa.lanes)
    return max(count for count in range(1, isa.panel_blocks + 1) if blocks % count == 0)


class Steps:
    """Turns a plan's operations into C++ ones, which point into the operands' memory."""

    def __init__(self, plan: Plan, operands: Operands, isa: Any) -> None:
        self.plan, self.operands, self.isa = plan, operands, isa
        self.buffers = dict(plan.buffers)

    def of(self, op: Operation) -> list[Any]:
        if isinstance(op, Conv):
            return self._conv(op)
        step = _cpu.Operation()
        match op:
            case Ingest():
                step.kind, step.target = Kind.ingest, self._map(op.target)
                step.tensor = self._tensor(op.tensor, op.centre, op.scale)
            case Export():
                step.kind, step.source = Kind.export, self._map(op.source)
                step.tensor = self._tensor(op.tensor)
            case Resize():
                step = self._between(Kind.resize, op.source, op.target)
            case PixelSums():
                step = self._between(Kind.pixel_sums, op.source, op.target)
            case Attention():
                queries, *keys_and_values = op.reads
                step = self._between(Kind.attention, queries, op.target)
                step.heads, step.scale = op.heads, op.scale
                self._set_residuals(step, keys_and_values)
            case Filter():
                step = self._between(Kind.filter, op.source, op.target)
                taps, own = self.operands.tensors[op.taps], step.filter
                own.taps, own.size = taps.data_ptr(), len(taps)
                own.up, own.down, own.pad = op.up, op.down, op.pad
            case NormGradient():
                step = self._reading(Kind.norm_gradient, op.conv, op.target)
                step.gradient = self._map(op.gradient)
            case MaxPoolGradient():
                step = self._between(Kind.max_pool_gradient, op.source, op.target)
                step.gradient = self._map(op.gradient)
            case PointwiseGradient():
                step = self._pointwise_gradient(op)
            case WeightGradient(conv):
                step = self._reading(Kind.weight_gradient, conv, op.gradient.value)
                step.tensor, step.scale = self._tensor(op.tensor), op.gradient.factor
                step.active = _positions(range(len(WINOGRAD_G)) if conv.kernel == 3 else [])
        return [step]

    def _conv(self, conv: Conv) -> list[Any]:
        """The steps of a fused convolution. A pool before it is a step of its own."""
        pools, step = [], self._reading(Kind.conv, conv, conv.target)
        if conv.pool:
            # All pools of one shape share a buffer.
            pooled = conv.source._replace(number=-1) if conv.weight else conv.target
            kind = Kind.max_pool if conv.pool == "max" else Kind.mean_pool
            pools = [self._reading(kind, conv, pooled)]
            if not conv.weight:
                return pools
            step = self._between(Kind.conv, pooled, conv.target)
            step.dilation, step.circular = conv.dilation, conv.circular
        bias = self.operands.tensors[conv.bias]
        step.bias, step.bias_step = bias.data_ptr(), bias.stride(0) * (len(bias) > 1)
        step.weights = self.operands.layers[conv].weight.data_ptr() if conv.weight else 0
        step.active = _positions(active_points(conv.kernel, conv))
        step.panel_blocks = panel_blocks(conv.target.channels, self.isa)
        step.halve, step.scale, step.after = conv.halve, conv.scale, _activation(conv.after)
        step.emits_statistics = conv.emits_statistics
        self._set_residuals(step, conv.residuals)
        return [*pools, step]

    def _pointwise_gradient(self, op: PointwiseGradient) -> Any:
        step = self._between(Kind.pointwise_gradient, op.source, op.target)
        step.gradient, step.scale = self._map(op.gradient.value), op.gradient.factor
        step.coefficients, step.first_channel = self._map(op.coefficients), op.first_channel
        step.before, step.source_is_activated = _activation(op.activation), op.source_is_activated
        step.factors = [*(term.factor for term in op.addends), 0, 0][:MOST_RESIDUALS]
        self._set_residuals(step, [term.value for term in op.addends])
        return step

    def _reading(self, kind: Any, conv: Conv, target: Value) -> Any:
        """Make a step with the same sources, norm, activation and padding as the convolution."""
        first, appended, *_ = *conv.sources, None
        step, tensors = self._between(kind, first, target), self.operands.tensors
        step.appended, step.before = self._map(appended), _activation(conv.before)
        step.dilation, step.circular = conv.dilation, conv.circular
        if conv.norm:
            norm, table = step.norm, tensors[conv.norm.table]
            norm.table, norm.rows, norm.columns = table.data_ptr(), len(table), table.shape[2]
            norm.labels = tensors[conv.norm.labels].data_ptr() if conv.norm.labels else 0
            norm.groups, norm.epsilon = conv.norm.groups, conv.norm.epsilon
        return step

    def _between(self, kind: Any, source: Value | None, target: Value) -> Any:
        step = _cpu.Operation()
        step.kind, step.source, step.target = kind, self._map(source), self._map(target)
        return step

    def _set_residuals(self, step: Any, values: Sequence[Value]) -> None:
        step.residuals = [self._map(value) for value in (*values, None, None)[:MOST_RESIDUALS]]
        step.residual_count = len(values)

    def _map(self, value: Value | None) -> Any:
        """Describe a feature map to C++. None gives a map with no channels, which means absent."""
        found = _cpu.Map()
        if value is not None:
            found.buffer = self.buffers.setdefault(value, len(self.buffers))
            found.channels, found.height, found.width = value.shape
            found.blocks = -(-value.channels // self.isa.lanes)
            found.lasting = value in self.plan.lasting
        return found

    def _tensor(self, node: Node, centre: float = 0, scale: float = 1) -> Any:
        found, tensor = _cpu.Tensor(), self.operands.tensors[node]
        found.values, found.strides = tensor.data_ptr(), tensor.stride()
        found.centre, found.scale = centre, scale
        return found


def _activation(name: str | None) -> Any:
    return getattr(_cpu.Activation, name or "none")


def _positions(points: Sequence[int]) -> int:
    """A bit mask of the positions in a 6x6 tile whose row and column are both among the points."""
    return sum(1 << (len(WINOGRAD_G) * row + col) for row in points for col in points)
