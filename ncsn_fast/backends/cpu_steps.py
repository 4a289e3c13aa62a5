"""A plan's operations as the steps that csrc/cpu/bindings.cpp reads."""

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
from ncsn_fast.compiler.operations import Attention, Conv, Export, Filter, Ingest, Resize
from ncsn_fast.compiler.plan import Operation
from ncsn_kernels import _cpu  # type: ignore[attr-defined]

# G for the points 0, 1, -1, 2, -2 and infinity.
WINOGRAD_G = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
RESIDUALS = "first_residual", "second_residual"
KINDS = {
    Ingest: _cpu.Kind.ingest,
    Conv: _cpu.Kind.conv,
    Resize: _cpu.Kind.resize,
    Filter: _cpu.Kind.filter,
    Attention: _cpu.Kind.attention,
    Export: _cpu.Kind.export,
    NormGradient: _cpu.Kind.norm_gradient,
    PointwiseGradient: _cpu.Kind.pointwise_gradient,
    MaxPoolGradient: _cpu.Kind.max_pool_gradient,
    PixelSums: _cpu.Kind.pixel_sums,
    WeightGradient: _cpu.Kind.weight_gradient,
}

Step = dict[str, Any]


def active_points(kernel: int, form: Conv | Packing) -> list[int]:
    """A 1x1 kernel is zero at 0 and infinity. A 2x2 mean cancels -1, and so do doubled pixels.

    A 1x1 kernel with no such mean gains nothing from Winograd, and has no points.
    """
    idle = (0, 5) * (kernel == 1) + (2,) * (form.halve or form.reads_doubled)
    return [p for p in range(len(WINOGRAD_G)) if p not in idle and (kernel == 3 or form.halve)]


def panel_blocks(outputs: int, isa: Any) -> int:
    """How many blocks of output channels one product takes at a time."""
    blocks = -(-outputs // isa.lanes)
    return max(count for count in range(1, isa.panel_blocks + 1) if blocks % count == 0)


def steps_of(op: Operation, operands: Operands, isa: Any) -> list[Step]:
    step = {"kind": KINDS[type(op)]} | {k: v for k, v in vars(op).items() if v is not None}
    if isinstance(op, Ingest | Export | WeightGradient):
        tensor = operands.tensors[op.tensor]
        step |= {"tensor": tensor.data_ptr(), "strides": tensor.stride()}
    match op:
        case Conv():
            return _conv_steps(op, step, operands, isa)
        case Attention():
            step |= dict(zip(("source", *RESIDUALS), op.reads, strict=True))
        case Filter():
            taps = operands.tensors[op.taps]
            step |= {"taps": taps.data_ptr(), "size": len(taps)}
        case NormGradient():
            step |= _reading(op.conv, operands)
        case PointwiseGradient():
            step |= dict(zip(RESIDUALS, (term.value for term in op.addends), strict=False))
            step["factors"] = [*(term.factor for term in op.addends), 0, 0][: len(RESIDUALS)]
            step["gradient"], step["scale"] = op.gradient
            step["before"] = _activation(op.activation)
        case WeightGradient(conv):
            step |= _reading(conv, operands) | {
                "dilation": conv.dilation,
                "circular": conv.circular,
            }
            step["target"], step["scale"] = step.pop("gradient")
            step["active"] = _positions(list(range(len(WINOGRAD_G))) if conv.kernel == 3 else [])
    return [step]


def _conv_steps(conv: Conv, step: Step, operands: Operands, isa: Any) -> list[Step]:
    steps, reading = [], _reading(conv, operands)
    if conv.pool:
        # All pools of one shape share a buffer.
        pooled = conv.source._replace(number=-1) if conv.weight else conv.target
        steps = [reading | {"kind": getattr(_cpu.Kind, f"{conv.pool}_pool"), "target": pooled}]
        if not conv.weight:
            return steps
        reading = {"source": pooled}
    bias = operands.tensors[conv.bias]
    step |= dict(zip(RESIDUALS, conv.residuals, strict=False)) | {
        "after": _activation(conv.after),
        "weights": operands.layers[conv].weight.data_ptr() if conv.weight else 0,
        "bias": bias.data_ptr(),
        "bias_step": bias.stride(0) * (len(bias) > 1),
        "active": _positions(active_points(conv.kernel, conv)),
        "panel_blocks": panel_blocks(conv.target.channels, isa),
    }
    return [*steps, step | reading]


def _reading(conv: Conv, operands: Operands) -> Step:
    """Its sources, its norm and its first activation."""
    step: Step = dict(zip(("source", "appended"), conv.sources, strict=False))
    step["before"] = _activation(conv.before)
    if conv.norm:
        table, index = operands.tensors[conv.norm.table], conv.norm.labels
        step |= conv.norm._asdict() | {"rows": len(table), "columns": table.shape[2]}
        step["table"] = table.data_ptr()
        step["labels"] = operands.tensors[index].data_ptr() if index else 0
    return step


def _activation(name: str | None) -> Any:
    return getattr(_cpu.Activation, name or "none")


def _positions(points: list[int]) -> int:
    """A bit for each position of a tile whose row and column are both among the points."""
    return sum(1 << (len(WINOGRAD_G) * row + col) for row in points for col in points)
