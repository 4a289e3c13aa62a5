"""The fused operations that only a backward pass has. It also uses the forward `Conv` and `Filter`.

With u = scale * x + shift as a norm's output, the gradient of `activation(norm(x))` in x is

    scale * gradient * slope(u)  +  x_factor * x  +  offset

where the last two terms come from the norm's statistics.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ncsn_fast.compiler.operations import Conv, Value
from ncsn_fast.recording.graph import Node

# What `NormGradient` gives for each channel. The last three are the gradient of the norm's table.
NORM_COEFFICIENTS = ("scale", "shift", "x_factor", "offset", "gain", "mean_gain", "table_shift")


class Term(NamedTuple):
    """`value` times `factor`."""

    value: Value
    factor: float = 1.0


@dataclass(frozen=True)
class NormGradient:
    """Sums a gradient over the pixels, to find one image's `NORM_COEFFICIENTS`."""

    conv: Conv  # the forward operation, for its sources, its norm and its first activation
    gradient: Value  # of that activation's output
    target: Value  # [C, 1, coefficients]

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.conv.sources, self.gradient)

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.conv.norm_operands

    def __str__(self) -> str:
        return "norm gradient"


@dataclass(frozen=True)
class PointwiseGradient:
    """Takes a gradient back through an activation and a norm, if there are any, and adds others.

    It reads `gradient` and `coefficients` from `first_channel` on, which undoes a concatenation.
    """

    gradient: Term
    target: Value
    addends: tuple[Term, ...] = ()  # at most two
    source: Value | None = None  # x
    activation: str | None = None
    coefficients: Value | None = None
    first_channel: int = 0
    source_is_activated: bool = False  # then the source is the activation's output, and not x

    operands = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        terms = (term.value for term in (self.gradient, *self.addends))
        return (*terms, *filter(None, (self.source, self.coefficients)))

    def __str__(self) -> str:
        return "pointwise gradient"


@dataclass(frozen=True)
class MaxPoolGradient:
    """Gives each window's gradient to its largest pixel, and among equals to the first."""

    source: Value
    gradient: Value
    target: Value

    operands = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source, self.gradient)

    def __str__(self) -> str:
        return "max pool gradient"


@dataclass(frozen=True)
class PixelSums:
    """Sums each channel over its pixels, which gives the gradient of a bias."""

    source: Value
    target: Value  # [C, 1, 1]

    operands = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    def __str__(self) -> str:
        return "pixel sums"


@dataclass(frozen=True)
class WeightGradient:
    """The gradient of a convolution's weight, summed over the batch."""

    conv: Conv  # the forward operation, which here has no pool
    gradient: Term  # of the convolution's output, before any 2x2 mean
    tensor: Node  # float32 [kernel, kernel, inputs, padded outputs]

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.conv.sources, self.gradient.value)

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.conv.norm_operands

    def __str__(self) -> str:
        return "weight gradient"
