"""`restore`: reconstruct images from measurements of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.arguments import check_flags, refuse_options, whole_number
from ncsn_fast.backends import philox
from ncsn_fast.backends.interface import even_parts
from ncsn_fast.data.arrays import channels_as_complex
from ncsn_fast.limits import MOST_COMPLETIONS, MOST_EVALUATIONS
from ncsn_fast.models.settings import Ladder
from ncsn_fast.names import BackendName, Precision
from ncsn_fast.progress import advance, images_bar, showing_setup
from ncsn_fast.sampling.data_fit import fit_near
from ncsn_fast.sampling.denoiser import Denoiser
from ncsn_fast.sampling.measurement import Forward, Measurement, checked_measurements
from ncsn_fast.sampling.resolved_model import Model, batch_limit, resolve_model
from ncsn_fast.sampling.sampler import check_fits_memory

HIDDEN_BY_NOISE = 0.01  # a fit stops at moves under this many sigmas, which the next noise hides


def restore(
    model: Model,
    measured: Tensor | np.ndarray,
    forward: Forward,
    *,
    noise: float | Tensor | None = None,
    samples: int = 1,
    evaluations: int = 100,
    seed: int | None = None,
    first: int = 0,
    shape: Sequence[int] | None = None,
    sigmas: Ladder | None = None,
    clamp: bool | None = None,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Reconstruct images x from `measured = forward(x) + noise * z`.

    The result is `[N * samples, C, H, W]`, on the device of `measured`. Each image's
    reconstructions come one after another.

    Args:
        model: What `sample` takes.
        measured: [N, ...], real or complex.
        forward: Any differentiable function that treats each image by itself and adds no noise, or
            a deepinv physics object. It gets float32 images in the data's units, on the device of
            `measured`, and complex ones if the model is of complex data.
        noise: The measurements' standard deviation, or one for each image. It defaults to that of
            a physics object's Gaussian noise, and otherwise to 0.
        samples: How many reconstructions to draw of each image.
        evaluations: How often the network runs for each of them.
        seed: Reconstruction `first + k` of a seed always gets the same noise.
        first: The number of the first reconstruction.
        shape: (C, H, W), if it is not the model's own.
        sigmas: The noise levels of a model that does not know its own.
        clamp: Whether to keep values in the data's range. That is the default for pictures.
        batch_size: The most images that the network takes at once.
        precision: As for `sample`.
        backend: As for `sample`.
        device: Where the network runs.
        progress: Whether to show a bar. The default is to do so on terminals only.
    """
    check_flags(clamp=clamp)
    samples = whole_number("samples", samples, 1, MOST_COMPLETIONS + 1)
    evaluations = whole_number("evaluations", evaluations, 2, MOST_EVALUATIONS)
    first, measured = whole_number("first", first), checked_measurements(measured)
    resolved, count = resolve_model(model), len(measured)
    if resolved.sigmas is not None:
        refuse_options("a model that has its own noise levels", sigmas=sigmas)
    resolved = replace(resolved, sigmas=resolved.ladder(sigmas))
    shape, device = resolved.shape(shape), resolved.device_for(device, backend, sigmas)
    if resolved.architecture:
        resolved.architecture.check_shape(shape)
    check_fits_memory(count * samples, shape)
    limit = batch_limit(batch_size, shape, device)
    denoiser = Denoiser(resolved, precision, backend, frozen=True)
    is_complex, data_range = (
        bool(resolved.sampling.is_complex),
        resolved.sampling.data_range or (0, 1),
    )
    bounds = data_range if (resolved.draws_pictures(shape) if clamp is None else clamp) else None
    noises = philox.ImageNoise(philox.key_of(seed).to(measured.device), shape)
    numbers = first + torch.arange(count * samples, device=measured.device).view(count, samples)

    def denoise(x: Tensor, sigma: float) -> Tensor:
        parts = (denoiser(x[part].to(device), sigma) for part in even_parts(len(x), limit))
        return torch.cat(list(parts)).to(x.device)

    bar = images_bar(progress, count * samples)
    with bar, showing_setup(progress), torch.inference_mode(False), torch.no_grad():
        images = measured.new_empty(count, samples, *shape, dtype=torch.float32)
        if count:
            one, other = (
                resolved.space.fractions_to_data(noises.uniform(numbers[:, 0], k)) for k in (0, 1)
            )
            measurement = Measurement(measured, forward, noise, (one, other), is_complex, bounds)
            chain = RestoringChain(
                measurement, denoise, denoiser.spread_levels(evaluations), data_range, noises
            )
            for rounds in even_parts(samples, max(1, limit // count)):
                found = chain.run(numbers[:, rounds].T.flatten(), partial(advance, bar))
                images[:, rounds] = found.unflatten(0, (-1, count)).transpose(0, 1)
    return channels_as_complex(images.flatten(0, 1)) if is_complex else images.flatten(0, 1)


@dataclass(frozen=True)
class RestoringChain:
    """The chain that `restore` runs.

    At each level it adds fresh noise to its estimate, denoises, and fits the measurements. The fit
    weighs the measurements by 1 / noise^2 and the denoised image by 1 / sigma^2.
    """

    measurement: Measurement
    denoise: Callable[[Tensor, float], Tensor]
    sigmas: list[float]
    data_range: tuple[float, float]
    noises: philox.ImageNoise

    def run(self, indices: Tensor, on_progress: Callable[[float], None]) -> Tensor:
        """Draw the reconstructions with these indices.

        The indices come in whole rounds, each of which has one for every measurement.
        """
        estimate = torch.tensor(sum(self.data_range) / 2)
        for step, sigma in enumerate(self.sigmas, 1):
            x = estimate + sigma * self.noises.normal(indices, 1 + step)
            if self.measurement.is_linear or step == len(self.sigmas):
                estimate = self._fitted(self._bounded(self.denoise(x, sigma)), sigma)
            else:
                estimate = self._guided(x, sigma)
            on_progress(len(x) / len(self.sigmas))
        if not estimate.isfinite().all():
            raise FloatingPointError("the reconstruction diverged")
        return self._bounded(estimate)

    def _guided(self, x: Tensor, sigma: float) -> Tensor:
        """Denoise x, and add the fit's move after backpropagating it through the denoiser.

        A non-linear fit has many local minima. The denoiser's Jacobian keeps only that part of the
        move which leads to other likely images.
        """
        with torch.enable_grad():
            denoised = self.denoise(x.requires_grad_(), sigma)
        anchors = self._bounded(denoised.detach())
        move = self._fitted(anchors, sigma) - anchors
        return denoised.detach() + torch.autograd.grad(denoised, x, move)[0]

    def _fitted(self, anchors: Tensor, sigma: float) -> Tensor:
        (low, high), is_lowest = self.data_range, sigma == self.sigmas[-1]
        least_move = 0 if is_lowest else HIDDEN_BY_NOISE * sigma
        return fit_near(anchors, self.measurement, sigma, high - low, least_move)

    def _bounded(self, x: Tensor) -> Tensor:
        return x.clamp(*self.measurement.bounds) if self.measurement.bounds else x
