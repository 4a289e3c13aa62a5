"""One run of a plan, with current weights and safe from overflow."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.compiler.operations import Plan
from ncsn_fast.runtime.captured import Work
from ncsn_fast.runtime.chunks import within_memory
from ncsn_fast.runtime.compiled import CompiledModule, running_on
from ncsn_fast.runtime.precision import origin_of


class Results(NamedTuple):
    outputs: list[Tensor]
    handed_on: Tensor | None  # as `Program.handed_on`

    def are_finite(self) -> Tensor:
        """An overflow anywhere makes one of them NaN or infinite."""
        tensors = self.outputs if self.handed_on is None else [*self.outputs, self.handed_on]
        sums = [t.sum(dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
        return sum(sums[1:], sums[0]).isfinite()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def run_plan(
    compiled: CompiledModule, plan: Plan, inputs: list[Tensor], frozen: bool
) -> list[Tensor]:
    """The outputs as new contiguous tensors. `frozen` trusts the weights."""
    device = compiled.choice.device
    with running_on(compiled.choice):
        if is_capturing(device):  # nothing can be read back, so the checks below cannot be made
            if not frozen:
                compiled.pack_in_users_graph(plan, compiled.policy.last)
            return _run(compiled, plan, inputs, compiled.policy.last, capturing=True).outputs
        compiled.follow(plan)

        def attempt(precision: str) -> Results:
            # Checking afterwards lets a GPU work while the host prepares the check.
            generation = compiled.generation
            may_be_current = generation and device.type == "cuda" and not compiled.packed_in_graphs
            results = _run(compiled, plan, inputs, precision) if may_be_current else None
            if (frozen or compiled.refresh() == generation) and results is not None:
                return results
            return _run(compiled, plan, inputs, precision)

        x = max(inputs, key=lambda tensor: (tensor.ndim, tensor.numel()))
        results, precision = compiled.policy.run(x, origin_of(plan), attempt, Results.are_finite)
        compiled.count_fallback(precision, plan.images)
        return results.outputs


def _run(
    compiled: CompiledModule,
    plan: Plan,
    inputs: list[Tensor],
    precision: str,
    capturing: bool = False,
) -> Results:
    def run(chunk: int) -> Results:
        work = Work(plan, precision, chunk)
        with (
            nullcontext(compiled.pin(work))
            if capturing
            else compiled.lease(work, inputs) as captured
        ):
            program = captured.program
            for target, value in zip(program.inputs, inputs, strict=True):
                if value.device != target.device and value.numel() == 1:
                    target.fill_(value.item())  # a fill can be captured, where a copy cannot
                else:
                    target.copy_(value)
            (program.run if capturing else captured.replay)()
            pairs = zip(program.outputs, plan.outputs, strict=True)
            outputs = [output.to(node.dtype, copy=True) for output, node in pairs]
            return Results(
                outputs, None if program.handed_on is None else program.handed_on.clone()
            )

    return within_memory(min(plan.images, compiled.chunk_size(plan)), run, compiled.pool.clear)[0]
