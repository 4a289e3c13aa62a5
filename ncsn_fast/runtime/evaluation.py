"""One evaluation of the network on any batch, with current weights and safe from overflow."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ncsn_fast.runtime.captured import Work
from ncsn_fast.runtime.chunks import in_chunks
from ncsn_fast.runtime.compiled import CompiledModule, running_on


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def evaluate_network(compiled: CompiledModule, x: Tensor, labels: Tensor, frozen: bool) -> Tensor:
    """A new contiguous float32 tensor, not yet divided by sigma. `frozen` trusts the weights."""
    with running_on(compiled.choice):
        if is_capturing(x):  # nothing can be read back, so the checks below cannot be made
            if not frozen:
                compiled.pack_in_users_graph(compiled.policy.last)
            return _run(compiled, x, labels, compiled.policy.last, capturing=True)

        def attempt(precision: str) -> Tensor:
            # Checking afterwards lets a GPU work while the host prepares the check.
            generation = compiled.generation
            may_be_current = generation and x.is_cuda and not compiled.packed_in_graphs
            output = _run(compiled, x, labels, precision) if may_be_current else None
            if (frozen or compiled.refresh() == generation) and output is not None:
                return output
            return _run(compiled, x, labels, precision)

        # An overflow anywhere reaches the output as NaN.
        output, precision = compiled.policy.run(x, attempt, lambda y: y.sum().isfinite())
        compiled.count_fallback(precision, len(x))
        return output


def _run(
    compiled: CompiledModule, x: Tensor, labels: Tensor, precision: str, capturing: bool = False
) -> Tensor:
    limit = compiled.chunk_size(compiled.plan(tuple(x.shape[1:])))
    output = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    labels = labels.expand(len(x))

    def run_chunk(part: slice) -> None:
        work = Work((part.stop - part.start, *x.shape[1:]), precision)
        with nullcontext(compiled.pin(work)) if capturing else compiled.lease(work) as captured:
            program = captured.program
            program.x.copy_(x[part])
            program.labels.copy_(labels[part])
            (program.run if capturing else captured.replay)()
            output[part] = program.output

    for _ in in_chunks(len(x), limit, run_chunk, compiled.pool.clear):
        pass
    return output
