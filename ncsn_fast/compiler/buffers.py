"""The compiler's last pass: values that are never needed at the same time share a buffer."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ncsn_fast.compiler.operations import Value

    Step = tuple[Sequence[Value], Value | None]  # what an operation reads, and what it writes


def assign_buffers(steps: Sequence["Step"], apart: Collection["Value"]) -> dict["Value", int]:
    """A buffer number for each value. Only values of one shape share, and none that is `apart`."""
    last_read = {value: number for number, (reads, _) in enumerate(steps) for value in reads}
    free: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    buffers, numbers = {}, count()
    for number, (reads, target) in enumerate(steps):
        if target is not None:
            # The buffer freed last is the likeliest to be still in the cache.
            spare = [] if target in apart else free[target.shape]
            buffers[target] = spare.pop() if spare else next(numbers)
        for value in dict.fromkeys(reads):
            if last_read[value] == number and value not in apart:
                free[value.shape].append(buffers[value])
    return buffers
