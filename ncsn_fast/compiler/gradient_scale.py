"""Keeps gradients inside fp16's range, whatever their own size.

Fused operations are linear in each image's gradient. So they get it divided by its peak, and what
they return is multiplied by that again. The stages in PyTorch see the true gradients.
"""

import math
from collections.abc import Iterable
from functools import partial, reduce

import torch

from ncsn_fast.recording.graph import Node, call, converted
from ncsn_fast.recording.shapes import aten

# A score network's Jacobian is about 1 / sigma, or 1/400 to 400, so this leaves room both ways.
SCALED_PEAK = 8.0
LEAST_PEAK = 2.0**-10  # under it, much of an image's gradient would be subnormal in fp16
NO_GRADIENT = torch.finfo(torch.float32).tiny


class GradientScale:
    """Builds the nodes that scale each image's gradient by its peak, and that undo the scaling.

    The peak is the largest magnitude in `gradients`, which are the first maps [N, C, H, W] to enter
    the fused operations.
    """

    def __init__(self, gradients: Iterable[Node]) -> None:
        peak = reduce(partial(call, aten.maximum.default), map(_peaks, gradients))
        self.peak = call(aten.clamp_min.default, peak, NO_GRADIENT)

    def scaled(self, gradient: Node) -> Node:
        return call(aten.mul.Tensor, call(aten.div.Tensor, gradient, self.peak), SCALED_PEAK)

    def unscaled(self, gradient: Node) -> Node:
        return call(aten.mul.Tensor, call(aten.div.Tensor, gradient, SCALED_PEAK), self.peak)

    def range_check(self, gradient: Node) -> Node:
        """A node that is NaN for each image whose scaled gradient is too small for fp16.

        It is finite for the other images, and for one whose incoming gradient was zero.
        """
        peaks = _peaks(gradient)
        is_small, had_one = (
            call(aten.lt.Scalar, peaks, LEAST_PEAK),
            call(aten.gt.Scalar, self.peak, NO_GRADIENT),
        )
        has_vanished = call(aten.logical_and.default, is_small, had_one)
        return call(aten.masked_fill.Scalar, peaks, has_vanished, math.nan)


def _peaks(maps: Node) -> Node:
    magnitudes = call(aten.abs.default, converted(maps, torch.float32))
    return call(aten.amax.default, magnitudes, [1, 2, 3], True)
