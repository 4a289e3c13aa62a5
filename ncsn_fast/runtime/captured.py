"""A program with the graph that replays it."""

from typing import NamedTuple

import torch

from ncsn_fast.backends.interface import Backend, ChainState
from ncsn_fast.compiler.operations import Plan


class Work(NamedTuple):
    """What one replay does. Two programs for the same work are interchangeable."""

    shape: tuple[int, ...]  # (N, C, H, W)
    precision: str
    updates: bool = False  # whether a Langevin update follows the network
    masked: bool = False  # whether that update imposes known pixels


class CapturedProgram:
    """Owns a program, the chain's state if it has one, and the graph that replays both."""

    def __init__(self, backend: Backend, plan: Plan, work: Work) -> None:
        self.program = program = backend.program(plan, work.shape[0])
        self.state = state = ChainState.blank(program.x, work.masked) if work.updates else None
        # Recorded after each use, since the next caller may be on another stream.
        self.done = torch.cuda.Event() if program.x.is_cuda else None
        if state is None:
            self.replay = backend.capture(program.run)
            return
        label = state.row[0]

        def step() -> None:
            program.labels.copy_(label)
            program.run()
            backend.langevin(state, program.output)

        self.replay = backend.capture(step)
