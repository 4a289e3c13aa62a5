"""Work through a batch in chunks, which shrink if memory runs out."""

from collections.abc import Callable, Iterator

from ncsn_fast.backends.failures import is_out_of_memory


def in_chunks[Result](
    count: int, limit: int, work: Callable[[slice], Result], free_memory: Callable[[], None]
) -> Iterator[tuple[slice, Result]]:
    """Yield each slice of `count` items with `work(slice)`, in chunks of at most `limit`.

    The chunks are as even as they can be, so that one limit needs two sizes at most.
    """
    start = 0

    def attempt(most: int) -> tuple[slice, Result]:
        chunks_left = -(-(count - start) // most)
        part = slice(start, start - (start - count) // chunks_left)
        return part, work(part)

    while start < count:
        (part, result), limit = within_memory(min(limit, count - start), attempt, free_memory)
        yield part, result
        start = part.stop


def within_memory[Result](
    limit: int, attempt: Callable[[int], Result], free_memory: Callable[[], None]
) -> tuple[Result, int]:
    """Call `attempt(limit)`, halving the limit each time that memory runs out.

    Returns the result and the limit that worked.
    """
    freed = False
    while True:
        try:
            return attempt(limit), limit
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if limit == 1 and freed:
                raise MemoryError("the device has too little free memory for one image") from error
            limit, freed = max(1, limit // 2), True
        free_memory()  # after `except`, when the traceback no longer holds the failed buffers
