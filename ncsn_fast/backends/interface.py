"""What every back end provides. A back end knows plans and weights, and no network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.backends import fp8
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.program import Action, Layer, Operands, Program, make_program
from ncsn_fast.compiler.operations import Conv, padded
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.recording.graph import Node, Weight, WeightReader, current_value, evaluate

# The dtype of the stored feature maps in each precision. A precision falls back on the next one.
DTYPES = {"fp8": torch.float16, "fp16": torch.float16, "fp32": torch.float32}


HISTORY = 2  # how many earlier denoised images an update can read


class Row(NamedTuple):
    """The coefficients of one sampling step, as used in `ChainState`'s equation.

    The kernels read them by position.
    """

    label: float  # the score's second argument: a level's index, or sigma
    draw: float  # the index of this step's noise in the random stream
    drift: float
    noise: float
    carry: float
    known_sigma: float
    keep: float = 1.0
    adapts: float = 0.0
    to_denoised: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    denoised: float = 0.0
    denoised_1_before: float = 0.0
    denoised_2_before: float = 0.0


class UpdateKind(NamedTuple):
    masked: bool = False  # whether it imposes known pixels
    extended: bool = False  # whether it reads all of a row, and not just the first six numbers


@dataclass(frozen=True)
class ChainState:
    """The tensors that one update uses. They are on the device, so a captured graph sees changes.

    With z = z[draw], Langevin's update is x += drift * output + noise * z + carry * z[draw - 1].
    The extended update is:

        d = clamp(x + to_denoised * output, low, high)
        r = |z| / |output| for each image if the step adapts, else 1
        x = keep * x + r^2 * drift * output + r * noise * z + carry * z[draw - 1]
            + the `denoised` weights times d and the images in `history`, which d then joins

    After either, x = known + known_sigma * z wherever `known` is not NaN.
    """

    x: Tensor  # float32 [N, ...]
    row: Tensor  # float32: a `Row`
    seed: Tensor  # int64 [1]
    indices: Tensor  # int64 [N]: which image of the seed's sequence each chain is
    known: Tensor | None = None  # like x: the pixels to impose, with NaN at the others
    history: Tensor | None = None  # [N, HISTORY, ...], the latest first; for the extended update
    ratios: Tensor | None = None  # float32 [N], where the extended update leaves r

    @staticmethod
    def blank(x: Tensor, kind: UpdateKind) -> "ChainState":
        """Make a state that holds x, with zeros in its other tensors."""
        return ChainState(
            x=x,
            row=x.new_zeros(len(Row._fields)),
            seed=x.new_zeros(1, dtype=torch.int64),
            indices=x.new_zeros(len(x), dtype=torch.int64),
            known=torch.zeros_like(x) if kind.masked else None,
            history=x.new_zeros(len(x), HISTORY, *x.shape[1:]) if kind.extended else None,
            ratios=x.new_zeros(len(x)) if kind.extended else None,
        )


class Packing(NamedTuple):
    """A convolution's weight, and all else that decides how it is packed."""

    weight: Node
    halve: bool
    reads_doubled: bool
    reads_image: bool
    in_fp8: bool


