"""Finds the shape and type of an operation's result without its operands' values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten
META = torch.device("meta")
NESTED = (list, tuple, dict)

# torch's shape rules for these are in Python, and their first use imports its whole compiler, which
# takes over a second. On small operands it is quicker to run them. Values decide no shape here.
QUICK_TO_RUN = {
    *(aten.mean, aten.var, aten.var_mean, aten.stack, aten.cat, aten.embedding, aten.pad),
    *(aten.avg_pool2d, aten.max_pool2d, aten.upsample_bilinear2d, aten.elu, aten.leaky_relu),
}
MOST_VALUES_TO_RUN_ON = 2**22
# Their schemas do not say that they can return their operand, or a view of it.
UNDECLARED_ALIASES = {aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.type_as}
UNDECLARED_ALIASES |= {aten.atleast_1d, aten.atleast_2d, aten.atleast_3d, aten.broadcast_to}
UNDECLARED_ALIASES |= {aten.broadcast_tensors, aten.meshgrid, aten.einsum}


def meta_like(tensor: Tensor, device: torch.device | str = META) -> Tensor:
    """A tensor with the same shape, strides and type, and no values."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def replaced(values: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a list or dict, with `replace` applied to each instance of `kind`, at any depth."""
    if type(values) is dict:
        return values and dict(zip(values, replaced(values.values(), kind, replace), strict=True))
    return [
        replace(v)
        if isinstance(v, kind)
        else replaced(v, kind, replace)
        if type(v) in NESTED and v
        else v
        for v in values
    ]


def found_in(values: Any, kind: Any) -> list[Any]:
    """The instances of `kind` in a list, tuple or dict, at any depth."""
    found = []
    for value in values.values() if type(values) is dict else values:
        if isinstance(value, kind):
            found.append(value)
        elif type(value) in NESTED and value:
            found += found_in(value, kind)
    return found


def as_key(value: Any) -> Hashable:
    """A hashable form of the arguments, in which 1, 1.0 and True differ.

    A tensor counts only by its shape, strides and dtype.
    """
    if (kind := type(value)) in NESTED:
        items = value.items() if kind is dict else value
        return tuple([item if type(item) is int else as_key(item) for item in items])
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return repr(value) if kind is bool or isinstance(value, float | np.generic) else value


@cache
def may_alias(op: Any) -> bool:
    """Whether the result may share an operand's memory."""
    schema = getattr(op, "_schema", None)
    return schema is not None and (
        op.is_view or schema.is_mutable or op.overloadpacket in UNDECLARED_ALIASES
    )


def run_on_meta(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The operation's result on meta tensors. Layers repeat, so the results' shapes are cached."""
    if may_alias(op) and not op._schema.is_mutable:
        return op(*args, **kwargs)
    cached = _cache_entry(op, as_key([args, kwargs]), torch.get_default_dtype())
    if not cached:
        result = _run_on_zeros(op, args, kwargs)
        result = op(*args, **kwargs) if result is None else result
        cached[:] = replaced([result], Tensor, meta_like)
    return args[0] if may_alias(op) else replaced(cached, Tensor, meta_like)[0]


@lru_cache(maxsize=4096)
def _cache_entry(*key: Hashable) -> list[Any]:
    """The cache's list for this key. It starts empty, and the caller fills it."""
    return []


def _run_on_zeros(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A tensor like the operation's result, found by a quick run on the CPU, or else None."""
    operands, packet = found_in([args, kwargs], Tensor), getattr(op, "overloadpacket", None)
    if op is aten.conv2d.default and args[0].ndim == 4:  # an empty batch takes no time
        x, *rest = replaced(args, Tensor, lambda t: meta_like(t[:0] if t is args[0] else t, "cpu"))
        shape = len(args[0]), *op(x, *rest, **kwargs).shape[1:]
        is_last = any(t.stride(1) == 1 and not t.is_contiguous() for t in args[:2])
        layout = torch.channels_last if is_last else torch.contiguous_format
        return torch.empty(shape, dtype=x.dtype, device=META, memory_format=layout)
    by_numbers = packet is aten.index and all(t.dtype == torch.int64 for t in operands[1:])
    is_quick = packet in QUICK_TO_RUN or torch.Tag.pointwise in getattr(op, "tags", ())
    if (is_quick or by_numbers) and all(t.numel() <= MOST_VALUES_TO_RUN_ON for t in operands):
        zeros = replaced([args, kwargs], Tensor, lambda t: meta_like(t, "cpu").zero_())
        with suppress(RuntimeError):  # such as a whole number divided by zero
            return op(*zeros[0], **zeros[1])
    return None
