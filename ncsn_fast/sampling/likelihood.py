"""`log_likelihood`: a model's density, by the probability-flow ODE (arXiv:2011.13456).

With t = log(sigma), an image moves by dx/dt = -sigma^2 * score. Its log-density at the lowest sigma
is the prior's at the highest, plus the integral over t of that velocity's divergence.
"""

import math
from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import check_flags, positive_number, refuse_options, whole_number
from ncsn_fast.backends import philox
from ncsn_fast.backends.interface import even_parts
from ncsn_fast.data.arrays import complex_as_channels
from ncsn_fast.data.ranges import UNIT, check_suits_model
from ncsn_fast.limits import MOST_EVALUATIONS
from ncsn_fast.names import BackendName, Precision
from ncsn_fast.progress import advance, images_bar, showing_setup
from ncsn_fast.sampling.methods import prior
from ncsn_fast.sampling.resolved_model import Model, ResolvedModel, batch_limit, resolve_model

GREY_LEVELS = 255  # the steps from black to white
# Each stage's place within a step, and its weight.
RUNGE_KUTTA = (0, 1 / 6), (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)


def log_likelihood(
    model: Model,
    images: Tensor | np.ndarray,
    *,
    dequantize: bool | None = None,
    evaluations: int = 200,
    probes: int = 1,
    sigma_range: tuple[float, float] | None = None,
    seed: int | None = None,
    first: int = 0,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Compute each image's bits a dimension, as float64 `[N]`. Fewer bits mean a likelier image.

    Args:
        model: A network that sees sigma, such as NCSN++ or DDPM.
        images: [N, C, H, W] in the data's units, or uint8 pictures.
        dequantize: Whether the images are 8-bit pictures. Each value is then spread evenly over its
            grey level, and the result is the bits of the discrete picture, as papers give it.
            Otherwise it is -log2 of the density in the data's units, and can be negative. The
            default is true if every value is a multiple of 1/255 in [0, 1].
        evaluations: How often the network runs, forward and backward, for each image.
        probes: Random directions for each estimate of the divergence. With as many as an image has
            values, it is exact.
        sigma_range: (lowest, highest) for your own function or module `score(x, sigma)`.
        seed: Image `first + k` of a seed always gets the same random numbers.
        first: The number of the first image.
        batch_size: The most images that the network takes at once.
        precision: As for `sample`.
        backend: As for `sample`.
        device: Where the network runs.
        progress: Whether to show a bar. The default is to do so on terminals only.
    """
    check_flags(dequantize=dequantize)
    stages, first = len(RUNGE_KUTTA), whole_number("first", first)
    steps = whole_number("evaluations", evaluations, stages, MOST_EVALUATIONS) // stages
    resolved = resolve_model(model)
    lowest, highest = _sigma_range(resolved, sigma_range)
    images = _checked(images, resolved)
    dequantize = _is_eight_bit(images) if dequantize is None else dequantize
    shape, device = images.shape[1:], resolved.device_for(device, backend, None)
    size, noises = shape.numel(), philox.ImageNoise(philox.key_of(seed).to(device), shape)
    probes = min(whole_number("probes", probes, 1), size)
    score, start = (
        resolved.accelerated(precision, backend, frozen=True),
        prior(resolved.sampling, highest),
    )
    limit, step = batch_limit(batch_size, shape, device), math.log(highest / lowest) / steps
    bar = images_bar(progress, len(images))

    def log_densities(part: slice) -> Tensor:
        indices, draws = torch.arange(first + part.start, first + part.stop, device=device), count()

        def uniform() -> Tensor:
            return noises.uniform(indices, next(draws))

        def direction(number: int) -> Tensor:
            """A probe v: random signs, or a scaled axis if there is a probe for each value.

            The mean of v v' over the probes is the identity, or is so in expectation.
            """
            if probes < size:
                return (uniform() < 0.5) * 2.0 - 1
            axis = torch.arange(size, device=device).view(shape) == number
            return (math.sqrt(size) * axis).expand(len(indices), *shape)

        x = images[part].to(device) + dequantize * (uniform() - 0.5) / GREY_LEVELS
        total = x.new_zeros(len(x), dtype=torch.float64)
        for number in range(steps):
            velocity, moved = torch.zeros_like(x), x
            for place, weight in RUNGE_KUTTA:
                sigma = lowest * math.exp((number + place) * step)
                velocity, divergence = _flow(
                    score, x + place * step * velocity, sigma, direction, probes
                )
                moved, total = moved + weight * step * velocity, total + weight * step * divergence
            x = moved
            advance(bar, len(x) / steps)
        distances = ((x.double() - (start.mean or 0)) / start.deviation).square().flatten(1).sum(1)
        return (total - distances / 2 - size * math.log(math.tau * start.deviation**2) / 2).cpu()

    found = torch.empty(len(images), dtype=torch.float64, device="cpu")
    with bar, showing_setup(progress), torch.inference_mode(False), torch.no_grad():
        for part in even_parts(len(images), limit):
            found[part] = log_densities(part)
    if not found.isfinite().all():
        raise FloatingPointError("the ODE diverged: try more evaluations")
    return -found / (size * math.log(2)) + dequantize * math.log2(GREY_LEVELS)


def _flow(
    score: Callable[..., Tensor],
    x: Tensor,
    sigma: float,
    direction: Callable[[int], Tensor],
    probes: int,
) -> tuple[Tensor, Tensor]:
    """The velocity, and its divergence by Hutchinson's estimate: the mean of v' J v."""
    with torch.enable_grad():
        velocity = -(sigma**2) * score(x.requires_grad_(), x.new_full(x.shape[:1], sigma))
    if velocity.shape != x.shape:
        raise ValueError(f"the score has shape {list(velocity.shape)} for x of {list(x.shape)}")
    divergence = x.new_zeros(len(x), dtype=torch.float64)
    for v in map(direction, range(probes)):
        (along,) = torch.autograd.grad(velocity, x, v, retain_graph=True)
        divergence += (along * v).flatten(1).sum(1) / probes
    return velocity.detach(), divergence


def _sigma_range(resolved: ResolvedModel, given: tuple[float, float] | None) -> tuple[float, float]:
    if resolved.sees_sigma:
        refuse_options("a model that has its own noise levels", sigma_range=given)
        sigmas = resolved.ladder(None)
        return sigmas[-1].item(), sigmas[0].item()
    if resolved.architecture:
        raise ValueError(
            "log_likelihood needs a network that sees sigma, such as NCSN++ or DDPM. NCSN knows "
            "only its few levels, and NCSNv2 guesses the level from the image, so neither defines "
            "the ODE"
        )
    if given is None:
        raise ValueError(
            "log_likelihood needs a network that sees sigma: if this one is a score(x, sigma), "
            "pass sigma_range=(lowest, highest)"
        )
    lowest, highest = sorted(positive_number("each end of sigma_range", end) for end in given)
    return lowest, highest


def _checked(images: Tensor | np.ndarray, resolved: ResolvedModel) -> Tensor:
    """Check the images, and return them as float32 in the data's units."""
    if not isinstance(images, Tensor | np.ndarray):
        raise TypeError(f"images must be a tensor [N, C, H, W], not {type(images).__name__}")
    given = images.detach() if isinstance(images, Tensor) else torch.tensor(images.copy())
    if given.ndim < 2 or (resolved.architecture and given.ndim != 4):
        raise ValueError(f"images must be [N, C, H, W], not {list(given.shape)}")
    values = complex_as_channels(given / GREY_LEVELS if given.dtype == torch.uint8 else given)
    if not values.is_floating_point() or not values.isfinite().all():
        raise ValueError(
            "images must be uint8, or finite floating-point values in the data's units"
        )
    if resolved.architecture:
        resolved.architecture.check_shape(values.shape[1:])
        if len(values):
            check_suits_model(
                (values.min().item(), values.max().item()), resolved.sampling.data_range or UNIT
            )
    return values.float()


def _is_eight_bit(images: Tensor) -> bool:
    levels = images * GREY_LEVELS
    return torch.allclose(levels, levels.round().clamp(0, GREY_LEVELS), rtol=0, atol=1e-3)
