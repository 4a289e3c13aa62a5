"""A plan bound to its memory: the tensors between its stages, and the stages in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.compiler.operations import CHANNEL_MULTIPLE, Conv, Export, Ingest
from ncsn_fast.compiler.plan import Fused, Plan, Torch
from ncsn_fast.recording.graph import Evaluator, Node

Action = Callable[[], object]


class Layer(NamedTuple):
    """One convolution's weight, as a back end packed it."""

    weight: Tensor
    scales: Tensor | None = None  # float32 [padded outputs], for a layer in fp8


@dataclass(frozen=True)
class Operands:
    """The packed weights and tensors that fused operations use, apart from their feature maps.

    They never move in memory, so kernels may keep their addresses.
    """

    layers: dict[Conv, Layer]
    tensors: dict[Node, Tensor]

    @staticmethod
    def around(
        plan: Plan,
        layers: dict[Conv, Layer],
        constants: dict[Node, Tensor],
        device: torch.device,
        exports_float32: bool,
    ) -> "Operands":
        """Allocate the plan's tensors that are not constants, and join them to those given."""
        exported = {op.tensor for op in plan.operations if isinstance(op, Export)}
        maps = {op.tensor for op in plan.operations if isinstance(op, Ingest) and not op.is_image}
        maps = (maps | exported) - {*plan.outputs}

        def blank(node: Node) -> Tensor:
            # The kernels keep a pixel's channels together, and so does attention.
            is_wide = node in maps and node.shape[1] >= CHANNEL_MULTIPLE
            layout = torch.channels_last if is_wide else torch.contiguous_format
            dtype = torch.float32 if exports_float32 and node in exported else node.dtype
            return torch.empty(node.shape, dtype=dtype, device=device, memory_format=layout).zero_()

        others = {node: blank(node) for node in plan.tensors if not node.is_constant}
        return Operands(layers, constants | others)

    def bias(self, conv: Conv, part: slice) -> Tensor:
        """The chunk's bias, [images, padded outputs]. Its stride is 0 if all images share it."""
        bias = self.tensors[conv.bias]
        return bias[part] if len(bias) > 1 else bias.expand(part.stop - part.start, -1)


@dataclass(frozen=True)
class Program:
    """A plan that is ready to run. `run` reads `inputs` and overwrites `outputs`."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    run: Action
    working_bytes: int
    # The sum of all that fused stages pass to PyTorch, whose operations could hide fp16's overflow.
    handed_on: Tensor | None
    halves: tuple["Program", ...] = ()  # of a plan for gradients: the forward and the backward pass


def make_program(
    plan: Plan, operands: Operands, fused: list[list[Action]], working_bytes: int, is_narrow: bool
) -> Program:
    """Interleave the fused stages' actions with the stages in PyTorch.

    `is_narrow` says that feature maps are stored in less than fp32, and so may overflow.
    """
    tensors, remaining = operands.tensors, iter(fused)
    working_bytes += sum(tensor.nbytes for node, tensor in tensors.items() if not node.is_constant)

    def program(
        inputs: Sequence[Node],
        stages: Sequence[Torch | Fused],
        outputs: Sequence[Node],
        checks: Sequence[Node] = (),
    ) -> Program:
        actions, exported = list[Action](), list(checks)
        for stage in stages:
            if isinstance(stage, Torch):
                actions.append(_torch_action(stage, tensors))
            else:
                actions += next(remaining)
                exported += [op.tensor for op in stage if isinstance(op, Export)]
        handed = [tensors[node] for node in exported if is_narrow and node not in outputs]
        total = handed[0].new_zeros((), dtype=torch.float32) if handed else None
        if total is not None:
            actions.append(lambda: total.copy_(sum(t.sum(dtype=torch.float32) for t in handed)))  # type: ignore[arg-type]
        given, results = ([tensors[node] for node in nodes] for nodes in (inputs, outputs))
        return Program(given, results, partial(run_all, actions), working_bytes, total)

    if (first := plan.forward) is None:
        return program(plan.inputs, plan.stages, plan.outputs)
    forward = program(first.inputs, first.stages, first.outputs)
    backward = program(
        plan.inputs[len(first.inputs) :],
        plan.stages[len(first.stages) :],
        plan.outputs[len(first.outputs) :],
        plan.range_checks,
    )
    inputs, outputs = forward.inputs + backward.inputs, forward.outputs + backward.outputs
    run = partial(run_all, [forward.run, backward.run])
    return Program(inputs, outputs, run, working_bytes, None, (forward, backward))


def run_all(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _torch_action(stage: Torch, tensors: dict[Node, Tensor]) -> Action:
    evaluate = Evaluator(stage.results, stage.given)
    given = [(tensors[node], node.dtype) for node in stage.given]
    targets = [tensors[node] for node in stage.results]

    def run() -> None:
        results = evaluate([t if t.dtype == dtype else t.to(dtype) for t, dtype in given])
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    return run
