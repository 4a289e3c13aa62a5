"""The hash of each block of a model's weights. ncsn_fast/backends/hashing.py defines it."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.launch import launch


@triton.jit
def hash_kernel(
    blocks: tl.tensor,
    multipliers: tl.tensor,
    target: tl.tensor,
    WORD_BYTES: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    block, at = tl.program_id(0), tl.arange(0, BLOCK_WORDS)
    address, count = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    if WORD_BYTES == 2:
        words = tl.load(address.to(tl.pointer_type(tl.int16)) + at, mask=at < count, other=0)
    else:
        words = tl.load(address.to(tl.pointer_type(tl.int32)) + at, mask=at < count, other=0)
    tl.store(target + block, tl.sum(words.to(tl.int64) * tl.load(multipliers + at).to(tl.int64)))


def hash_blocks(blocks: Tensor, word_bytes: int, multipliers: Tensor, target: Tensor) -> None:
    """Write each block's hash to `target`.

    `blocks` is int64 [B, 2]: each block's address and its number of words.
    """
    launch(
        hash_kernel,
        (len(blocks),),
        blocks,
        multipliers,
        target,
        WORD_BYTES=word_bytes,
        BLOCK_WORDS=len(multipliers),
        num_warps=8,
    )
