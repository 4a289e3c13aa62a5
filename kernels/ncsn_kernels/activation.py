"""The activations, in forms that pass NaN on, so that an overflow always reaches the output."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "elu":
        y = tl.where(x < 0, tl.exp(x) - 1, x)
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "lrelu":
        y = tl.where(x < 0, 0.2 * x, x)
    else:
        y = x * tl.sigmoid(x)
    return y
