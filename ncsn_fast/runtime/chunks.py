"""Work through a batch in chunks, which shrink if memory runs out."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from ncsn_fast.backends.failures import is_out_of_memory

Result = TypeVar("Result")


def in_chunks(
    count: int, limit: int, work: Callable[[slice], Result], free_memory: Callable[[], None]
) -> Iterator[tuple[slice, Result]]:
    """Chunks are as even as they can be, so that a run needs two sizes at most."""
    start, freed = 0, False
    while start < count:
        chunks_left = -(-(count - start) // limit)
        size = -(-(count - start) // chunks_left)
        part = slice(start, start + size)
        try:
            result = work(part)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if size == 1 and freed:
                raise MemoryError("the device has too little free memory for one image") from error
            limit, freed = max(1, size // 2), True
        else:
            yield part, result
            start += size
            continue
        free_memory()  # out here, where the traceback no longer holds the failed chunk's buffers
