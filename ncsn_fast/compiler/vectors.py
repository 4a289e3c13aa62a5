"""Values that are the same at every pixel: a norm's gains, a bias, a time embedding."""

import math
from typing import Any, NamedTuple

import torch

from ncsn_fast.compiler.operations import padded
from ncsn_fast.compiler.sums import as_sum
from ncsn_fast.compiler.views import view_of
from ncsn_fast.recording.graph import Input, Node, call, converted, literal_node, reshaped
from ncsn_fast.recording.shapes import aten


class Vector(NamedTuple):
    """One value for each image and channel. Image n has the values `table[labels[n]]`.

    With no labels, the table has one row for all images. A lookup in the weights is kept as a table
    and labels, so that kernels read the table directly and no step has to gather from it.
    """

    table: Node  # float32 [rows, C]
    labels: Node | None = None  # int64 [N]


Factor = float | Vector


def lookup_of(node: Node) -> tuple[Node, Node] | None:
    """The constant table and the index, if the node is `table[index]`."""
    if node.is_constant or not node.is_a(aten.embedding, aten.index) or len(node.inputs) != 2:
        return None
    table, index = node.inputs
    is_by_rows = node.is_a(aten.embedding) or len(node.args[1]) == 1
    is_list = len(index.shape) == 1 and index.dtype in (torch.int32, torch.int64)
    return (table, index) if table.is_constant and is_by_rows and is_list else None


def argument_behind(index: Node) -> Input | None:
    """The module's integer argument that this index is, reshaped or repeated."""
    while index.is_a(aten.to, aten.reshape, aten.expand):
        index = index.args[0]
    return index if isinstance(index, Input) and not index.dtype.is_floating_point else None


class Vectors:
    """Makes and combines the vectors for a batch size of `images`."""

    def __init__(self, images: int, device: torch.device) -> None:
        self.images, self.device = images, device
        self.own_row = literal_node(torch.arange(images, device="cpu"), device)

    def of(self, node: Node, ndim: int, channels: int) -> Vector | None:
        """The node as a `Vector`, or None if it is not one.

        The node is read as it broadcasts against a tensor [N, C, ...] of `ndim` dimensions.
        """
        rows, columns, *rest = (1,) * (ndim - len(node.shape)) + node.shape
        fits = len(node.shape) <= ndim and rows in (1, self.images) and columns in (1, channels)
        if not fits or math.prod(rest) != 1 or not node.dtype.is_floating_point:
            return None
        if not node.is_constant and (found := self._from_lookups(node, ndim, channels)):
            return found
        table = _widened(reshaped(node, rows, columns), rows, channels)
        return Vector(table, None if rows == 1 else self.own_row)

    def _from_lookups(self, node: Node, ndim: int, channels: int) -> Vector | None:
        """The node as a `Vector` with a constant table, or else None.

        The node must be some columns of an embedding lookup, or a sum or product of such columns.
        """
        view = view_of(node)
        lookup = lookup_of(view.base) if view.base.is_a(aten.embedding) else None
        if lookup and argument_behind(lookup[1]):  # each call checks an argument's range
            (table, index), meta = lookup, view.meta[(None,) * (ndim - len(node.shape))]
            width, start, step = table.shape[1], meta.storage_offset(), meta.stride(1)
            columns = meta.shape[1] if step else 1
            end = start + step * (columns - 1) + 1
            is_by_rows = len(meta) == index.shape[0] and (len(meta) == 1 or meta.stride(0) == width)
            if not is_by_rows or end > width:
                return None
            part = call(aten.slice.Tensor, table, 1, start, end, step or 1)
            index = converted(index, torch.int64)
            index = (
                index
                if len(meta) == self.images
                else call(aten.expand.default, index, [self.images])
            )
            return Vector(_widened(part, table.shape[0], channels), index)
        if view.base is not node:
            is_reshape = view.keeps_order and len(view.base.shape) == 2 <= len(node.shape) == ndim
            same = is_reshape and view.base.shape == node.shape[:2]
            return self._from_lookups(view.base, 2, channels) if same else None
        total = as_sum(node)
        if not total and not (node.is_a(aten.mul) and len(node.inputs) == 2):
            return None
        found = {source: self.of(source, ndim, channels) for source in node.inputs}
        parts = {n: v for n, v in found.items() if v and v.table.is_constant}
        if len(parts) < len(found):
            return None
        result: Any = total.offset if total else self.times(*map(parts.__getitem__, node.inputs))
        for source, factor in total.terms if total else ():
            result = self.plus(result, self.times(parts[source], factor))
        return result  # type: ignore[no-any-return]

    def plus(self, a: Factor, b: Factor) -> Factor:
        return self._combined(aten.add.Tensor, a, b, neutral=0)

    def times(self, a: Factor, b: Factor) -> Factor:
        return self._combined(aten.mul.Tensor, a, b, neutral=1)

    def _combined(self, op: Any, a: Factor, b: Factor, neutral: float) -> Factor:
        if not isinstance(a, Vector):
            if not isinstance(b, Vector):
                return a * b if neutral else a + b
            a, b = b, a
        if not isinstance(b, Vector):
            return a if b == neutral else Vector(call(op, a.table, b), a.labels)
        tables, index = self.aligned([a, b])
        return Vector(call(op, *tables), index)

    def aligned(self, vectors: list[Vector]) -> tuple[list[Node], Node | None]:
        """Give the vectors' tables the same rows. Returns them, and one index that serves all."""
        indexed = {(v.labels, v.table.shape[0]) for v in vectors if v.labels is not None}
        if len(indexed) > 1 or (indexed and not all(v.table.is_constant for v in vectors)):
            indexed = {(self.own_row, self.images)}
            vectors = [Vector(self.rows_of(vector)) for vector in vectors]
        index, rows = next(iter(indexed), (None, 1))
        return [_widened(v.table, rows, v.table.shape[1]) for v in vectors], index

    def rows_of(self, vector: Vector) -> Node:
        """The vector's values as a node [N, C], or [1, C] if all images share them."""
        if vector.labels in (None, self.own_row):
            return vector.table
        return call(aten.embedding.default, vector.table, vector.labels)

    def as_vector(self, factor: Factor, channels: int) -> Vector:
        if isinstance(factor, Vector):
            return factor
        options = {"dtype": torch.float32, "device": self.device}
        return Vector(call(aten.full.default, [1, channels], float(factor), **options))


def _widened(table: Node, rows: int, channels: int) -> Node:
    table = converted(table, torch.float32)
    is_full = table.shape == (rows, channels)
    return table if is_full else call(aten.expand.default, table, [rows, channels])


def with_padded_channels(table: Node) -> Node:
    """The table with its last dimension padded by zeros to the size that the kernels read."""
    missing = padded(table.shape[-1]) - table.shape[-1]
    return call(aten.pad.default, table, [0, missing]) if missing else table
