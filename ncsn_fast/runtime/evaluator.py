"""One evaluation of the network on any batch, with current weights and safe from overflow."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from ncsn_fast.backends.failures import explaining_lost_context
from ncsn_fast.backends.interface import Backend, precisions_from
from ncsn_fast.compiler.operations import Plan
from ncsn_fast.runtime.chunks import in_chunks
from ncsn_fast.runtime.engine import Engine, plain_mode

FALLBACK_CALLS = 16  # then the chosen precision gets another try, as the noise level may be lower
# In an image whose mean is this many deviations, fp16's rounding would be much of the signal.
FLAT_RATIO = 256


class Evaluator:
    """Owns a program and the graph that replays it."""

    state = None  # there is no Langevin update

    def __init__(self, backend: Backend, plan: Plan, batch: int) -> None:
        self.program = backend.program(plan, batch)
        self.replay = backend.capture(self.program.run)
        self.done = torch.cuda.Event() if self.program.x.is_cuda else None

    def run(self, x: Tensor, labels: Tensor, output: Tensor, capturing: bool = False) -> None:
        done = None if capturing else self.done
        if done:
            done.wait()  # the last caller may have been on another stream
        self.program.x.copy_(x)
        self.program.labels.copy_(labels)
        (self.program.run if capturing else self.replay)()
        output.copy_(self.program.output)
        if done:
            done.record()


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def evaluate_network(engine: Engine, x: Tensor, labels: Tensor) -> Tensor:
    """A new contiguous float32 tensor, not yet divided by sigma."""
    with explaining_lost_context(engine.choice), plain_mode(x.device):
        if is_capturing(x):  # nothing can be read back, so the checks below cannot be made
            return _run(engine, engine.precision, x, labels, capturing=True)
        engine.fallback_calls = max(0, engine.fallback_calls - 1)
        if not engine.fallback_calls:
            engine.precision = engine.choice.precision
        while True:
            # Checking afterwards lets a GPU work while the host looks at the weights.
            generation, precision = engine.generation, engine.precision
            output = _run(engine, precision, x, labels, capturing=False)
            if engine.refresh() != generation:
                continue
            if precision == "fp32" or _precision_sufficed(x, output) or not x.isfinite().all():
                if precision != engine.choice.precision:
                    engine.count_fallback(precision, len(x))
                return output
            engine.precision, engine.fallback_calls = precisions_from(precision)[1], FALLBACK_CALLS


def _precision_sufficed(x: Tensor, output: Tensor) -> bool:
    """An overflow anywhere reaches the output as NaN."""
    if len(x) == 0:
        return True
    deviation, mean = torch.std_mean(x.float(), (2, 3))
    is_flat = mean.abs().amax(1) > FLAT_RATIO * deviation.amax(1)
    return bool(output.sum().isfinite() & ~is_flat.any())


def _run(engine: Engine, precision: str, x: Tensor, labels: Tensor, capturing: bool) -> Tensor:
    plan = engine.plan(tuple(x.shape[1:]))
    limit = engine.backend(plan, precision).chunk_size(plan)
    output = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    labels = labels.expand(len(x))

    def run_chunk(part: slice) -> None:
        batch = part.stop - part.start
        key = (Evaluator, batch, *plan.input, precision)
        if capturing:
            _pin(engine, key).run(x[part], labels[part], output[part], capturing=True)
            return
        make = partial(Evaluator, plan=plan, batch=batch)
        with engine.pool.lease(key, lambda: engine.build(plan, precision, make)) as evaluator:
            evaluator.run(x[part], labels[part], output[part])

    for _ in in_chunks(len(x), limit, run_chunk, engine.pool.clear):
        pass
    return output


def _pin(engine: Engine, key: Hashable) -> Evaluator:
    """Take an evaluator out of the pool for good, since the user's graph will point into it."""
    evaluator: Evaluator | None = engine.pinned.get(key) or engine.pool.take(key)
    if evaluator is None:
        raise RuntimeError("call the score once with this shape before capturing a CUDA graph")
    engine.pinned[key] = evaluator
    return evaluator
