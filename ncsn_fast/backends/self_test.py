"""Compares a new program with the torch back end, on its own device, before its first use."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from ncsn_fast.backends.interface import Backend, ChainState, Row
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.backends.program import Action, Program
from ncsn_fast.compiler.operations import Conv
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.compiler.summary import unfused_flops
from ncsn_fast.recording.graph import Node, Weight

# A relative L2 error up to this passes at once. A larger one must be explained by rounding.
SMALL_ERROR = {"fp32": 1e-4, "fp16": 5e-3, "fp8": 5e-3}
ROUNDING_FACTOR = 3  # how many times torch's own error in the same precision is still rounding
ROUNDING_DRAWS = 8
# A value that rounds across the kink of a ReLU or a max pool can move a gradient this far.
KINK_ERROR = 5e-2
JITTER = 2e-6  # of the input's deviation; it is added so that each draw rounds differently
UPDATE_TOLERANCE = 1e-3  # absolute, where each term of the update is of about unit size
STATE_ROUNDING = 1e-6  # relative, for data whose values are far above 1


class Captured(Protocol):
    """`replay` runs the program and then, if there is a chain state, one update of that."""

    @property
    def program(self) -> Program: ...
    @property
    def state(self) -> ChainState | None: ...
    @property
    def replay(self) -> Action: ...


class WrongResult(RuntimeError):
    """The device computed something other than what the torch back end defines."""


def build_and_test[Tested: Captured](
    make: Callable[[Backend], Tested], backend: Backend, plan: Plan
) -> Tested:
    """Build a program with `make(backend)`, test it, and return it."""
    built = make(backend)
    if not _check_step(built, backend, plan):
        # These weights overflow the precision, so the same kernels are tested on milder ones.
        twin = type(backend)(backend.device, backend.precision, cache(_mild_weight))
        if not _check_step(make(twin), twin, plan):
            raise WrongResult("the torch back end gives no finite result to compare with")
    return built


def check_update_alone(backend: type[Backend], state: ChainState) -> None:
    """Test the Langevin update with no network, for scores that are plain functions."""
    generator = torch.Generator(state.x.device).manual_seed(0)
    x, score = (torch.empty_like(state.x).normal_(generator=generator) for _ in range(2))
    _fill_update(state, label=0, drift=0.5, generator=generator)
    state.x.copy_(x)
    before = _copy_of(state)
    backend.langevin(state, score)
    _check_update(state, before, score)


def image_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each image's relative L2 error."""
    return (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def _check_step(built: Captured, backend: Backend, plan: Plan) -> bool:
    """Replay the program on random images, and raise WrongResult if it is wrong.

    Returns False if the torch back end overflows or gives all zeros, which leaves no verdict.
    """
    program, state, device = built.program, built.state, backend.device
    generator = torch.Generator(device).manual_seed(0)
    inputs = [
        _test_input(*pair, plan, generator)
        for pair in zip(plan.inputs, program.inputs, strict=True)
    ]
    reference = _reference(backend, "fp32", plan)
    exact = _evaluate(reference, reference.run, inputs, plan.images)
    size = exact[0].square().mean().sqrt().item()
    if not 0 < size < math.inf:
        return False
    if state is not None:
        _fill_update(state, float(inputs[1][0]), drift=1 / size, generator=generator)

    found = _evaluate(program, built.replay, inputs, plan.images)
    error = _worst_error(found, exact, plan)
    is_half = any(node.dtype.itemsize == 2 for node in plan.tensors)
    small = SMALL_ERROR["fp16" if is_half else backend.precision]
    if not error <= small:  # true for NaN
        rounded = _reference(backend, backend.precision, plan)
        for _ in range(ROUNDING_DRAWS):
            jittered = [_jittered(x, generator) for x in inputs]
            result = _evaluate(rounded, rounded.run, jittered, plan.images)
            if not math.isfinite(rounding := _worst_error(result, exact, plan)):
                return False
            if error <= small + ROUNDING_FACTOR * rounding:
                break
        else:
            raise WrongResult(
                f"the network's output is {error:.2%} off, where the torch back end in "
                f"{backend.precision} is {rounding:.2%} off"
            )
    # The interpreter has no races, and PyTorch's own products need not repeat to the bit.
    must_repeat = device.type == "cuda" and not unfused_flops(plan).total()
    if must_repeat and not torch.equal(
        _evaluate(program, built.replay, inputs, plan.images)[0], found[0]
    ):
        raise WrongResult("the network's output changes from run to run")
    if state is not None:
        before = replace(_copy_of(state), x=inputs[0].clone())
        _evaluate(program, built.replay, inputs, plan.images)
        _check_update(state, before, program.outputs[0])
    return True


def _is_image(x: Tensor) -> bool:
    return x.ndim >= 3 and x.shape[-1] > 1 and (x.is_floating_point() or x.is_complex())


def _test_input(node: Node, example: Tensor, plan: Plan, generator: torch.Generator) -> Tensor:
    """Make a test input: random values in its range for an image, and else a copy of the example.

    So labels and sigmas keep the caller's values.
    """
    if not _is_image(example):
        return example.clone()
    ingests = (op for op in plan.images_ingested.values() if op.tensor is node)
    centre, reach = next(((op.centre, 1 / abs(op.scale)) for op in ingests), (0.5, 0.5))
    return torch.empty_like(example).uniform_(centre - reach, centre + reach, generator=generator)


def _jittered(x: Tensor, generator: torch.Generator) -> Tensor:
    if not _is_image(x):
        return x
    steps = max(JITTER, torch.finfo(x.dtype).eps)
    return x + steps * x.std() * torch.empty_like(x).normal_(generator=generator)


def _reference(like: Backend, precision: str, plan: Plan) -> Program:
    backend = TorchBackend(like.device, precision, like.read)
    backend.search = False
    return backend.program(plan, backend.chunk_size(plan))


def _evaluate(program: Program, run: Action, inputs: list[Tensor], images: int) -> list[Tensor]:
    """Run on these inputs, and return the outputs of each pass: forward, then any backward."""
    for target, value in zip(program.inputs, inputs, strict=True):
        target.copy_(value)
    run()
    return [_side_by_side(half.outputs, images) for half in program.halves or [program]]


def _side_by_side(outputs: list[Tensor], images: int) -> Tensor:
    """Flatten and concatenate the outputs, with a row for each image if they are all batched."""
    real = [torch.view_as_real(y) if y.is_complex() else y for y in outputs]
    rows = images if all(y.shape[:1] == (images,) for y in real) else 1
    return torch.cat([y.reshape(rows, -1).float() for y in real], 1)


def _worst_error(found: list[Tensor], expected: list[Tensor], plan: Plan) -> float:
    """The largest relative error of any image in either pass.

    A gradient's error is reduced by `KINK_ERROR` if the plan has a ReLU or a max pool.
    """
    forward, *backward = map(image_errors, found, expected)
    allowance = KINK_ERROR * any(op.has_kink for op in plan.operations if isinstance(op, Conv))
    return torch.cat([forward, *(errors - allowance for errors in backward)]).max().item()


def _fill_update(state: ChainState, label: float, drift: float, generator: torch.Generator) -> None:
    """Fill the state with test values, so that each term of the update has a different weight.

    The seed and the indices are random, and use more than 32 bits.
    """
    # An adapting step multiplies the noise by about `drift`, and the output by its square.
    ratio = 1 if state.ratios is None else drift
    langevin = label, 1234, drift / ratio**2, 0.9 / ratio, 0.6, 0.3
    row = Row(*langevin, 0.8, 1, 0.5 * drift, 0.1, 0.9, 0.7, -0.4, 0.25)
    state.row.copy_(state.row.new_tensor(row))
    if state.history is not None:
        state.history.normal_(generator=generator)
    state.seed.random_(generator=generator)
    state.indices.random_(generator=generator)
    if state.known is not None:
        state.known.uniform_(generator=generator).masked_fill_(state.known < 0.5, math.nan)


def _copy_of(state: ChainState) -> ChainState:
    return ChainState(*(part if part is None else part.clone() for part in vars(state).values()))  # type: ignore[arg-type]


def _check_update(state: ChainState, before: ChainState, score: Tensor) -> None:
    """Compare the state with torch's update of `before`, which is overwritten."""
    TorchBackend.langevin(before, score)
    for found, right in ((state.x, before.x), (state.history, before.history)):
        if found is None or right is None:
            continue
        if not torch.allclose(found, right, rtol=STATE_ROUNDING, atol=UPDATE_TOLERANCE):
            error = (found - right).abs().max().item()
            raise WrongResult(f"the Langevin update is off by up to {error:.3g}")


def _mild_weight(weight: Weight) -> Tensor:
    """A random parameter of the same shape, which keeps the activations near unit size."""
    if not isinstance(weight.tensor, torch.nn.Parameter) or not weight.dtype.is_floating_point:
        return weight.tensor
    generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode()))
    z = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
    return (0.5 * z / math.sqrt(z[0].numel()) if z.ndim > 1 else 0.5 + 0.1 * z).to(weight.dtype)
