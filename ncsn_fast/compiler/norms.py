"""Proves that a node is a norm of a feature map x, by following the algebra that made it.

Each node on the way is a sum of products of x's statistics, with a vector as each product's
factor. It is a norm if that comes to

    gain * (x - mean) / sqrt(variance + epsilon)  +  mean_gain * standardised means  +  shift

where the middle term is InstanceNorm++'s. Any spelling that reaches this form is accepted.
"""

import math
from typing import Any, NamedTuple

from ncsn_fast.compiler.operations import INSTANCE_EPSILON
from ncsn_fast.compiler.sums import as_sum
from ncsn_fast.compiler.vectors import Factor, Vectors
from ncsn_fast.compiler.views import REARRANGE, view_of
from ncsn_fast.recording.graph import Node
from ncsn_fast.recording.shapes import aten


class Statistic(NamedTuple):
    """One of the quantities below, plus epsilon, to a power. It is taken over groups of channels.

    mean, variance: over a group's pixels.  centred: x - mean.
    centre, spread: the mean and the unbiased variance of the channels' means.
    offset: mean - centre.
    """

    name: str
    groups: int
    power: float = 1
    epsilon: float = 0


Product = tuple[Statistic, ...]  # sorted


class Formula(NamedTuple):
    """A node's value as a sum of products of x's statistics, each times its factor."""

    x: Node
    terms: dict[Product, Factor]

    @staticmethod
    def of(x: Node, name: str) -> "Formula":
        """The formula for one statistic of x, with a group for each channel."""
        return Formula(x, {(Statistic(name, x.shape[1]),): 1})

    @property
    def statistic(self) -> Statistic | None:
        """The single statistic that the formula equals, or None if there is more to it."""
        (product, factor), *others = self.terms.items()
        return product[0] if len(product) == 1 and factor == 1 and not others else None

    def is_just(self, name: str, power: float = 1) -> bool:
        return self.statistic == Statistic(name, self.x.shape[1], power)


class FoundNorm(NamedTuple):
    x: Node
    groups: int
    epsilon: float
    gain: Factor
    mean_gain: Factor
    shift: Factor


