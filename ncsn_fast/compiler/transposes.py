"""For each fused operation, the operations that take a gradient from its target to its inputs."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from ncsn_fast.compiler.attention import attention
from ncsn_fast.compiler.gradient_operations import (
    NORM_COEFFICIENTS,
    MaxPoolGradient,
    NormGradient,
    PixelSums,
    PointwiseGradient,
    Term,
    WeightGradient,
)
from ncsn_fast.compiler.operations import Attention, Conv, Filter, Norm, Resize, Value, padded
from ncsn_fast.compiler.patterns import box_taps
from ncsn_fast.compiler.plan import Operation
from ncsn_fast.compiler.pullback import pulled_back
from ncsn_fast.compiler.tape import Tape, placeholder
from ncsn_fast.compiler.vectors import with_padded_channels
from ncsn_fast.recording.graph import Node, call, call_with_result, literal_node, reshaped
from ncsn_fast.recording.shapes import aten


def transpose(op: Operation, gradient: Term, tape: Tape) -> None:
    """Add to the tape the backward pass of `op`, given the gradient of its target."""
    match op:
        case Conv():
            _conv(op, gradient, tape)
        case Filter():
            tape.add_to_value(op.source, _filter(op, gradient.value, tape), gradient.factor)
        case Resize():
            tape.add_to_value(op.source, _resize(op, gradient.value, tape), gradient.factor)
        case Attention():
            _attention(op, gradient, tape)
        case _:
            raise NotImplementedError(f"'{op}' has no backward pass")


def _filter(op: Filter, gradient: Value, tape: Tape) -> Value:
    """Backpropagate through a filter, by one with flipped taps and `up` and `down` exchanged."""
    size, target = op.taps.shape[0], tape.new_value(*op.source.shape)
    taps, pad = call(aten.flip.default, op.taps, [0, 1]), size - 1 - op.pad
    return tape.emit(Filter(gradient, target, taps, op.down, op.up, pad))


def _resize(op: Resize, gradient: Value, tape: Tape) -> Value:
    """Backpropagate through a bilinear resize, by two matrix products in PyTorch.

    PyTorch's own backward pass for it is not deterministic on a GPU.
    """

    def shares(source: int, target: int) -> Node:
        identity = torch.eye(source, dtype=torch.float32, device="cpu")[None]
        matrix = F.interpolate(identity, target, mode="linear", align_corners=True)[0]
        return literal_node(matrix, tape.device)

    images, (channels, height, width) = tape.plan.images, op.source.shape
    x = call(aten.permute.default, tape.exported(gradient), [0, 2, 3, 1])
    x = reshaped(x, images, gradient.height, gradient.width * channels)
    x = call(aten.matmul.default, shares(height, gradient.height), x)
    x = reshaped(x, images, height, gradient.width, channels)
    x = call(aten.matmul.default, shares(width, gradient.width), x)
    return tape.ingested(call(aten.permute.default, x, [0, 3, 1, 2]))


def _attention(op: Attention, gradient: Term, tape: Tape) -> None:
    """Backpropagate through attention, by PyTorch's autograd."""
    tensors = {value: tape.exported(value) for value in dict.fromkeys(op.reads)}
    maps, upstream = [tensors[value] for value in op.reads], tape.exported(gradient.value)
    result = call_with_result(attention, [*maps, op.heads, op.scale], {}, upstream.meta)
    wanted = {tensors[value]: value for value in tensors if value in tape.varying}
    for tensor, found in pulled_back({result: upstream}, list(tensors.values()), wanted).items():
        tape.add_to_value(wanted[tensor], tape.ingested(found), gradient.factor)


def _conv(conv: Conv, gradient: Term, tape: Tape) -> None:
    if conv.after:
        through = PointwiseGradient(
            gradient,
            tape.new_value(*conv.target.shape),
            source=conv.target,
            activation=conv.after,
            source_is_activated=True,
        )
        gradient = Term(tape.emit(through))
    gradient = gradient._replace(factor=gradient.factor * conv.scale)
    for residual in conv.residuals:
        tape.add_to_value(residual, *gradient)
    if conv.bias in tape.varying:
        _bias(conv, gradient, tape)
    if conv.halve:
        gradient = gradient._replace(value=_doubled(gradient.value, conv.source, tape))
    if conv.weight in tape.varying:
        _weight(conv, gradient, tape)
    if not tape.varying.isdisjoint([*conv.sources, *conv.norm_operands]):
        is_last = not conv.has_prologue and len(conv.sources) == 1
        if conv.weight:
            addends = tape.take_addends(conv.sources[0], of_one_factor=True) if is_last else ()
            gradient = _products(conv, conv.weight, gradient, addends, tape)
        _prologue(conv, gradient, tape)


