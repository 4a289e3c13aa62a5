"""Chooses each piece of work's precision, and repeats the work in a wider one if it overflows."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from ncsn_fast.backends.interface import precisions_from
from ncsn_fast.compiler.plan import Plan

# An image is flat if its mean is over this many standard deviations. fp16's rounding would then be
# much of the signal.
FLAT_RATIO = 256


class PrecisionPolicy:
    """Tries the chosen precision and then wider ones, and remembers which overflowed.

    A precision that overflowed is skipped until the input's largest magnitude has halved.
    """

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

        The size of x is measured from `origin`, the low end of the data's range. A batch with a
        flat image runs in the widest precision.
        """
        *narrow, widest = precisions_from(self.chosen)
        seen = x - origin if narrow and origin else x
        for precision in narrow:
            limit = self.retry_below.get(precision)  # read once, since other threads change it
            if limit is not None and _peak(seen) >= limit:
                continue
            result = attempt(precision)
            in_range, is_flat = read(torch.stack([is_in_range(result), _is_flat(seen)]))
            if is_flat:
                break
            if in_range or not x.isfinite().all():  # no precision mends a non-finite input
                self.retry_below.pop(precision, None)
                self.last = precision
                return result, precision
            self.retry_below[precision] = _peak(seen) / 2
        self.last = widest
        return attempt(widest), widest


def origin_of(plan: Plan) -> float:
    """The input value that the first layer reads as -1, or 0 if the input is not scaled.

    For pictures, which are read as `2x - 1`, it is 0 too.
    """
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
    """Return the flags as a list. It waits for a GPU in Python, so that Ctrl-C gets through."""
    if flags.is_cuda:
        done = torch.cuda.current_stream().record_event()
        while not done.query():
            time.sleep(0)
    return flags.reshape(-1).tolist()
