"""Covers a graph with fused operations, working back from its outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch

from ncsn_fast.compiler import patterns
from ncsn_fast.compiler.attention import attention
from ncsn_fast.compiler.norms import FoundNorm, NormFinder
from ncsn_fast.compiler.operations import (
    MOST_RESIDUALS,
    Attention,
    Conv,
    Export,
    Filter,
    Ingest,
    Norm,
    Resize,
    Value,
)
from ncsn_fast.compiler.plan import Operation
from ncsn_fast.compiler.sums import as_sum
from ncsn_fast.compiler.vectors import Factor, Vectors, with_padded_channels
from ncsn_fast.recording.fir import upfirdn2d
from ncsn_fast.recording.graph import Node, call, converted, ordered
from ncsn_fast.recording.shapes import aten

MOST_TERMS_TO_TRY = 6


class Summands(NamedTuple):
    """A node as `bias` plus each map times its factor."""

    maps: list[tuple[Node, float]]
    bias: Factor = 0


class Fuser:
    """Chooses the fused operations for a graph, at a batch size of `images`.

    A node that only one fused operation reads may be computed inside it, and never be stored.
    """

    def __init__(self, outputs: Sequence[Node], images: int, device: torch.device) -> None:
        self.outputs, self.images, self.device = outputs, images, device
        self.nodes = [node for node in ordered(outputs) if not node.is_constant]
        self.uses = Counter([*outputs, *(source for node in self.nodes for source in node.inputs)])
        self.vectors = Vectors(images, device)
        self.norms = NormFinder(self.vectors)
        # Only what follows a convolution is fused. The image itself must not be rounded to fp16.
        self.features: set[Node] = set()
        for node in self.nodes:
            self.norms.follow(node)
            if self._convolution(node) or not self.features.isdisjoint(node.inputs):
                self.features.add(node)
        self.values: dict[Node, Value] = {}  # the nodes that fused operations read or write
        self.as_tensors: set[Node] = set()  # those that are read as ordinary tensors
        self.normalised: set[Value] = set()
        self.numbers = count()

    def run(self) -> list[Operation]:
        """Return the fused operations, in an order in which they can run.

        PyTorch is left to compute the tensors between them.
        """
        self._want(*self.outputs)
        backwards: list[Operation] = []
        for node in reversed(self.nodes):
            if node not in self.values and node not in self.as_tensors:
                continue
            operation = self._fuse(node) if self._is_feature_map(node) else None
            is_fused = operation is not None
            if is_fused and node in self.as_tensors:
                backwards.append(Export(self.values[node], node))
            if node in self.values:
                operation = operation or self._ingest(node)
                backwards += self._with_statistics(operation)
                self._want(*operation.operands)
            if node in self.as_tensors and not is_fused:
                self._want(*node.inputs)
        return backwards[::-1]

    def _want(self, *nodes: Node) -> None:
        """Mark these nodes as needed in the form of ordinary tensors.

        For a node that fusing has created, this also marks the graph's nodes that it comes from.
        """
        made = ordered((node for node in nodes if node not in self.uses), self.uses)
        self.as_tensors.update(nodes, *(node.inputs for node in made))

    def _value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = Value(next(self.numbers), *node.shape[1:])
        return self.values[node]

    def _is_feature_map(self, node: Node) -> bool:
        return node in self.features and patterns.is_map(node) and node.shape[0] == self.images

    def _is_private(self, node: Node) -> bool:
        """Whether the node is a feature map with one reader, which may then compute it itself."""
        return self.uses[node] == 1 and self._is_feature_map(node)

    def _convolution(self, node: Node) -> patterns.Convolution | None:
        return patterns.as_convolution(node) if node.shape[:1] == (self.images,) else None

    def _ingest(self, node: Node) -> Ingest:
        """The `Ingest` of a node. An image's scale and shift, such as `2x - 1`, fold into it."""
        target, centre, scale = self.values[node], 0.0, 1.0
        is_image = node not in self.features
        while is_image and (total := as_sum(node)) and len(total.terms) == 1:
            ((node, factor),) = total.terms
            centre, scale = (centre - total.offset) / factor, scale * factor
        return Ingest(converted(node, torch.float32), target, centre + 0.0, scale, is_image)

    def _with_statistics(self, operation: Any) -> list[Operation]:
        """The operations, last first, that write the target and any statistics a norm needs.

        Only a `Conv` gathers statistics, so any other operation is followed by one with no weight.
        """
        target = operation.target
        if target not in self.normalised:
            return [operation]
        if isinstance(operation, Conv):
            return [replace(operation, emits_statistics=True)]
        plain = target._replace(number=next(self.numbers))
        gather = Conv((plain,), target, None, self._bias(0, target), emits_statistics=True)
        return [gather, replace(operation, target=plain)]

    def _fuse(self, node: Node) -> Operation | None:
        """The fused operation that computes this node, or None to leave it to PyTorch.

        Convolutions, norms, attention and `upfirdn2d` are worth fusing in any case. A cheaper
        operation is fused only if a later fused operation reads it.
        """
        after, total = None, node
        # A backward pass finds the last activation's slope from its output. For swish it cannot.
        if patterns.activation_of(node) not in (None, "swish") and self._is_private(node.args[0]):
            after, total = patterns.activation_of(node), node.args[0]
        summands = self._summands(total)
        first = summands.maps[0][0]
        if (first is node or self._is_private(first)) and self._anchor(first):
            return self._conv(node, summands, after)
        is_heavy = self._norm(node) or node.op in (attention, upfirdn2d)
        if node not in self.values and not is_heavy:
            return None
        if first is not total and all(factor == summands.maps[0][1] for _, factor in summands.maps):
            return self._conv(node, summands, after, sources=(self._value(first),))
        if prologue := self._prologue(node, may_pool=False, is_stored=True):
            return self._conv(node, Summands([(node, 1.0)]), None, **prologue)
        if node.op is attention and all(map(self._is_feature_map, node.inputs)):
            return Attention(
                tuple(map(self._value, node.inputs)), self._value(node), *node.args[3:]
            )
        resampling = patterns.as_resampling(node, self.device)
        source = resampling.source if resampling else node.inputs[0]
        if self._is_feature_map(source) and (resampling or patterns.is_bilinear(node)):
            read, written = self._value(source), self._value(node)
            return Filter(read, written, *resampling[1:]) if resampling else Resize(read, written)
        return None

    def _anchor(self, node: Node) -> patterns.Convolution | None:
        """The node as a convolution, with or without a 2x2 mean after it, or else None."""
        if patterns.is_halving(node) and self._is_private(node.args[0]):
            convolution = self._convolution(node.args[0])
            return convolution if convolution and convolution.dilation == 1 else None
        return self._convolution(node)

    def _summands(self, node: Node) -> Summands:
        """Expand the node into the longest sum that one `Conv` can compute.

        The term that is a convolution, if there is one, comes first.
        """
        best = found = Summands([(node, 1.0)])
        closed: set[Node] = set()
        while len(found.maps) <= MOST_TERMS_TO_TRY:
            position = next((k for k, (n, _) in enumerate(found.maps) if n not in closed), None)
            if position is None:
                break
            part = found.maps[position][0]
            opened = (
                self._opened(found, position) if part is node or self._is_private(part) else None
            )
            if opened is None:
                closed.add(part)
                continue
            found = opened
            maps = sorted(found.maps, key=self._rank, reverse=True)
            factors = {factor for _, factor in maps[self._rank(maps[0])[0] :]}
            if len(maps) <= 1 + MOST_RESIDUALS and len(factors) <= 1 and 0 not in factors:
                best = Summands(maps, found.bias)
        return best

    def _rank(self, term: tuple[Node, float]) -> tuple[bool, int]:
        """A sort key for a sum's terms: highest for a fusable convolution, and then by depth."""
        return self._is_private(term[0]) and bool(self._anchor(term[0])), term[0].depth

    def _opened(self, summands: Summands, position: int) -> Summands | None:
        """The sum with the map at `position` replaced by its own terms.

        Returns None unless that map is itself a sum of maps and vectors.
        """
        (node, outer), maps = summands.maps[position], list(summands.maps)
        total = None if self._norm(node) else as_sum(node)
        if total is None:
            return None
        del maps[position]
        bias = self.vectors.plus(summands.bias, outer * total.offset)
        for term, factor in total.terms:
            if term.shape == node.shape and self._is_feature_map(term):
                maps.append((term, outer * factor))
            elif vector := self.vectors.of(term, 4, node.shape[1]):
                bias = self.vectors.plus(bias, self.vectors.times(vector, outer * factor))
            else:
                return None
        return Summands(maps, bias) if len(maps) >= len(summands.maps) else None

    def _conv(self, node: Node, summands: Summands, after: str | None, **fields: Any) -> Conv:
        """Build the `Conv` that computes `node` as this sum and then the activation `after`.

        With `fields`, it has no weight, and they give its sources and what it first does to them.
        """
        ((first, factor), *residuals), bias, weight = *summands, None
        scale = residuals[0][1] if residuals else factor if fields else 1.0
        if not fields and (convolution := self._anchor(first)):
            weight = convolution.weight
            if factor != scale:
                weight = call(aten.mul.Tensor, weight, factor / scale)
            if convolution.bias and (own := self.vectors.of(convolution.bias, 2, node.shape[1])):
                bias = self.vectors.plus(bias, self.vectors.times(own, factor))
            fields = self._prologue(convolution.source) or {}
            fields = fields or {"sources": (self._value(convolution.source),)}
            fields |= {"dilation": convolution.dilation, "circular": convolution.circular}
            fields["halve"] = patterns.is_halving(first)
            is_plain = convolution.dilation == 1 and not convolution.circular
            fields["reads_doubled"] = is_plain and patterns.is_doubling(convolution.source)
        target = self._value(node)
        return Conv(
            target=target,
            weight=weight,
            bias=self._bias(self.vectors.times(bias, 1 / scale), target),
            residuals=tuple(self._value(residual) for residual, _ in residuals),
            scale=scale,
            after=after,
            **fields,
        )

    def _bias(self, bias: Factor, target: Value) -> Node:
        return with_padded_channels(
            self.vectors.rows_of(self.vectors.as_vector(bias, target.channels))
        )

    def _norm(self, node: Node) -> FoundNorm | None:
        norm = self.norms.norm_at(node)
        return norm if norm and self._is_feature_map(norm.x) else None

    def _prologue(
        self, node: Node, may_pool: bool = True, is_stored: bool = False
    ) -> dict[str, Any] | None:
        """The fields that make a `Conv` compute this node as it reads its input, or else None.

        They cover a concatenation, a norm, and an activation or a pool. A norm or a concatenation
        costs its reader nothing, so each of several readers repeats it. `is_stored` says that the
        node is the operation's own result, so it may have any number of readers.
        """
        fields: dict[str, Any] = {}
        is_own = is_stored or self._is_private(node)
        kind = patterns.pool_of(node) if may_pool and is_own else None
        if kind or (is_own and patterns.activation_of(node)):
            fields = {"pool": kind} if kind else {"before": patterns.activation_of(node)}
            node = node.args[0]
        norm = None if kind == "max" else self._norm(node)
        node = norm.x if norm else node
        parts = None if kind or (norm and norm.mean_gain != 0) else patterns.parts_of(node)
        if not parts or not all(map(self._is_feature_map, parts)):
            parts = (node,)
        if not (fields or norm or len(parts) > 1):
            return None
        fields["sources"] = tuple(map(self._value, parts))
        if norm:
            self.normalised.update(fields["sources"])
            rows = [self.vectors.as_vector(factor, node.shape[1]) for factor in norm[3:]]
            tables, index = self.vectors.aligned(rows)
            table = with_padded_channels(call(aten.stack.default, tables, 1))
            fields["norm"] = Norm(table, index, norm.groups, norm.epsilon)
        return fields
