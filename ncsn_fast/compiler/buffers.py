"""The compiler's last pass: values that are never needed at the same time share a buffer."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ncsn_fast.compiler.operations import Operation, Value


def assign_buffers(operations: Sequence["Operation"]) -> dict["Value", int]:
    """Each value's buffer. Only values of one shape share, and never the input or the output."""
    last_read = {value: op for op in operations for value in op.reads}
    free: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    first = operations[0].source
    buffers, numbers = {first: 0}, count(1)
    for op in operations:
        # The buffer freed last is the likeliest to be still in the cache.
        spare = free[op.target.shape] if op is not operations[-1] else []
        buffers[op.target] = spare.pop() if spare else next(numbers)
        for value in dict.fromkeys(op.reads):
            if last_read[value] is op and value != first:
                free[value.shape].append(buffers[value])
    return buffers
