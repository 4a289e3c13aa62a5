"""What every back end provides. A back end knows plans and weights, and no network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ncsn_fast.backends import fp8
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.compiler.operations import Conv, Plan
from ncsn_fast.models.norm import norm_table

# Of the stored feature maps. Each precision falls back on the one after it.
DTYPES = {"fp8": torch.float16, "fp16": torch.float16, "fp32": torch.float32}
Action = Callable[[], None]


@dataclass(frozen=True)
class Program:
    """A plan bound to its buffers. `run` reads x and labels, and overwrites output."""

    x: Tensor  # float32 [N, C, H, W]
    labels: Tensor  # int32 [N], in range
    output: Tensor  # float32 [N, C, H, W], not yet divided by sigma
    run: Action
    working_bytes: int


@dataclass(frozen=True)
class ChainState:
    """All that one Langevin update reads. It is device memory, so a captured graph sees changes.

    x += drift * output + noise * z[draw] + carry * z[draw - 1]; then, wherever `known` is not NaN,
    x = known + known_sigma * z[draw].
    """

    x: Tensor  # float32 [N, ...]
    row: Tensor  # float32 [6]: label, draw, drift, noise, carry, known_sigma
    seed: Tensor  # int64 [1]
    indices: Tensor  # int64 [N]: which image of the seed's sequence each chain is
    known: Tensor | None = None  # like x

    @staticmethod
    def blank(x: Tensor, masked: bool) -> "ChainState":
        """A state around x, all else zeros. A `masked` one has known pixels."""
        return ChainState(
            x=x,
            row=x.new_zeros(6),
            seed=x.new_zeros(1, dtype=torch.int64),
            indices=x.new_zeros(len(x), dtype=torch.int64),
            known=torch.zeros_like(x) if masked else None,
        )


@dataclass(frozen=True)
class Layer:
    """One convolution's weights, as a back end packed them."""

    weight: Tensor
    bias: Tensor  # float32; zeros where the convolution has none
    norm: Tensor | None  # float32 [levels or 1, 3, C]: gamma, alpha, beta
    scales: Tensor | None = None  # float32 [outputs], for a layer in fp8

    def in_fp8(self) -> "Layer":
        """The weights stay float32, with values that e4m3 holds exactly."""
        weight, scales = fp8.round_weights(self.weight)
        return Layer(weight.float(), self.bias, self.norm, scales)


class Backend(ABC):
    needs_self_test = False  # whether each new program is first compared with the torch back end

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision, self.dtype = device, precision, DTYPES[precision]
        self.layers: dict[str, Layer] = {}

    def load(self, plan: Plan, weights: Mapping[str, Tensor]) -> None:
        """Pack the weights. A later call refills the same memory, which programs point into."""
        for conv in plan.convs:
            weight, bias = weights[f"{conv.name}.weight"], weights.get(f"{conv.name}.bias")
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            norm = norm_table(weights, conv.norm, conv.source.channels) if conv.norm else None
            plain = Layer(
                self._own(weight), self._own(bias), norm if norm is None else self._own(norm)
            )
            if self.precision == "fp8" and fp8.takes_fp8(conv, plan):
                plain = plain.in_fp8()
            packed = self.pack(conv, plain, is_first=conv is plan.operations[0])
            held = self.layers.setdefault(conv.name, packed)
            for name, tensor in vars(packed).items():
                if held is not packed and tensor is not None:
                    getattr(held, name).copy_(tensor)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(
            self.device, torch.float32, copy=True, memory_format=torch.contiguous_format
        )

    def check_plan(self, plan: Plan) -> None:  # noqa: B027
        """Raise ValueError if the plan is past one of this back end's limits."""

    def program(self, plan: Plan, batch: int) -> Program:
        x = torch.zeros(batch, *plan.input[1:], dtype=torch.float32, device=self.device)
        labels = x.new_zeros(batch, dtype=torch.int32)
        output = x.new_zeros(batch, *plan.output[1:])
        return Program(x, labels, output, *self.bind(plan, x, labels, output))

    @abstractmethod
    def pack(self, conv: Conv, plain: Layer, is_first: bool) -> Layer:
        """From float32 weights in torch's layout to this back end's."""

    @abstractmethod
    def bind(self, plan: Plan, x: Tensor, labels: Tensor, output: Tensor) -> tuple[Action, int]:
        """The action that runs the plan on these tensors, and the bytes that it holds."""

    @abstractmethod
    def chunk_size(self, plan: Plan) -> int:
        """How many images to run at once: enough to fill the device, and no more."""

    @staticmethod
    @abstractmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        """One update of state.x, in place."""

    @classmethod
    def hash_kernel(cls) -> HashKernel | None:
        """For weights on this back end's kind of device. None leaves their hashing to torch."""
        return None

    def capture(self, action: Action) -> Action:
        """The same action, as cheap to repeat as the device allows. It may be run meanwhile."""
        return action


def precisions_from(precision: str) -> list[str]:
    """This precision, then those to try when a value leaves its range."""
    return list(DTYPES)[list(DTYPES).index(precision) :]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Append zeros along the last dimensions, until they have these sizes."""
    missing = [size - have for size, have in zip(sizes[::-1], tensor.shape[::-1], strict=False)]
    padding = [amount for count in missing for amount in (0, count)]
    return torch.nn.functional.pad(tensor, padding) if any(missing) else tensor
