"""One evaluation of the network on any batch, with current weights and safe from fp16's range."""

import torch
from torch import Tensor

from ncsn_fast.backends.interface import Backend
from ncsn_fast.engine.chunks import in_chunks
from ncsn_fast.engine.engine import Engine, plain_mode
from ncsn_fast.plan.operations import Plan


class Evaluator:
    """Owns a program and the graph that replays it."""

    def __init__(self, backend: Backend, plan: Plan, batch: int) -> None:
        self.program = backend.program(plan, batch)
        self.replay = backend.capture(self.program.run)


def evaluate_network(engine: Engine, x: Tensor, labels: Tensor) -> Tensor:
    """A new contiguous float32 tensor, not yet divided by sigma."""
    with plain_mode(x.device):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            engine.reload()  # recorded in the user's graph, so each replay sees current weights
            return _run(engine, x, labels, capturing=True)
        while True:
            # Checking afterwards lets a GPU work while the host looks at the weights.
            generation, in_fp16 = engine.generation, _precision(engine) == "fp16"
            output = _run(engine, x, labels, capturing=False)
            if engine.refresh() != generation:
                continue
            if not in_fp16 or output.sum().isfinite() or not x.isfinite().all():
                return output
            engine.overflowed = True


def _precision(engine: Engine) -> str:
    return "fp32" if engine.overflowed else engine.choice.precision


def _run(engine: Engine, x: Tensor, labels: Tensor, capturing: bool) -> Tensor:
    plan, precision = engine.plan(tuple(x.shape[1:])), _precision(engine)
    backend = engine.backend(plan, precision)
    output = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    labels = labels.expand(len(x))

    def build(batch: int) -> Evaluator:
        if capturing:
            raise RuntimeError("call the score once with this shape before capturing a CUDA graph")
        return Evaluator(backend, plan, batch)

    def run_chunk(part: slice) -> None:
        batch = part.stop - part.start
        key = (Evaluator, batch, *plan.input, precision)
        with engine.pool.lease(key, lambda: build(batch)) as evaluator:
            program = evaluator.program
            program.x.copy_(x[part])
            program.labels.copy_(labels[part])
            if capturing:
                program.run()
                engine.pinned.append(evaluator)
            else:
                evaluator.replay()
            output[part] = program.output

    for _ in in_chunks(len(x), backend.chunk_size(plan), run_chunk, engine.pool.clear):
        pass
    return output