class NormFinder:
    """Finds the nodes that are norms. Call `follow` on every node, each after its inputs."""

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self.formulas: dict[Node, Formula] = {}

    def norm_at(self, node: Node) -> FoundNorm | None:
        formula = self.formulas.get(node)
        if formula is None or node.shape != formula.x.shape:
            return None
        terms, channels = dict(formula.terms), node.shape[1]
        shift, mean_gain = terms.pop((), 0), terms.pop(_means(channels), 0)
        if len(terms) != 1:
            return None
        ((product, gain),) = terms.items()
        groups, epsilon = product[-1].groups, product[-1].epsilon
        is_instance_norm = (groups, epsilon) == (channels, INSTANCE_EPSILON) and channels > 1
        if product != _normalised(groups, epsilon) or not (mean_gain == 0 or is_instance_norm):
            return None
        return (
            FoundNorm(formula.x, groups, epsilon, gain, mean_gain, shift) if epsilon > 0 else None
        )

    def follow(self, node: Node) -> None:
        """Work out the node's formula from those of its inputs, if it has one."""
        if node.is_constant or not node.inputs or node.shape[:1] != (self.vectors.images,):
            return
        for rule in (
            self._whole_norm,
            self._reduction,
            self._reshape,
            self._power,
            self._arithmetic,
        ):
            if formula := rule(node):
                self.formulas[node] = formula
                return

    def _whole_norm(self, node: Node) -> Formula | None:
        if not node.is_a(aten.group_norm, aten.instance_norm) or len(node.shape) != 4:
            return None
        named, channels = node.named, node.shape[1]
        if not named.get("use_input_stats", True):
            return None
        gain, shift = (
            default if named[name] is None else self.vectors.of(named[name], 2, channels)
            for name, default in (("weight", 1), ("bias", 0))
        )
        if gain is None or shift is None:
            return None
        product = _normalised(named.get("num_groups", channels), named["eps"])
        return Formula(node.args[0], {product: gain, (): shift})

    def _reduction(self, node: Node) -> Formula | None:
        if node.op not in (aten.mean.dim, aten.var.correction) or not node.named["dim"]:
            return None
        source, is_mean = node.args[0], node.op is aten.mean.dim
        dims = {dim % len(source.shape) for dim in node.named["dim"]}
        given, correction = self.formulas.get(source), node.named.get("correction")
        if source.dtype != node.dtype:
            return None
        if len(source.shape) == 4 and dims == {2, 3}:
            if is_mean and given and given.is_just("centred", power=2):
                return Formula.of(given.x, "variance")
            if is_mean or correction == 0:
                return Formula.of(source, "mean" if is_mean else "variance")
        is_over_channels = 1 in dims and 0 not in dims and len(node.shape) > 1
        is_over_means = is_over_channels and node.named["keepdim"] and correction in (None, 1)
        if is_over_means and given and given.is_just("mean"):
            return Formula.of(given.x, "centre" if is_mean else "spread")
        return None

    def _reshape(self, node: Node) -> Formula | None:
        """Carry a formula through a reshape between [N, C] and [N, C, 1, 1]."""
        if not node.is_a(*REARRANGE):
            return None
        view = view_of(node)
        given = self.formulas.get(view.base)
        is_same = node.shape[:2] == view.base.shape[:2] and math.prod(node.shape[2:]) == 1
        return given if given and is_same and view.keeps_order else None

    def _power(self, node: Node) -> Formula | None:
        powers = {aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.square: 2, aten.reciprocal: -1}
        power: Any = node.args[1] if node.op is aten.pow.Tensor_Scalar else None
        power = next((value for packet, value in powers.items() if node.is_a(packet)), power)
        return self._raised(node.args[0], power) if power else None

    def _raised(self, node: Node, power: float) -> Formula | None:
        given = self.formulas.get(node)
        if given is None or (one := given.statistic) is None:
            return None
        if one.name not in ("variance", "spread") and (one.power, power) != (1, 2):
            return None  # the other statistics may be negative, so they can only be squared
        return Formula(given.x, {(one._replace(power=one.power * power),): 1})

    def _arithmetic(self, node: Node) -> Formula | None:
        total = as_sum(node)
        is_product = node.op in (aten.mul.Tensor, aten.div.Tensor) and len(node.inputs) == 2
        known = [self.formulas[source] for source in node.inputs if source in self.formulas]
        if not known or not (total or is_product):
            return None
        if total and (formula := self._new_statistic(node, *total)):
            return formula
        x = known[0].x
        operands = [self._operand(source, node, x) for source in node.inputs]
        if is_product and node.is_a(aten.div) and operands[1] is not None:
            inverse = self._raised(node.inputs[1], -1)
            operands[1] = inverse and inverse.terms
        parts = [operand for operand in operands if operand is not None]
        if len(parts) < len(operands):
            return None
        times, terms = self.vectors.times, dict[Product, Factor]()
        if total:
            by_source = dict(zip(node.inputs, parts, strict=True))
            found = [(p, times(f, k)) for n, k in total.terms for p, f in by_source[n].items()]
            found.append(((), total.offset))
        else:
            pairs = ((*a, *b) for a in parts[0].items() for b in parts[1].items())
            found = [(tuple(sorted(p + q)), times(f, g)) for p, f, q, g in pairs if f != 0 != g]
        for product, factor in found:
            terms[product] = self.vectors.plus(terms.get(product, 0), factor)
        terms = {product: factor for product, factor in terms.items() if factor != 0}
        return Formula(x, terms) if 0 < len(terms) <= 3 else None

    def _new_statistic(
        self, node: Node, terms: list[tuple[Node, float]], offset: float
    ) -> Formula | None:
        """The formula of a sum that is x - mean, mean - centre, or a variance plus epsilon."""
        (first, factor), (last, last_factor) = terms[0], terms[-1]
        given, head = self.formulas.get(last), self.formulas.get(first)
        if given is None or factor != 1 or len(first.shape) != len(last.shape):
            return None
        if len(terms) == 2 and last_factor == -1:
            if first is given.x and given.is_just("mean"):
                return Formula.of(given.x, "centred")
            if head and head.x is given.x and head.is_just("mean") and given.is_just("centre"):
                return Formula.of(given.x, "offset")
        if len(terms) == 1 and (given.is_just("variance") or given.is_just("spread")):
            assert given.statistic
            return Formula(given.x, {(given.statistic._replace(epsilon=offset),): 1})
        return None

    def _operand(self, source: Node, node: Node, x: Node) -> dict[Product, Factor] | None:
        """The terms of one operand of `node`, if it is made of x's statistics or is a vector."""
        if (given := self.formulas.get(source)) and given.x is x:
            return given.terms if len(source.shape) == len(node.shape) else None
        vector = None if given else self.vectors.of(source, len(node.shape), x.shape[1])
        return {(): vector} if vector and source.dtype == node.dtype else None


def _normalised(groups: int, epsilon: float) -> Product:
    """The product (x - mean) / sqrt(variance + epsilon)."""
    return Statistic("centred", groups), Statistic("variance", groups, -0.5, epsilon)


def _means(channels: int) -> Product:
    """InstanceNorm++'s standardised means: (mean - centre) / sqrt(spread + epsilon)."""
    return Statistic("offset", channels), Statistic("spread", channels, -0.5, INSTANCE_EPSILON)
