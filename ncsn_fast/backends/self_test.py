"""Compares a new program with the torch back end, on its own device, before its first use."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ncsn_fast.backends.interface import Action, Backend, ChainState, Program
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.compiler.operations import Plan

# The batch repeats this many random images, so a short reference run covers all of it.
DISTINCT_IMAGES = 3
# A relative L2 error up to this passes at once. A larger one must be explained by rounding.
SMALL_ERROR = {"fp32": 1e-4, "fp16": 5e-3, "fp8": 5e-3}
ROUNDING_FACTOR = 3  # how many times torch's own error in the same precision is still rounding
ROUNDING_DRAWS = 8
JITTER = 1e-6  # added to the input, so that each draw rounds differently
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


Tested = TypeVar("Tested", bound=Captured)


class WrongResult(RuntimeError):
    """The device computed something other than what the torch back end defines."""


def build_and_test(
    make: Callable[[Backend], Tested], backend: Backend, plan: Plan, weights: Mapping[str, Tensor]
) -> Tested:
    """What `make` builds on a back end that holds these weights, once it has passed the test."""
    built = make(backend)
    if not _check_step(built, backend, plan, weights):
        # These weights overflow the precision, so the same kernels are tested on milder ones.
        twin, weights = type(backend)(backend.device, backend.precision), _mild_weights(weights)
        twin.load(plan, weights)
        if not _check_step(make(twin), twin, plan, weights):
            raise WrongResult("the torch back end gives no finite result to compare with")
    return built


def check_update_alone(backend: type[Backend], state: ChainState) -> None:
    """Test the Langevin update with no network, for scores that are plain functions."""
    generator = torch.Generator(state.x.device).manual_seed(0)
    x, score = (torch.empty_like(state.x).normal_(generator=generator) for _ in range(2))
    _fill_update(state, label=0, drift=0.5, generator=generator)
    state.x.copy_(x)
    backend.langevin(state, score)
    _check_update(state, x, score)


def image_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each image's relative L2 error."""
    return (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def _check_step(
    built: Captured, backend: Backend, plan: Plan, weights: Mapping[str, Tensor]
) -> bool:
    """Raise WrongResult if a replay is wrong. Returns False if an overflow leaves that open."""
    program, state, device = built.program, built.state, backend.device
    generator = torch.Generator(device).manual_seed(0)
    count = min(len(program.x), DISTINCT_IMAGES)
    images = torch.empty_like(program.x[:count]).uniform_(-1, 1, generator=generator)
    centre, scale = plan.input_map
    x = centre + images / scale
    levels = max(len(layer.norm) for layer in backend.layers.values() if layer.norm is not None)
    labels = torch.full((count,), levels - 1, device=device)
    if state is None:  # a chain has one label for all of its images
        labels = (labels + torch.arange(count, device=device)) % levels
    exact = _reference(device, "fp32", plan, weights, labels)(x)
    size = exact.square().mean().sqrt().item()
    if not 0 < size < math.inf:
        return False

    copies = torch.arange(len(program.x), device=device) % count
    if state is None:
        program.labels.copy_(labels[copies])
    else:
        _fill_update(state, label=levels - 1, drift=1 / size, generator=generator)

    def run() -> Tensor:
        program.x.copy_(x[copies])
        program.output.fill_(math.nan)
        built.replay()
        return program.output.clone()

    found = run()
    error = image_errors(found, exact[copies]).max().item()
    small = SMALL_ERROR[backend.precision]
    if not error <= small:  # true for NaN
        rounded = _reference(device, backend.precision, plan, weights, labels)
        for _ in range(ROUNDING_DRAWS):
            jitter = torch.empty_like(x).normal_(std=JITTER / scale, generator=generator)
            rounding = image_errors(rounded(x + jitter), exact).max().item()
            if not math.isfinite(rounding):
                return False
            if error <= small + ROUNDING_FACTOR * rounding:
                break
        else:
            raise WrongResult(
                f"the network's output is {error:.2%} off, where the torch back end in "
                f"{backend.precision} is {rounding:.2%} off"
            )
    if device.type == "cuda" and not torch.equal(run(), found):  # the interpreter has no races
        raise WrongResult("the network's output changes from run to run")
    if state is not None:
        _check_update(state, x[copies], found)
    return True


def _reference(
    device: torch.device, precision: str, plan: Plan, weights: Mapping[str, Tensor], labels: Tensor
) -> Callable[[Tensor], Tensor]:
    """The network on the torch back end, as a function of x."""
    backend = TorchBackend(device, precision)
    backend.search = False
    backend.load(plan, weights)
    program = backend.program(plan, len(labels))
    program.labels.copy_(labels)

    def evaluate(x: Tensor) -> Tensor:
        program.x.copy_(x)
        program.run()
        return program.output

    return evaluate


def _fill_update(state: ChainState, label: int, drift: float, generator: torch.Generator) -> None:
    """Give each term of the update a weight of its own, and the noise keys past 32 bits."""
    draw, noise, carry, known_sigma = 1234, 0.9, 0.6, 0.3
    state.row.copy_(state.row.new_tensor([label, draw, drift, noise, carry, known_sigma]))
    state.seed.random_(generator=generator)
    state.indices.random_(generator=generator)
    if state.known is not None:
        state.known.uniform_(generator=generator).masked_fill_(state.known < 0.5, math.nan)


def _check_update(state: ChainState, before: Tensor, score: Tensor) -> None:
    """Compare the state with torch's update of `before`, which is overwritten."""
    TorchBackend.langevin(
        ChainState(before, state.row, state.seed, state.indices, state.known), score
    )
    if not torch.allclose(state.x, before, rtol=STATE_ROUNDING, atol=UPDATE_TOLERANCE):
        error = (state.x - before).abs().max().item()
        raise WrongResult(f"the Langevin update is off by up to {error:.3g}")


def _mild_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Random weights of the same shapes, which keep the activations near unit size."""
    generator, mild = torch.Generator().manual_seed(0), {}
    for name, weight in weights.items():
        z = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        mild[name] = 0.5 * z / math.sqrt(z[0].numel()) if z.ndim == 4 else 0.5 + 0.1 * z
    return mild
