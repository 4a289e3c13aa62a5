"""`denoiser`: any model as D(x, sigma), its estimate of the clean image."""

import torch
from torch import Tensor, nn

from ncsn_fast.models.sigma_network import check_in_range, position_among
from ncsn_fast.names import BackendName, Precision
from ncsn_fast.runtime.accelerated import Accelerated
from ncsn_fast.sampling.official_loop import as_score
from ncsn_fast.sampling.resolved_model import Model, ResolvedModel, resolve_model
from ncsn_fast.sampling.schedule import nearest_levels

ON_A_LEVEL = 1e-3  # a sigma within this fraction of a gap from a level counts as that level


def denoiser(
    model: Model, *, precision: Precision | None = None, backend: BackendName | None = None
) -> "Denoiser":
    """Make a module `D(x, sigma)` that estimates the clean image from a noisy one.

    Args:
        model: A result of `load` or `train`, or an NCSN or NCSNv2 module.
        precision: As for `sample`.
        backend: As for `sample`.
    """
    resolved = resolve_model(model)
    if not isinstance(resolved.score, nn.Module) or resolved.architecture is None:
        raise TypeError(
            "denoiser takes a model from `load` or `train`, or an NCSN or NCSNv2 module"
        )
    return Denoiser(resolved, precision, backend, frozen=False)


class Denoiser(nn.Module):
    """The result of `denoiser`: `D(x, sigma) = x + sigma^2 * score`, which is Tweedie's formula.

    x is a batch of images plus normal noise of standard deviation sigma, both in the data's units.
    sigma is a number or one for each image, between the model's lowest and highest noise levels.
    The network runs as `accelerate` would run it.
    """

    def __init__(
        self,
        resolved: ResolvedModel,
        precision: Precision | None,
        backend: BackendName | None,
        frozen: bool,
    ) -> None:
        super().__init__()
        if resolved.space.input_transform == "logit":
            raise ValueError(
                "this model was trained on noise added to logits, not to the data itself"
            )
        self.network = resolved.accelerated(precision, backend, frozen)
        self.space, self.sees_sigma = resolved.space, resolved.sees_sigma
        self.reads_levels = getattr(resolved.architecture, "conditional", True)
        self.ladder = resolved.ladder(None)  # in the units of the network's own input
        ends = self.space.from_data(torch.tensor([0, 1], dtype=torch.float64, device="cpu"))
        self.stretch = ends.diff().item()  # the network's units for each unit of the data

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError("x must be a floating-point tensor, in the data's units")
        sigma = torch.as_tensor(sigma, device=x.device).float().reshape(-1)
        if x.ndim != 4 or len(sigma) not in (1, len(x)):
            raise ValueError(
                f"x is [N, C, H, W] with 1 or N sigmas, not {list(x.shape)} with {len(sigma)}"
            )
        check_in_range("sigma", sigma, self.ladder / self.stretch)
        sigma = sigma.expand(len(x))
        noise = self._noise(self.space.from_data(x.float()), sigma * self.stretch)
        return (x - sigma.view(-1, 1, 1, 1) * noise).to(x.dtype)

    def spread_levels(self, count: int) -> list[float]:
        """Pick `count` noise levels, evenly in log(sigma) from the top, in the data's units."""
        logs = self.ladder.double().log().cpu()
        wanted = torch.linspace(logs[0], logs[-1], count, dtype=torch.float64, device="cpu")
        return (logs[nearest_levels(wanted, logs)].exp() / self.stretch).tolist()

    def _noise(self, x: Tensor, sigma: Tensor) -> Tensor:
        """The network's estimate of the standard normal noise in x."""
        if self.sees_sigma:
            return -sigma.view(-1, 1, 1, 1) * self.network(x, sigma)
        ladder = self.ladder.to(x.device)
        score = self.network
        if isinstance(score, Accelerated):
            score = as_score(score, x, self.ladder.tolist())

        def at(levels: Tensor) -> Tensor:
            return -ladder[levels.long()].view(-1, 1, 1, 1) * score(x, levels.long())

        # NCSNv2 gives the same estimate at every level. NCSN's is interpolated between two.
        position = position_among(ladder, sigma)
        is_between = (position - position.round()).abs().max() > ON_A_LEVEL
        if not (self.reads_levels and is_between):
            return at(position.round())
        return at(position.floor()).lerp(at(position.ceil()), position.frac().view(-1, 1, 1, 1))
