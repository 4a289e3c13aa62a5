"""The Langevin update with its Philox noise. ncsn_fast/backends/philox.py defines the noise."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch

BLOCK = tl.constexpr(128)  # Philox counters, of four values each


@triton.jit
def _box_muller(radius_bits: tl.tensor, angle_bits: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2 * tl.log(((radius_bits >> 1).to(tl.float32) + 0.5) * 2.0**-31))
    angle = (angle_bits >> 8).to(tl.float32) * (6.283185307179586 * 2.0**-24)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def _normals(seed: tl.tensor, index: tl.tensor, draw: tl.tensor, position: tl.tensor) -> tl.tensor:
    """[4, BLOCK], by quarter of the image."""
    zero = tl.zeros_like(position)
    low, high = index.to(tl.int32), (index >> 32).to(tl.int32)
    a, b, c, d = tl.philox(seed, position, zero + draw, zero + low, zero + high)
    z0, z1 = _box_muller(a[None, :], b[None, :])
    z2, z3 = _box_muller(c[None, :], d[None, :])
    part = tl.arange(0, 4)[:, None]
    return tl.where(part < 2, tl.where(part == 0, z0, z1), tl.where(part == 2, z2, z3))


@triton.jit(do_not_specialize=["values"])
def langevin_kernel(
    x: tl.tensor,
    output: tl.tensor,
    known: tl.tensor,
    row: tl.tensor,
    indices: tl.tensor,
    seed: tl.tensor,
    values: tl.tensor,
) -> None:
    quarter = tl.cdiv(values, 4)
    blocks = tl.cdiv(quarter, BLOCK)
    image = tl.program_id(0) // blocks
    position = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    within = tl.arange(0, 4)[:, None] * quarter + position[None, :]
    exists = (position[None, :] < quarter) & (within < values)
    at = image.to(tl.int64) * values + within

    key, index, draw = tl.load(seed), tl.load(indices + image), tl.load(row + 1).to(tl.int32)
    drift, noise, carry = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    z = _normals(key, index, draw, position)
    change = drift * tl.load(output + at, mask=exists, other=0.0) + noise * z
    if carry != 0:
        change += carry * _normals(key, index, draw - 1, position)
    state = tl.load(x + at, mask=exists, other=0.0) + change
    if known is not None:
        imposed = tl.load(known + at, mask=exists, other=0.0)
        state = tl.where(imposed == imposed, imposed + tl.load(row + 5) * z, state)  # not NaN
    tl.store(x + at, state, mask=exists)


def langevin(
    x: Tensor, output: Tensor, known: Tensor | None, row: Tensor, indices: Tensor, seed: Tensor
) -> None:
    """Everything that changes from step to step is read from device memory."""
    values = x.numel() // len(x)
    programs = len(x) * triton.cdiv(triton.cdiv(values, 4), BLOCK.value)
    launch(langevin_kernel, (programs,), x, output, known, row, indices, seed, values)
