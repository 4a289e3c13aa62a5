"""Pairs a program with its replay, which on a GPU is a captured CUDA graph."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ncsn_fast.backends.interface import Backend, ChainState, UpdateKind
from ncsn_fast.backends.program import Action, run_all
from ncsn_fast.compiler.plan import Plan


class Work(NamedTuple):
    """What one replay does. Two programs for the same work are interchangeable."""

    plan: Plan
    precision: str
    chunk: int  # the most images that a fused stage takes at a time
    update: UpdateKind | None = None  # the sampler's update after the plan, in a sampling step


class CapturedProgram:
    """Owns a program, the chain's state if it has one, and the graph that replays both."""

    def __init__(self, backend: Backend, work: Work, examples: list[Tensor]) -> None:
        self.program = program = backend.program(work.plan, work.chunk)
        for target, example in zip(program.inputs, examples, strict=False):
            target.copy_(example)  # for the run that precedes a capture
        self.state: ChainState | None = None
        # Recorded after each use, since the next caller may be on another stream.
        self.done = torch.cuda.Event() if backend.device.type == "cuda" else None
        self.forward_pass: object = None  # the `ForwardPass` whose values the buffers now hold
        if work.update is None:
            self.passes = [backend.capture(half.run) for half in program.halves or [program]]
            self.replay: Action = partial(run_all, self.passes)
            return
        (x, labels), (output,) = program.inputs, program.outputs
        self.state = state = ChainState.blank(x, work.update)
        label = state.row[0].copy_(labels[0])

        def step() -> None:
            labels.copy_(label)
            program.run()
            if program.handed_on is not None:
                output.add_(program.handed_on, alpha=0)  # so that an overflow reaches the state
            backend.langevin(state, output)

        self.replay = backend.capture(step)
