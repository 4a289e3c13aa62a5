"""The Langevin update with its Philox noise. ncsn_fast/backends/philox.py defines the noise."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch

BLOCK = tl.constexpr(128)  # Philox counters, of four values each
# Indices into a `Row`. ncsn_fast/backends/interface.py defines it, and the update's equation.
DRAW, DRIFT, NOISE, CARRY, KNOWN_SIGMA = map(tl.constexpr, range(1, 6))
KEEP, ADAPTS, TO_DENOISED, LOW, HIGH, DENOISED = map(tl.constexpr, range(6, 12))
HISTORY = tl.constexpr(2)


@triton.jit
def _box_muller(radius_bits: tl.tensor, angle_bits: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2 * tl.log(((radius_bits >> 1).to(tl.float32) + 0.5) * 2.0**-31))
    angle = (angle_bits >> 8).to(tl.float32) * (6.283185307179586 * 2.0**-24)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def _normals(seed: tl.tensor, index: tl.tensor, draw: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Draw standard normals [4, BLOCK] from these counters, with a row for each quarter image."""
    zero = tl.zeros_like(position)
    low, high = index.to(tl.int32), (index >> 32).to(tl.int32)
    a, b, c, d = tl.philox(seed, position, zero + draw, zero + low, zero + high)
    z0, z1 = _box_muller(a[None, :], b[None, :])
    z2, z3 = _box_muller(c[None, :], d[None, :])
    part = tl.arange(0, 4)[:, None]
    return tl.where(part < 2, tl.where(part == 0, z0, z1), tl.where(part == 2, z2, z3))


@triton.jit
def _places(first: tl.tensor, values: tl.tensor) -> tl.tuple:
    """A block of counters, the places [4, BLOCK] of their values in an image, and which exist."""
    position, quarter = first + tl.arange(0, BLOCK), tl.cdiv(values, 4)
    within = tl.arange(0, 4)[:, None] * quarter + position[None, :]
    return position, within, (position[None, :] < quarter) & (within < values)


@triton.jit(do_not_specialize=["values"])
def ratios_kernel(
    output: tl.tensor,
    row: tl.tensor,
    seed: tl.tensor,
    indices: tl.tensor,
    ratios: tl.tensor,
    values: tl.tensor,
) -> None:
    """Store each image's |z| / |output| if the step adapts, else 1. One program takes an image."""
    image, ratio = tl.program_id(0), 1.0
    if tl.load(row + ADAPTS) != 0:
        key, index, draw = tl.load(seed), tl.load(indices + image), tl.load(row + DRAW).to(tl.int32)
        noise_squares = tl.zeros([4, BLOCK], tl.float32)
        output_squares, first = noise_squares, tl.zeros_like(image)
        while first < tl.cdiv(values, 4):
            position, within, exists = _places(first, values)
            z = tl.where(exists, _normals(key, index, draw, position), 0.0)
            own = tl.load(output + image.to(tl.int64) * values + within, mask=exists, other=0.0)
            noise_squares += z * z
            output_squares += own * own
            first += BLOCK
        ratio = tl.sqrt(tl.sum(noise_squares) / tl.sum(output_squares))
    tl.store(ratios + image, ratio)


@triton.jit(do_not_specialize=["values"])
def langevin_kernel(
    output: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    seed: tl.tensor,
    indices: tl.tensor,
    known: tl.tensor,
    history: tl.tensor,
    ratios: tl.tensor,
    values: tl.tensor,
) -> None:
    blocks = tl.cdiv(tl.cdiv(values, 4), BLOCK)
    image = tl.program_id(0) // blocks
    position, within, exists = _places(tl.program_id(0) % blocks * BLOCK, values)
    at = image.to(tl.int64) * values + within

    key, index, draw = tl.load(seed), tl.load(indices + image), tl.load(row + DRAW).to(tl.int32)
    drift, noise, carry = tl.load(row + DRIFT), tl.load(row + NOISE), tl.load(row + CARRY)
    z = _normals(key, index, draw, position)
    own, state = tl.load(output + at, mask=exists, other=0.0), tl.load(x + at, exists, other=0.0)
    if history is None:
        change = drift * own + noise * z
    else:
        ratio = tl.load(ratios + image)
        change = ratio * ratio * drift * own + ratio * noise * z
        later = state + tl.load(row + TO_DENOISED) * own
        later = tl.minimum(tl.maximum(later, tl.load(row + LOW)), tl.load(row + HIGH))
        for age in tl.static_range(HISTORY):
            slot = history + (image.to(tl.int64) * HISTORY + age) * values + within
            earlier = tl.load(slot, mask=exists, other=0.0)
            change += tl.load(row + DENOISED + age) * later
            tl.store(slot, later, mask=exists)
            later = earlier
        change += tl.load(row + DENOISED + HISTORY) * later
        state *= tl.load(row + KEEP)
    if carry != 0:
        change += carry * _normals(key, index, draw - 1, position)
    state += change
    if known is not None:
        imposed = tl.load(known + at, mask=exists, other=0.0)
        noisy = imposed + tl.load(row + KNOWN_SIGMA) * z
        state = tl.where(imposed == imposed, noisy, state)  # not NaN
    tl.store(x + at, state, mask=exists)


def langevin(
    output: Tensor,
    x: Tensor,
    row: Tensor,
    seed: Tensor,
    indices: Tensor,
    known: Tensor | None,
    history: Tensor | None,
    ratios: Tensor | None,
) -> None:
    """Launch one update of x, in place.

    All that changes from step to step is read from device memory, so a graph can replay it.
    """
    values = x.numel() // len(x)
    if ratios is not None:
        launch(ratios_kernel, (len(x),), output, row, seed, indices, ratios, values)
    grid = (len(x) * triton.cdiv(triton.cdiv(values, 4), BLOCK.value),)
    launch(langevin_kernel, grid, output, x, row, seed, indices, known, history, ratios, values)
