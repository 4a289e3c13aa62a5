"""The activations, in forms that pass NaN on, so that an overflow always reaches the output."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """e^x by `exp2`. `tl.exp` spends five more instructions on results too small to matter here."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + exp(-x))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "elu":
        y = tl.where(x < 0, exp(x) - 1, x)
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "lrelu":
        y = tl.where(x < 0, 0.2 * x, x)
    else:
        y = x * sigmoid(x)
    return y


@triton.jit
def slope(x: tl.tensor, ACTIVATION: tl.constexpr, IS_OUTPUT: tl.constexpr) -> tl.tensor:
    """The activation's derivative at x. With `IS_OUTPUT`, x is its output and not its input."""
    if ACTIVATION == "elu":
        y = tl.where(x > 0, 1.0, x + 1 if IS_OUTPUT else exp(x))
    elif ACTIVATION == "relu":
        y = tl.where(x > 0, 1.0, 0.0)
    elif ACTIVATION == "lrelu":
        y = tl.where(x > 0, 1.0, 0.2)
    elif ACTIVATION == "swish":
        gate = sigmoid(x)
        y = gate * (1 + x * (1 - gate))
    else:
        y = tl.full(x.shape, 1.0, tl.float32)
    return y
