"""Hashes all of a model's weights, quickly enough to do it on every call.

Each tensor's memory is cut into blocks of integer words. A block's hash is the sum of its words
times fixed random odd numbers, modulo 2^64. A plain sum would miss swaps and pairs of sign flips.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

BLOCK_WORDS = 4096

# (blocks, word bytes, multipliers, target). `blocks` is int64 [B, 2]: addresses and word counts.
HashKernel = Callable[[Tensor, int, Tensor, Tensor], None]


class Hasher:
    """Hashes tensors that are on one device, with the kernel if there is one and else with torch.

    A call returns an int64 hash for each block.
    """

    def __init__(self, tensors: Sequence[Tensor], kernel: HashKernel | None) -> None:
        narrowest = min(tensor.itemsize for tensor in tensors)
        word = {1: torch.int8, 2: torch.int16}.get(narrowest, torch.int32)
        self.words = [_memory_of(tensor).view(word) for tensor in tensors]
        self.block_counts = [-(-len(words) // BLOCK_WORDS) for words in self.words]
        self.kernel, self.addresses = kernel, list[int]()

    @cached_property
    def multipliers(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        numbers = torch.randint(2**31, [BLOCK_WORDS], generator=generator, device="cpu") | 1
        return numbers.to(self.words[0].device, torch.int32)

    def __call__(self) -> Tensor:
        addresses = [words.data_ptr() for words in self.words]
        if self.kernel is None or 0 in addresses:  # torch raises an error for freed storage
            return self.by_torch()
        if addresses != self.addresses:  # `share_memory`, for one, moves a tensor's memory
            self.addresses, self.blocks = addresses, self._blocks()
        hashes = self.blocks.new_empty(len(self.blocks))
        self.kernel(self.blocks, self.words[0].itemsize, self.multipliers, hashes)
        return hashes

    def by_torch(self) -> Tensor:
        zeros = self.words[0].new_zeros(BLOCK_WORDS)
        parts = [part for w in self.words for part in (w, zeros[: -len(w) % BLOCK_WORDS])]
        return (torch.cat(parts).view(-1, BLOCK_WORDS) * self.multipliers.long()).sum(1)

    def _blocks(self) -> Tensor:
        rows = [
            (words.data_ptr() + start * words.itemsize, min(BLOCK_WORDS, len(words) - start))
            for words in self.words
            for start in range(0, len(words), BLOCK_WORDS)
        ]
        return torch.tensor(rows, device=self.words[0].device)


def _memory_of(tensor: Tensor) -> Tensor:
    """A flat view of the memory from the tensor's first value to its last, whatever its strides."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([last + 1], [1])
