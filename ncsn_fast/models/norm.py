"""InstanceNorm++ (Song & Ermon 2019), written as one affine map for each image and channel."""

import torch
from torch import Tensor, nn

from ncsn_fast.compiler.operations import INSTANCE_EPSILON as EPSILON


def instance_norm_plus(x: Tensor, gamma: Tensor, alpha: Tensor | None, beta: Tensor) -> Tensor:
    """Normalise x [N, C, H, W] with vectors [N, C] or [C]. With no alpha it is instance norm."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    means = wide.mean((2, 3))
    centred = wide - means[..., None, None]
    scale, shift = gamma * torch.rsqrt(centred.square().mean((2, 3)) + EPSILON), beta
    if alpha is not None:
        spread, centre = torch.var_mean(means, dim=1, keepdim=True)
        shift = gamma * alpha * (means - centre) * torch.rsqrt(spread + EPSILON) + beta
    return torch.addcmul(shift[..., None, None], centred, scale[..., None, None]).to(gamma.dtype)


def _near_one(*shape: int) -> Tensor:
    values = torch.empty(shape)
    # On the meta device, `normal_` would import all of dynamo.
    return values if values.is_meta else values.normal_(1, 0.02)


class InstanceNormPlus(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(_near_one(channels))
        self.gamma = nn.Parameter(_near_one(channels))
        self.beta = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return instance_norm_plus(x, self.gamma, self.alpha, self.beta)


class ConditionalInstanceNormPlus(nn.Module):
    def __init__(self, channels: int, levels: int, keeps_means: bool) -> None:
        super().__init__()
        gains = (2 if keeps_means else 1) * channels
        initial = _near_one(levels, gains + channels)
        initial[:, gains:].zero_()
        self.embed = nn.Embedding.from_pretrained(initial, freeze=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        gamma, *alpha, beta = self.embed(labels).split(x.shape[1], dim=1)
        return instance_norm_plus(x, gamma, alpha[0] if alpha else None, beta)