class Backend(ABC):
    """Packs weights for one device and precision, and turns plans into programs.

    `held` keeps the packed weights and the constants that are computed from the module's weights.
    Plans for different shapes share them.
    """

    needs_self_test = False  # whether each new program is first compared with the torch back end
    exports_float32 = False  # whether its kernels can write no other type of tensor
    has_weight_gradients = False  # whether it runs `WeightGradient`

    def __init__(
        self, device: torch.device, precision: str, read: WeightReader = current_value
    ) -> None:
        self.device, self.precision, self.dtype = device, precision, DTYPES[precision]
        self.read = read
        self.held: dict[Packing | Node, list[Tensor]] = {}

    def load(self, plan: Plan) -> tuple[dict[Conv, Layer], dict[Node, Tensor]]:
        """Return the plan's packed weights and its constants, computing any not yet held."""
        for key in self._keys(plan):
            if key not in self.held:
                self.held[key] = self._derive(key)
        layers = {conv: Layer(*self.held[self._packing(conv, plan)]) for conv in plan.convs}
        return layers, {node: self.held[node][0] for node in plan.tensors if node.is_constant}

    def reload(self, changed: Collection[Weight]) -> None:
        """Recompute whatever derives from these weights, in place, since programs point into it."""
        for key, tensors in self.held.items():
            if not (key.weight if isinstance(key, Packing) else key).weights.isdisjoint(changed):
                for tensor, new in zip(tensors, self._derive(key), strict=True):
                    tensor.copy_(new)

    def keep_only(self, plans: Iterable[Plan]) -> None:
        keys = {key for plan in plans for key in self._keys(plan)}
        self.held = {key: tensors for key, tensors in self.held.items() if key in keys}

    def _keys(self, plan: Plan) -> list[Packing | Node]:
        constants = (node for node in plan.tensors if node.is_constant)
        return [*(self._packing(conv, plan) for conv in plan.convs), *constants]

    def _packing(self, conv: Conv, plan: Plan) -> Packing:
        assert conv.weight
        in_fp8 = self.precision == "fp8" and fp8.takes_fp8(conv, plan)
        reads_image = conv.sources[0] in plan.images_ingested
        return Packing(conv.weight, conv.halve, conv.reads_doubled, reads_image, in_fp8)

    def _derive(self, key: Packing | Node) -> list[Tensor]:
        own = partial(Tensor.to, copy=True, memory_format=torch.contiguous_format)
        if isinstance(key, Node):
            return [own(evaluate(key, self.device, self.read), self.device)]
        weight = own(evaluate(key.weight, self.device, self.read), self.device, torch.float32)
        if not key.in_fp8:
            return [self.pack(key, weight)]
        rounded, scales = fp8.round_weights(weight)
        return [self.pack(key, rounded.float()), pad_to(scales, padded(len(scales)))]

    def check_plan(self, plan: Plan) -> None:  # noqa: B027
        """Raise ValueError if the plan is past one of this back end's limits."""

    def program(self, plan: Plan, chunk: int) -> Program:
        """Build a program whose fused stages take at most `chunk` images at a time."""
        operands = Operands.around(plan, *self.load(plan), self.device, self.exports_float32)
        actions, working_bytes = self.bind(plan, operands, even_parts(plan.images, chunk))
        return make_program(plan, operands, actions, working_bytes, self.dtype != torch.float32)

    @abstractmethod
    def pack(self, packing: Packing, weight: Tensor) -> Tensor:
        """Convert a float32 weight from torch's layout to this back end's."""

    @abstractmethod
    def bind(
        self, plan: Plan, operands: Operands, parts: list[slice]
    ) -> tuple[list[list[Action]], int]:
        """Return each fused stage's actions, and the bytes of working memory that they hold.

        A stage's actions go through `parts`, the chunks of the batch, in turn.
        """

    @abstractmethod
    def chunk_size(self, plan: Plan) -> int:
        """How many images to run at once: enough to fill the device, and no more."""

    @staticmethod
    @abstractmethod
    def langevin(state: ChainState, output: Tensor) -> None:
        """Apply one sampling update to `state.x` in place, given the network's output."""

    @classmethod
    def hash_kernel(cls) -> HashKernel | None:
        """The kernel that hashes weights on this kind of device, or None to use torch."""
        return None

    def capture(self, action: Action) -> Action:
        """Return an equivalent action that is as cheap to repeat as the device allows.

        Capturing may run the action.
        """
        return action


def precisions_from(precision: str) -> list[str]:
    """This precision, then those to try when a value leaves its range."""
    return list(DTYPES)[list(DTYPES).index(precision) :]


def even_parts(count: int, most: int) -> list[slice]:
    """Split `count` items into the fewest slices of at most `most`, in two sizes at most."""
    parts = -(-count // most)
    return [slice(count * k // parts, count * (k + 1) // parts) for k in range(parts)]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Append zeros along the last dimensions, until they have these sizes."""
    missing = [size - have for size, have in zip(sizes[::-1], tensor.shape[::-1], strict=False)]
    padding = [amount for count in missing for amount in (0, count)]
    return torch.nn.functional.pad(tensor, padding) if any(missing) else tensor