def _bias(conv: Conv, gradient: Term, tape: Tape) -> None:
    sums = tape.emit(PixelSums(gradient.value, tape.new_value(conv.target.channels, 1, 1)))
    rows = tape.true_gradient(tape.exported(sums), gradient.factor)
    rows = reshaped(rows, *rows.shape[:2])
    if conv.bias.shape[0] == 1:
        rows = call(aten.sum.dim_IntList, rows, [0], True)
    tape.add_to_node(conv.bias, with_padded_channels(rows))


def _doubled(gradient: Value, like: Value, tape: Tape) -> Value:
    """Backpropagate through a 2x2 mean, to the height and width of `like`."""
    if (key := (gradient, like.height, like.width)) not in tape.doubled:
        target = tape.new_value(gradient.channels, like.height, like.width)
        taps = box_taps(2, 0.25, tape.device)
        tape.doubled[key] = tape.emit(Filter(gradient, target, taps, up=2, down=1, pad=1))
    return tape.doubled[key]


def _weight(conv: Conv, gradient: Term, tape: Tape) -> None:
    assert conv.weight
    in_order = with_padded_channels(call(aten.permute.default, conv.weight, [2, 3, 1, 0]))
    if conv.pool:
        pooled = _pooled(conv.sources[0], conv.pool, tape, norm=conv.norm)
        conv = replace(conv, sources=(pooled,), norm=None, pool=None)
    tape.operations.append(WeightGradient(conv, gradient, tensor := placeholder(in_order.shape)))
    tape.varying.add(in_order)
    tape.add_to_node(in_order, tensor)


def _products(
    conv: Conv, weight: Node, gradient: Term, addends: tuple[Term, ...], tape: Tape
) -> Term:
    """Backpropagate through the convolution itself to its input, and add `addends`.

    This is the same convolution on transposed and flipped weights. The gradient's factor is folded
    into them.
    """
    factor = addends[0].factor if addends else 1.0
    weight = call(aten.flip.default, call(aten.transpose.int, weight, 0, 1), [2, 3])
    if factor != gradient.factor:
        weight = call(aten.mul.Tensor, weight, gradient.factor / factor)
    target = tape.new_value(*conv.source.shape)
    transposed = Conv(
        (gradient.value,),
        target,
        weight,
        _no_bias(target, tape),
        dilation=conv.dilation,
        circular=conv.circular,
        reads_doubled=conv.halve and conv.kernel > 1 and not conv.circular,
        residuals=tuple(term.value for term in addends),
    )
    return Term(tape.emit(transposed), factor)


def _prologue(conv: Conv, gradient: Term, tape: Tape) -> None:
    """Backpropagate through the pool, activation, norm and concatenation before a convolution."""
    value, factor = gradient
    if conv.pool == "max":
        value = tape.emit(MaxPoolGradient(conv.sources[0], value, tape.new_value(*value.shape)))
    elif conv.pool:
        value = _pooled(value, conv.pool, tape)  # a mean is its own transpose
    if not (conv.norm or conv.before or len(conv.sources) > 1):
        tape.add_to_value(conv.sources[0], value, factor)
        return
    coefficients, first = _norm(conv, Term(value, factor), tape) if conv.norm else None, 0
    for source in conv.sources:
        if source in tape.varying:
            through = PointwiseGradient(
                Term(value, factor),
                tape.new_value(*source.shape),
                tape.take_addends(source),
                source if conv.norm or conv.before else None,
                conv.before,
                coefficients,
                first,
            )
            tape.add_to_value(source, tape.emit(through))
        first += source.channels


def _norm(conv: Conv, gradient: Term, tape: Tape) -> Value:
    """Emit a `NormGradient`, add any gradient of the norm's table, and return the coefficients."""
    assert conv.norm
    target = tape.new_value(conv.source.channels, 1, len(NORM_COEFFICIENTS))
    coefficients, (table, labels, *_) = (
        tape.emit(NormGradient(conv, gradient.value, target)),
        conv.norm,
    )
    if table in tape.varying:
        rows = tape.true_gradient(tape.exported(coefficients), gradient.factor)
        rows = call(aten.transpose.int, reshaped(rows, *rows.shape[:2], target.width), 1, 2)
        rows = with_padded_channels(
            call(aten.slice.Tensor, rows, 1, NORM_COEFFICIENTS.index("gain"))
        )
        labels = labels or call(aten.new_zeros.default, rows, rows.shape[:1], dtype=torch.int64)
        zeros = call(aten.new_zeros.default, rows, table.shape)
        tape.add_to_node(table, call(aten.index_add.default, zeros, 0, labels, rows))
    return coefficients


def _pooled(source: Value, pool: str, tape: Tape, norm: Norm | None = None) -> Value:
    target = tape.new_value(*source.shape)
    return tape.emit(Conv((source,), target, None, _no_bias(target, tape), norm, pool=pool))


def _no_bias(target: Value, tape: Tape) -> Node:
    shape = [1, padded(target.channels)]
    return call(aten.zeros.default, shape, dtype=torch.float32, device=tape.device)
