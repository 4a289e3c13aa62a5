"""The measurements that `restore` is given, and the function that made them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncsn_fast.data.arrays import channels_as_complex

AGREEMENT = 1e-3  # relative; a GPU's convolutions may be in TF32

type Forward = Callable[[Tensor], Tensor]


class Measurement:
    """Checks `forward`, and gives the misfit of guesses [rounds * N, C, H, W].

    A round is one guess for each of the N measurements, in their order. `examples` are two rounds
    of random images, and `bounds` is the range of values that an image can have, if it has one.
    """

    def __init__(
        self,
        measured: Tensor,
        forward: Forward,
        noise: float | Tensor | None,
        examples: tuple[Tensor, Tensor],
        takes_complex: bool,
        bounds: tuple[float, float] | None,
    ) -> None:
        self.measured, self.forward = measured, _without_noise(forward)
        self.takes_complex, self.bounds = takes_complex, bounds
        parts = 2 if measured.is_complex() else 1  # real and imaginary share the variance
        self.variances = _noise_of(forward, noise, measured) ** 2 / parts
        first, second = examples
        self._check(first)
        at_first, at_second = self._call(first), self._call(second)
        if not _agree(self._call(first), at_first):
            raise ValueError(
                "forward gives different results for the same images: it must add no noise"
            )
        self.is_linear = _agree(self._call(3 * first - 2 * second), 3 * at_first - 2 * at_second)
        try:
            both = self._call(torch.cat(examples))
            self.takes_rounds = _agree(both, torch.cat([at_first, at_second]))
        except Exception:  # `forward` may hold a mask or a kernel for each of the N images
            self.takes_rounds = False

    def misfit(self, guesses: Tensor) -> Tensor:
        """`forward(guesses) - measured`, as real rows."""
        if self.bounds and not self.is_linear:  # a power, say, may be undefined below 0
            guesses = guesses.clamp(*self.bounds)
        parts = [guesses] if self.takes_rounds else guesses.split(len(self.measured))
        results = torch.cat([self._call(part) for part in parts])
        differences = results.unflatten(0, (-1, len(self.measured))) - self.measured
        real = torch.view_as_real(differences) if differences.is_complex() else differences
        return real.reshape(len(guesses), -1).float()

    def _call(self, images: Tensor) -> Tensor:
        """Call `forward` on a copy of the images, since it may change its argument."""
        return self.forward(channels_as_complex(images) if self.takes_complex else images.clone())

    def _check(self, images: Tensor) -> None:
        with torch.enable_grad():
            images = images.clone().requires_grad_()
            try:
                result: Any = self._call(images)
            except RuntimeError as error:
                if "requires grad" not in str(error):  # as `numpy()` says
                    raise
                raise _no_gradient() from error
            if not isinstance(result, Tensor):
                raise TypeError(f"forward must return a tensor, not {type(result).__name__}")
            if _kind(result) != _kind(self.measured):
                raise ValueError(
                    f"forward gives {_kind(result)} for images of {list(images.shape)}, but "
                    f"measured is {_kind(self.measured)}"
                )
            if not result.isfinite().all():
                raise ValueError("forward gives NaN or infinity for images in the data's range")
            if not result.requires_grad:
                raise _no_gradient()
            (gradient,) = torch.autograd.grad(
                result, images, result.detach() + 1, allow_unused=True
            )
            if gradient is None or not gradient.any():
                raise _no_gradient()


def _kind(tensor: Tensor) -> str:
    return f"{'complex' if tensor.is_complex() else 'real'} {list(tensor.shape)}"


def _no_gradient() -> ValueError:
    return ValueError(
        "forward has no gradient in the images: write it in differentiable torch operations"
    )


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool(
        (found - expected).norm() <= AGREEMENT * expected.norm()
    )


def checked_measurements(measured: Any) -> Tensor:
    if not isinstance(measured, Tensor | np.ndarray):
        raise TypeError(f"measured must be a tensor [N, ...], not {type(measured).__name__}")
    measured = measured.detach() if isinstance(measured, Tensor) else torch.tensor(measured.copy())
    if measured.ndim == 0:
        raise ValueError("measured must be a tensor [N, ...], with one row for each image")
    if measured.dtype == torch.uint8:
        raise ValueError(
            "measured is uint8: give it in forward's units, which for pictures are [0, 1]"
        )
    if not measured.isfinite().all():
        raise ValueError("measured holds NaN or infinity: let forward leave out what is missing")
    return measured  # type: ignore[no-any-return]


def _without_noise(forward: Any) -> Forward:
    """Return the noiseless measurement function: a deepinv physics object's `A`, or `forward`.

    Calling the physics object itself would add its noise.
    """
    if not callable(forward):
        raise TypeError(f"forward must be a function of the images, not {type(forward).__name__}")
    return forward.A if hasattr(forward, "A") and hasattr(forward, "noise_model") else forward  # type: ignore[no-any-return]


def _noise_of(forward: Any, noise: float | Tensor | None, measured: Tensor) -> Tensor:
    """Each measurement's standard deviation, as float32 [N], from `noise` or the physics object."""
    if noise is None:
        model = getattr(forward, "noise_model", None)
        if model is not None and type(model).__name__ not in ("GaussianNoise", "ZeroNoise"):
            raise ValueError(
                f"pass noise=, a standard deviation: this physics has {type(model).__name__}"
            )
        noise = getattr(model, "sigma", 0.0)
    deviations = torch.as_tensor(noise).detach().to(measured.device, torch.float32).flatten()
    if (
        len(deviations) not in (1, len(measured))
        or not (deviations.isfinite() & (deviations >= 0)).all()
    ):
        raise ValueError("noise is a standard deviation, 0 or more, or one for each image")
    return deviations.expand(len(measured))
