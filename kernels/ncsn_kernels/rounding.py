"""Rounds float32 to the format that a feature map is stored in."""

import triton
import triton.language as tl

LARGEST_E4M3 = tl.constexpr(448.0)


@triton.jit
def rounded_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast x to `dtype`. In e4m3, values out of range become NaN.

    The hardware would clip them silently, whereas NaN reaches the output and is noticed there.
    """
    if dtype == tl.float8e4nv:
        x = tl.where(tl.abs(x) > LARGEST_E4M3, float("nan"), x)
    return x.to(dtype)
