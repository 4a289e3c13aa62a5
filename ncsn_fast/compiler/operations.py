"""The plan: what a back end has to run. It knows no device."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ncsn_fast.compiler.buffers import assign_buffers
from ncsn_fast.models.architecture import InputMap

POOL_SIZE = 5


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


@dataclass(frozen=True)
class Conv:
    """[norm] -> [activation] -> [5x5 pool] -> conv -> [2x2 mean] -> + residuals -> [activation]."""

    name: str
    source: Value
    target: Value
    norm: str | None = None
    activate_input: bool = False
    pool: str | None = None  # "mean" or "max"
    kernel: int = 3
    dilation: int = 1
    circular: bool = False
    halve: bool = False
    residuals: tuple[Value, ...] = ()  # at most two
    activate_output: bool = False
    emits_statistics: bool = False  # a later norm reads the target's means and variances

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source, *self.residuals)

    @property
    def has_prologue(self) -> bool:
        return bool(self.norm or self.activate_input or self.pool)

    @property
    def flops(self) -> int:
        """Of the plain convolution that the official code runs."""
        source = self.source
        return 2 * self.kernel**2 * source.channels * self.target.channels * source.pixels

    def __str__(self) -> str:
        parts = [
            self.norm and "norm",
            self.activate_input and "act",
            self.pool and f"{self.pool} pool",
            f"conv {self.kernel}x{self.kernel}"
            + f" dilation {self.dilation}" * (self.dilation > 1)
            + " circular" * self.circular,
            self.halve and "halve",
            *(f"add %{residual.number}" for residual in self.residuals),
            self.activate_output and "act",
            self.emits_statistics and "statistics",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class Resize:
    """Bilinear, with aligned corners."""

    name: str
    source: Value
    target: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    def __str__(self) -> str:
        return "resize"


Operation = Conv | Resize


@dataclass(frozen=True)
class Plan:
    """The network before its division by sigma. Each value is written once, before it is read."""

    operations: tuple[Operation, ...]
    activation: str = "elu"
    input_map: InputMap = InputMap()  # noqa: RUF009

    def __post_init__(self) -> None:
        written = {self.input}
        for op in self.operations:
            if op.target in written or not written.issuperset(op.reads):
                raise ValueError(f"{op.name} writes a value again, or reads one not yet written")
            written.add(op.target)

    @property
    def input(self) -> Value:
        return self.operations[0].source

    @property
    def output(self) -> Value:
        return self.operations[-1].target

    @property
    def convs(self) -> list[Conv]:
        return [operation for operation in self.operations if isinstance(operation, Conv)]

    @cached_property
    def values(self) -> list[Value]:
        return [self.input, *(operation.target for operation in self.operations)]

    @cached_property
    def buffers(self) -> dict[Value, int]:
        """Where each value and its statistics lie. No operation writes a buffer that it reads."""
        return assign_buffers(self.operations)

    @cached_property
    def flops(self) -> int:
        return sum(conv.flops for conv in self.convs)

    def __str__(self) -> str:
        rows = [
            f"{operation.name:<34} %{operation.source.number:<2} -> %{operation.target.number:<2} "
            f"{'x'.join(map(str, operation.target.shape)):<12} {operation}"
            for operation in self.operations
        ]
        buffers = len(set(self.buffers.values()))
        total = f"{len(rows)} operations, {buffers} buffers, {self.flops / 1e9:.2f} GFLOP an image"
        return "\n".join([*rows, total])
