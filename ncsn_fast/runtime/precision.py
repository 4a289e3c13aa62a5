"""Chooses each piece of work's precision, and repeats the work in a wider one if it overflows."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from ncsn_fast.backends.interface import precisions_from
from ncsn_fast.compiler.plan import Plan

# In an image whose mean is this many deviations, fp16's rounding would be much of the signal.
FLAT_RATIO = 256


class PrecisionPolicy:
    """A precision that overflowed is passed over until the input's peak has halved."""

    def __init__(self, chosen: str) -> None:
        self.chosen = self.last = chosen
        self.retry_below: dict[str, float] = {}

    def run[Result](
        self,
        x: Tensor,
        origin: float,
        attempt: Callable[[str], Result],
        is_in_range: Callable[[Result], Tensor],
    ) -> tuple[Result, str]:
        """The result of `attempt(precision)` on images x, and the precision that gave it.

        x is measured from `origin`, the low end of the data's range.
        """
        *narrow, widest = precisions_from(self.chosen)
        seen = x - origin if narrow and origin else x
        for precision in narrow:
            limit = self.retry_below.get(precision)  # once, since other threads change it
            if limit is not None and _peak(seen) >= limit:
                continue
            result = attempt(precision)
            in_range, is_flat = read(torch.stack([is_in_range(result), _is_flat(seen)]))
            if is_flat:
                break
            if in_range or not x.isfinite().all():  # no precision would mend such an input
                self.retry_below.pop(precision, None)
                self.last = precision
                return result, precision
            self.retry_below[precision] = _peak(seen) / 2
        self.last = widest
        return attempt(widest), widest


def origin_of(plan: Plan) -> float:
    """The input that the first layer reads as -1, which is 0 for pictures."""
    first = next(iter(plan.images_ingested.values()))
    return 0 if first.scale == 1 else first.centre - 1 / first.scale


def _peak(x: Tensor) -> float:
    return x.abs().max().item()


def _is_flat(x: Tensor) -> Tensor:
    if x.ndim != 4 or not x.is_floating_point():
        return x.new_zeros((), dtype=torch.bool)
    deviation, mean = torch.std_mean(x.float(), (2, 3), correction=0)
    return (mean.abs().amax(1) > FLAT_RATIO * deviation.amax(1)).any()


def read(flags: Tensor) -> list[bool]:
    """Waits for a GPU in Python, where Ctrl-C can get through."""
    if flags.is_cuda:
        done = torch.cuda.current_stream().record_event()
        while not done.query():
            time.sleep(0)
    return flags.reshape(-1).tolist()
