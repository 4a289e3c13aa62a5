"""Runs a plan once on current weights, and repeats it in a wider precision if it overflows."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.backends.interface import precisions_from
from ncsn_fast.backends.program import Program
from ncsn_fast.compiler.plan import Plan
from ncsn_fast.runtime.captured import CapturedProgram, Work
from ncsn_fast.runtime.chunks import within_memory
from ncsn_fast.runtime.compiled import CompiledModule, running_on
from ncsn_fast.runtime.precision import origin_of, read


class Results(NamedTuple):
    outputs: list[Tensor]
    handed_on: Tensor | None  # `Program.handed_on`: a sum that shows overflows in fused stages

    def are_finite(self) -> Tensor:
        """Whether the outputs and `handed_on` have a finite sum, as a boolean tensor.

        An overflow anywhere in the run makes one of them NaN or infinite.
        """
        tensors = self.outputs if self.handed_on is None else [*self.outputs, self.handed_on]
        sums = [t.sum(dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
        return sum(sums[1:], sums[0]).isfinite()


class ForwardPass:
    """Identifies one run of a plan, so that a backward pass can tell if its values remain."""

    precision = "fp32"
    generation = 0  # of the packed weights


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def run_plan(
    compiled: CompiledModule,
    plan: Plan,
    inputs: list[Tensor],
    frozen: bool,
    forward_pass: ForwardPass | None = None,
) -> list[Tensor]:
    """Run the plan's forward pass, and return its outputs as new contiguous tensors.

    `frozen` skips the check for changed weights.
    """
    device, forward_pass = compiled.choice.device, forward_pass or ForwardPass()
    run = partial(_run, compiled, plan, inputs, forward_pass, None)
    with running_on(compiled.choice):
        if is_capturing(device):  # nothing can be read back, so the checks below cannot be made
            forward_pass.precision = compiled.policy.last
            if not frozen:
                compiled.pack_in_users_graph(plan, forward_pass.precision)
            return run(forward_pass.precision).outputs
        compiled.follow(plan)

        def attempt(precision: str) -> Results:
            # On a GPU, run first and check the weights afterwards, so that the two overlap.
            generation = compiled.generation
            may_be_current = generation and device.type == "cuda" and not compiled.packed_in_graphs
            results = run(precision) if may_be_current else None
            if (frozen or compiled.refresh() == generation) and results is not None:
                return results
            return run(precision)

        x = max(inputs, key=lambda tensor: (tensor.ndim, tensor.numel()))
        results, precision = compiled.policy.run(x, origin_of(plan), attempt, Results.are_finite)
        compiled.count_fallback(precision, plan.images)
        forward_pass.precision, forward_pass.generation = precision, compiled.generation
        return results.outputs


def run_backward(
    compiled: CompiledModule,
    plan: Plan,
    inputs: list[Tensor],
    upstream: list[Tensor],
    forward_pass: ForwardPass,
) -> list[Tensor]:
    """Run the plan's backward pass, and return the gradients.

    It starts in the forward pass's precision, and widens it if that cannot hold the gradients.
    """
    *narrow, widest = precisions_from(used := forward_pass.precision)
    with running_on(compiled.choice):
        if is_capturing(compiled.choice.device):
            return _run(compiled, plan, inputs, forward_pass, upstream, used).outputs
        if compiled.generation != forward_pass.generation:
            # A call between the two passes has packed other weights, such as a moving average.
            compiled.refresh()
            forward_pass = ForwardPass()
        run = partial(_run, compiled, plan, inputs, forward_pass, upstream)
        for precision in narrow:
            results = run(precision)
            if read(results.are_finite()) == [True]:
                break
            if not all(tensor.isfinite().all() for tensor in (*inputs, *upstream)):
                break  # no precision gives finite results from inputs that are not finite
        else:
            results = run(precision := widest)
        if precision != used:
            compiled.count_fallback(precision, plan.images)
        return results.outputs


def _run(
    compiled: CompiledModule,
    plan: Plan,
    inputs: list[Tensor],
    forward_pass: ForwardPass,
    upstream: list[Tensor] | None,
    precision: str,
) -> Results:
    """Run the forward pass in one precision, or the backward pass if `upstream` is given."""
    capturing = is_capturing(compiled.choice.device)

    def run_pass(captured: CapturedProgram, number: int, values: list[Tensor]) -> Program:
        program = (captured.program.halves or [captured.program])[number]
        for target, value in zip(program.inputs, values, strict=True):
            if value.device != target.device and value.numel() == 1:
                target.fill_(value.item())  # a fill can be captured, where a copy cannot
            else:
                target.copy_(value)
        (program.run if capturing else captured.passes[number])()
        return program

    def run(chunk: int) -> Results:
        work, nodes = Work(plan, precision, chunk), (plan.forward or plan).outputs
        lease = nullcontext(compiled.pin(work)) if capturing else compiled.lease(work, inputs)
        with lease as captured:
            # A user's graphs may be replayed in any order, so each holds both passes.
            if upstream is None or capturing or captured.forward_pass is not forward_pass:
                program, captured.forward_pass = run_pass(captured, 0, inputs), forward_pass
            if upstream is not None:
                program, nodes = run_pass(captured, 1, upstream), plan.outputs[len(nodes) :]
            pairs = zip(program.outputs, nodes, strict=True)
            outputs = [output.to(node.dtype, copy=True) for output, node in pairs]
            return Results(
                outputs, None if program.handed_on is None else program.handed_on.clone()
            )

    return within_memory(min(plan.images, compiled.chunk_size(plan)), run, compiled.pool.clear)[0]
