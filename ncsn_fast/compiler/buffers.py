"""Give values that are never needed at the same time the same buffer."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

from ncsn_fast.compiler.operations import Conv, Operation, Value


def share_buffers(operations: list[Operation]) -> tuple[Operation, ...]:
    """Renumber the buffers. Only values of one shape share, and never the input or output."""
    last_read = {value: index for index, op in enumerate(operations) for value in op.reads}
    free: defaultdict[tuple[int, ...], list[Value]] = defaultdict(list)
    placed = {operations[0].source: operations[0].source}
    numbers = count(1)
    renumbered: list[Operation] = []
    for index, op in enumerate(operations):
        # The buffer freed last is the likeliest to be still in the cache.
        spare = free[op.target[1:]] if op is not operations[-1] else []
        placed[op.target] = spare.pop() if spare else op.target._replace(buffer=next(numbers))
        moved = replace(op, source=placed[op.source], target=placed[op.target])
        if isinstance(moved, Conv):
            moved = replace(moved, residuals=tuple(placed[value] for value in moved.residuals))
        renumbered.append(moved)
        for value in dict.fromkeys(op.reads):
            if last_read[value] == index and index > 0:
                free[value[1:]].append(placed[value])
    return tuple(renumbered)
