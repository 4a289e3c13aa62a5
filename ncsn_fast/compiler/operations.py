"""The fused operations of a forward pass.

They pass `Value`s, which each back end lays out in its own way. Everything else is a
node of the graph, and so an ordinary tensor: the arguments, the weights, and what PyTorch computes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ncsn_fast.recording.graph import Node

POOL_SIZE = 5
MOST_RESIDUALS = 2
LEAKY_SLOPE = 0.2
INSTANCE_EPSILON = 1e-5  # InstanceNorm++'s
CHANNEL_MULTIPLE = 16  # rows of biases and norm tables are padded with zeros to a multiple of this


def padded(channels: int) -> int:
    return channels + -channels % CHANNEL_MULTIPLE


class Value(NamedTuple):
    """One image's feature map. One operation writes it, and `number` tells it from the others."""

    number: int
    channels: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def __str__(self) -> str:
        return f"%{self.number}"


class Norm(NamedTuple):
    """A GroupNorm, or an InstanceNorm++ with one group a channel. `norms.py` has the formula."""

    table: Node  # float32 [rows, 3, padded C]: gain, mean gain, shift
    labels: Node | None  # int64 [N]: each image's row. None is row 0.
    groups: int
    epsilon: float = INSTANCE_EPSILON


@dataclass(frozen=True)
class Ingest:
    """Reads the tensor [N, C, H, W] into a `Value`, as `(tensor - centre) * scale`.

    Subtracting first keeps the precision of data that varies little and lies far from zero.
    """

    tensor: Node
    target: Value
    centre: float = 0.0
    scale: float = 1.0
    is_image: bool = True  # no convolution precedes it, so it must not be rounded to fp16

    reads = ()

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.tensor,)

    def __str__(self) -> str:
        is_plain = (self.centre, self.scale) == (0, 1)
        return "ingest" if is_plain else f"ingest (x - {self.centre:g}) * {self.scale:g}"


@dataclass(frozen=True)
class Conv:
    """[norm] -> [activation] -> [5x5 pool] -> conv -> [2x2 mean] -> sum -> [activation].

    The sum is `(convolution + bias + residuals) * scale`. With no weight, the convolution passes
    its input on, and the operation is just what comes before it or just what comes after.
    """

    sources: tuple[Value, ...]  # one, or two that are concatenated
    target: Value
    weight: Node | None  # [outputs, inputs, kernel, kernel], with a kernel of 1 or 3
    bias: Node  # float32 [1 or N, padded outputs]
    norm: Norm | None = None
    before: str | None = None  # the first activation
    pool: str | None = None  # "mean" or "max"
    dilation: int = 1
    circular: bool = False
    halve: bool = False  # whether the 2x2 mean follows
    # Whether the input is 2x2 squares of equal pixels, with no dilation or circular padding.
    reads_doubled: bool = False
    residuals: tuple[Value, ...] = ()  # at most two
    scale: float = 1.0
    after: str | None = None  # the last activation
    emits_statistics: bool = False  # a later norm reads the target's means and variances

    @property
    def name(self) -> str:
        weights = self.weight.weights if self.weight else ()
        return min((weight.name for weight in weights), default="").removesuffix(".weight")

    @property
    def source(self) -> Value:
        """A value with the shape of the sources' concatenation."""
        return self.sources[0]._replace(channels=sum(value.channels for value in self.sources))

    @property
    def kernel(self) -> int:
        return self.weight.shape[2] if self.weight else 0

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.sources, *self.residuals)

    @property
    def operands(self) -> tuple[Node, ...]:
        """The tensors that it reads as they are. The weight is packed first."""
        return (self.bias, *self.norm_operands)

    @property
    def norm_operands(self) -> tuple[Node, ...]:
        return tuple(filter(None, self.norm[:2])) if self.norm else ()

    @property
    def has_prologue(self) -> bool:
        """Whether a norm, an activation or a pool comes before the convolution."""
        return bool(self.norm or self.before or self.pool)

    @property
    def has_kink(self) -> bool:
        """Whether it has a ReLU, a leaky ReLU or a max pool, whose gradients are discontinuous."""
        return self.pool == "max" or not {self.before, self.after}.isdisjoint({"relu", "lrelu"})

    @property
    def has_instance_norm(self) -> bool:
        """Whether its norm is of one source, channel by channel, with InstanceNorm++'s epsilon."""
        wanted = self.sources[0].channels, INSTANCE_EPSILON
        return len(self.sources) == 1 < wanted[0] and bool(self.norm and self.norm[2:] == wanted)

    @property
    def flops(self) -> int:
        """The FLOPs for one image, counted as for the plain convolution that the module runs."""
        source = self.source
        return 2 * self.kernel**2 * source.channels * self.target.channels * source.pixels

    def __str__(self) -> str:
        parts = [
            self.norm and ("instance norm" if self.has_instance_norm else "group norm"),
            self.before,
            self.pool and f"{self.pool} pool",
            self.weight
            and f"conv {self.kernel}x{self.kernel}"
            + f" dilation {self.dilation}" * (self.dilation > 1)
            + " circular" * self.circular,
            self.halve and "halve",
            not self.bias.is_constant and "bias an image",
            *(f"add {residual}" for residual in self.residuals),
            self.scale != 1 and f"times {self.scale:.4g}",
            self.after,
            self.emits_statistics and "statistics",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class Resize:
    """Resizes a map bilinearly, with aligned corners."""

    source: Value
    target: Value

    operands = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    def __str__(self) -> str:
        return "resize"


@dataclass(frozen=True)
class Filter:
    """Resamples a map as `upfirdn2d` does. This covers nearest-neighbour doubling and 2x2 means."""

    source: Value
    target: Value
    taps: Node  # float32 [size, size]
    up: int
    down: int
    pad: int  # the padding before the first pixel

    @property
    def pad_after(self) -> int:
        """The padding after the last pixel that is needed to fill the target."""
        sides = zip(self.source[2:], self.target[2:], strict=True)
        reach = max((target - 1) * self.down - source * self.up for source, target in sides)
        return reach + self.taps.shape[0] - self.pad

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.taps,)

    def __str__(self) -> str:
        return f"filter {self.taps.shape[0]}x{self.taps.shape[1]}, up {self.up}, down {self.down}"


@dataclass(frozen=True)
class Attention:
    """Self-attention over the pixels. Several heads each need a multiple of 16 channels."""

    reads: tuple[Value, ...]  # the queries, the keys and the values
    target: Value
    heads: int
    scale: float

    operands = ()

    @property
    def flops(self) -> int:
        return 4 * self.target.pixels**2 * self.target.channels

    def __str__(self) -> str:
        return "attention" + f", {self.heads} heads" * (self.heads > 1)


@dataclass(frozen=True)
class Export:
    """Writes a `Value` out as an ordinary tensor [N, C, H, W]."""

    source: Value
    tensor: Node

    operands = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    def __str__(self) -> str:
        return "export"
