"""Takes a gradient [N, H, W, C] back through an activation and a norm, and adds others to it."""

import triton
import triton.language as tl
from torch import Tensor

from ncsn_kernels.activation import slope
from ncsn_kernels.launch import launch
from ncsn_kernels.norm_gradient import COEFFICIENTS
from ncsn_kernels.pixels import pixel_block, pixel_grid


@triton.jit(do_not_specialize=["pixels", "addends"])
def pointwise_gradient_kernel(
    gradient: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    coefficients: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    pixels: tl.tensor,
    addends: tl.tensor,
    factor: tl.tensor,
    first_factor: tl.tensor,
    second_factor: tl.tensor,
    ACTIVATION: tl.constexpr,
    SOURCE_IS_ACTIVATED: tl.constexpr,
    REAL_CHANNELS: tl.constexpr,
    ALL_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    image, pixel, channels, exists = pixel_block(pixels, CHANNELS, BLOCK_CHANNELS, BLOCK_PIXELS)
    base, at = image * pixels * CHANNELS, pixel * CHANNELS + channels
    wide = gradient + image * pixels * ALL_CHANNELS + (pixel * ALL_CHANNELS + channels)
    result = tl.load(wide, mask=exists, other=0.0).to(tl.float32)
    if source is not None:
        x = tl.load(source + base + at, mask=exists, other=0.0).to(tl.float32)
        if coefficients is None:
            result *= slope(x, ACTIVATION, SOURCE_IS_ACTIVATED)
        else:
            own, real = (
                coefficients + image * (COEFFICIENTS * ALL_CHANNELS) + channels,
                channels < REAL_CHANNELS,
            )
            scale = tl.load(own, mask=real, other=0.0)
            shift = tl.load(own + ALL_CHANNELS, mask=real, other=0.0)
            x_factor = tl.load(own + 2 * ALL_CHANNELS, mask=real, other=0.0)
            offset = tl.load(own + 3 * ALL_CHANNELS, mask=real, other=0.0)
            result *= scale * slope(x * scale + shift, ACTIVATION, False)
            result += x_factor * x + offset
    result *= factor
    if addends > 0:
        result += first_factor * tl.load(first + base + at, mask=exists, other=0.0).to(tl.float32)
    if addends > 1:
        result += second_factor * tl.load(second + base + at, mask=exists, other=0.0).to(tl.float32)
    tl.store(target + base + at, result.to(target.dtype.element_ty), mask=exists)


def pointwise_gradient(
    gradient: Tensor,
    factor: float,
    target: Tensor,
    *,
    real_channels: int,
    addends: list[tuple[Tensor, float]],
    source: Tensor | None,
    activation: str | None,
    source_is_activated: bool,
    coefficients: Tensor | None,
) -> None:
    """Write the gradient before the activation and norm, times `factor`, plus the addends.

    `gradient` and `coefficients` may be slices of wider tensors' channels.
    """
    (first, first_factor), (second, second_factor), *_ = *addends, (target, 0), (target, 0)
    grid, blocks = pixel_grid(target)
    launch(
        pointwise_gradient_kernel,
        grid,
        *(gradient, target, source, coefficients, first, second),
        *(target.shape[1] * target.shape[2], len(addends)),
        *map(float, (factor, first_factor, second_factor)),
        ACTIVATION=activation or "none",
        SOURCE_IS_ACTIVATED=source_is_activated,
        REAL_CHANNELS=real_channels,
        ALL_CHANNELS=gradient.stride(2),
        **blocks,
    )
