"""InstanceNorm++ (Song & Ermon 2019), written as one affine map a sample and channel."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

EPSILON = 1e-5


def instance_norm_plus(x: Tensor, rows: Tensor) -> Tensor:
    """Normalise x [N, C, H, W] with rows [N or 1, 3, C] of gamma, alpha and beta."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    gamma, alpha, beta = rows.unbind(1)
    means = x.mean((2, 3))
    centred = x - means[..., None, None]
    scale = gamma * torch.rsqrt(centred.square().mean((2, 3)) + EPSILON)
    spread, centre = torch.var_mean(means, dim=1, keepdim=True)
    shift = gamma * alpha * (means - centre) * torch.rsqrt(spread + EPSILON) + beta
    return torch.addcmul(shift[..., None, None], centred, scale[..., None, None])


def _embedding_as_rows(embedding: Tensor, channels: int) -> Tensor:
    rows = embedding.unflatten(1, (-1, channels))
    if rows.shape[1] == 3:
        return rows
    gamma, beta = rows.unbind(1)
    return torch.stack([gamma, torch.zeros_like(gamma), beta], dim=1)


def norm_table(weights: Mapping[str, Tensor], name: str, channels: int) -> Tensor:
    """Any kind of norm's parameters as [levels or 1, 3, C]: gamma, alpha, beta."""
    if f"{name}.embed.weight" in weights:
        return _embedding_as_rows(weights[f"{name}.embed.weight"], channels)
    return torch.stack([weights[f"{name}.{part}"] for part in ("gamma", "alpha", "beta")])[None]


def _near_one(*shape: int) -> Tensor:
    values = torch.empty(shape)
    return values if values.is_meta else values.normal_(1, 0.02)  # on meta it imports all of dynamo


class InstanceNormPlus(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(_near_one(channels))
        self.gamma = nn.Parameter(_near_one(channels))
        self.beta = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        rows = torch.stack([self.gamma, self.alpha, self.beta])[None]
        return instance_norm_plus(x, rows).to(rows.dtype)


class ConditionalInstanceNormPlus(nn.Module):
    def __init__(self, channels: int, levels: int, keeps_means: bool) -> None:
        super().__init__()
        gains = (2 if keeps_means else 1) * channels
        initial = _near_one(levels, gains + channels)
        initial[:, gains:].zero_()
        self.embed = nn.Embedding.from_pretrained(initial, freeze=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        rows = _embedding_as_rows(self.embed(labels), x.shape[1])
        return instance_norm_plus(x, rows).to(rows.dtype)
