"""The definition of the noise: Philox4x32-10 (Salmon et al. 2011), then Box-Muller.

The key is the seed. For an image of D values, with Q = ceil(D / 4), the counter
(q, draw, index's low word, index's high word) gives the values q, q + Q, q + 2Q and q + 3Q.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.arguments import whole_number

WORD = 0xFFFFFFFF
START_DRAW = WORD  # the draw for a chain's first state; its steps use draws 1, 2, ...
Words = tuple[Tensor, Tensor, Tensor, Tensor]


def key_of(seed: int | None) -> Tensor:
    """The seed's 64 bits as int64 [1], as the kernels read them."""
    return torch.tensor([settled_seed(seed)], dtype=torch.uint64, device="cpu").view(torch.int64)


def settled_seed(seed: int | None) -> int:
    """Check the seed and return it. If it is None, draw one from torch's global generator."""
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return whole_number("seed", seed, limit=2**64)


def philox(counter: Words, seed: Tensor) -> Words:
    """Compute Philox4x32-10's four random words for this counter and seed.

    Each 32-bit word is held in an int64, whose products wrap round as a uint64's do.
    """
    a, b, c, d = counter
    low, high = seed & WORD, (seed >> 32) & WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = ((second >> 32) & WORD) ^ b ^ low, ((first >> 32) & WORD) ^ d ^ high
        b, d = second & WORD, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def uniform(seed: Tensor, indices: Tensor, draw: Tensor | int, size: int) -> Tensor:
    """Draw uniform values in [0, 1), as [len(indices), size]."""
    return _unit(torch.cat(_words(seed, indices, draw, size), dim=1)[:, :size])


def normal(seed: Tensor, indices: Tensor, draw: Tensor | int, size: int) -> Tensor:
    """Draw standard normal values, as [len(indices), size]."""
    a, b, c, d = _words(seed, indices, draw, size)
    quarters = []
    for radius_bits, angle_bits in ((a, b), (c, d)):
        radius = (-2 * torch.log(((radius_bits >> 1).float() + 0.5) * 2.0**-31)).sqrt()
        angle = 2 * math.pi * _unit(angle_bits)
        quarters += [radius * angle.cos(), radius * angle.sin()]
    return torch.cat(quarters, dim=1)[:, :size]


class ImageNoise(NamedTuple):
    """Draws random images of one shape, on the key's device."""

    key: Tensor
    shape: tuple[int, ...]

    def uniform(self, indices: Tensor, draw: int) -> Tensor:
        return self._shaped(uniform, indices, draw)

    def normal(self, indices: Tensor, draw: int) -> Tensor:
        return self._shaped(normal, indices, draw)

    def _shaped(self, kind: Callable[..., Tensor], indices: Tensor, draw: int) -> Tensor:
        values = kind(self.key, indices.to(self.key.device), draw, math.prod(self.shape))
        return values.reshape(-1, *self.shape)


def _unit(bits: Tensor) -> Tensor:
    return (bits >> 8).float() * 2.0**-24


def _words(seed: Tensor, indices: Tensor, draw: Tensor | int, size: int) -> Words:
    position = torch.arange(-(-size // 4), device=indices.device)
    index = indices[:, None]
    return philox((position, torch.as_tensor(draw).to(index), index & WORD, index >> 32), seed)
