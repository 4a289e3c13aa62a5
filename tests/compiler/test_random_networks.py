"""Seeded networks of layers that can be fused, and of near misses that must not be."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ncsn_fast
from ncsn_fast.backends.cpu import CpuBackend
from ncsn_kernels import _cpu
from testbed.accuracy import error
from testbed.ncsnpp_style import RESAMPLE
from tests.helpers import quick_then_slow

ACTIVATIONS = [F.elu, nn.ReLU(), F.silu, F.gelu, torch.tanh, nn.LeakyReLU(0.2), nn.LeakyReLU(0.1)]
ACTIVATIONS += [nn.ELU(0.5), lambda x: x * x.sigmoid(), lambda x: x * (2 * x).sigmoid()]
SAME_SIZE = [
    lambda x: F.avg_pool2d(x, 5, 1, 2),
    lambda x: F.avg_pool2d(x, 5, 1, 2, count_include_pad=False),
    nn.MaxPool2d(5, 1, 2),
    nn.MaxPool2d(3, 1, 1),
    lambda x: 1 - x,
    lambda x: x / 3 + 0.5,
    lambda x: x.flip(2),
    lambda x: x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2).reshape(x.shape),
    lambda x: x.transpose(2, 3).reshape(x.shape),
]
SHRINK = [
    lambda x: F.avg_pool2d(x, 2),
    lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    nn.MaxPool2d(2),
    lambda x: x[..., ::2, ::2],
    RESAMPLE["down"],
]
RESIZE_MODES = [
    {"mode": "nearest"},
    *({"mode": "bilinear", "align_corners": k} for k in (True, False)),
]


class RandomNetwork(nn.Module):
    """Each step makes a new map from earlier ones.

    A `smooth` one has no kinks, at which rounding could change a gradient by any amount.
    """

    def __init__(self, seed, smooth=False):
        super().__init__()
        self.smooth = smooth
        self.pick, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        pick = self.pick
        shape = (
            pick.choice([1, 2, 3, 16]),
            pick.choice([1, 3, 16]),
            pick.randint(8, 19),
            pick.choice([8, 12, 16, 21]),
        )
        self.example = torch.randn(shape), torch.randint(4, shape[:1])
        maps = [self.example[0]]
        kinds = [self.conv] * 5 + [self.norm, self.activation, self.add] * 2
        kinds += [
            self.by_hand,
            self.vector,
            self.concatenate,
            self.same_size,
            self.resample,
            self.linear,
            self.attention,
        ]
        for kind in [self.conv, *pick.choices(kinds, k=30), self.conv]:
            other = pick.randrange(len(maps))
            step = kind(maps[-1], maps[other])
            # A later norm would multiply the rounding of a flat plane without limit.
            if (new := step(maps[-1], maps[other], self.example[1])).std((2, 3)).min() > 0.01:
                self.steps.append((step, other))
                maps.append(new)
        self.also_returned = pick.randrange(len(maps))

    def forward(self, x, labels):
        maps = [x]
        for step, other in self.steps:
            maps.append(step(maps[-1], maps[other], labels))
        return maps[-1], maps[self.also_returned]

    def one_of(self, functions):
        """Those with a kink are listed as modules."""
        return self.pick.choice(
            [f for f in functions if not (self.smooth and isinstance(f, nn.Module))]
        )

    def owned(self, layer):
        self.layers.append(layer)
        for weight in layer.parameters():
            weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
        return layer

    def conv(self, x, _):
        pick, size = self.pick, self.pick.choice([1, 1, 3, 3, 3, 3, 5])
        dilation = min(pick.choice([1, 1, 1, 2, 3]), min(x.shape[2:]) // 3) or 1
        mode = pick.choice(["zeros"] * 4 + ["circular", "replicate"])
        padding = "same" if pick.random() < 0.2 else dilation * (size // 2)
        outputs, bias = pick.choice([x.shape[1], 5, 16, 16, 32, 40]), pick.random() < 0.7
        layer = self.owned(
            nn.Conv2d(x.shape[1], outputs, size, 1, padding, dilation, 1, bias, mode)
        )
        layer.weight.data *= 2
        return lambda x, *_: layer(x)

    def norm(self, x, _):
        channels, pick = x.shape[1], self.pick
        groups = pick.choice([g for g in range(1, channels + 1) if channels % g == 0])
        options = {"eps": pick.choice([1e-5, 1e-2]), "affine": pick.random() < 0.7}
        kinds = nn.GroupNorm(groups, channels, **options), nn.InstanceNorm2d(channels, **options)
        layer = self.owned(pick.choice(kinds))
        return lambda x, *_: layer(x)

    def by_hand(self, x, _):
        """InstanceNorm++, or nearly."""
        pick, table = self.pick, self.owned(nn.Embedding(4, 3 * x.shape[1]))
        unbiased, dim = pick.random() < 0.2, pick.choice([1, 1, 1, 0]) if len(x) > 2 else 1
        epsilon, inside = pick.choice([1e-5, 1e-5, 1e-2]), pick.random() < 0.8

        def step(x, _, labels):
            gamma, alpha, beta = table(labels)[..., None, None].chunk(3, 1)
            variance, mean = torch.var_mean(x, (2, 3), unbiased=unbiased, keepdim=True)
            h = (x - mean) / ((variance + epsilon).sqrt() if inside else variance.sqrt() + epsilon)
            offset = (mean - mean.mean(dim, True)) * (mean.var(dim, keepdim=True) + 1e-5) ** -0.5
            return (1 + gamma) * h + alpha * offset + beta

        return step if x.shape[1] > 2 else self.activation(x, _)

    def activation(self, x, _):
        function = self.one_of(ACTIVATIONS)
        return lambda x, *_: function(x)

    def same_size(self, x, _):
        function = self.one_of(SAME_SIZE)
        return lambda x, *_: function(x)

    def vector(self, x, _):
        """A bias or a gain, for each image, channel or column."""
        table, sign = (
            self.owned(nn.Embedding(4, x.shape[1])),
            self.pick.choice([torch.add, torch.sub, torch.mul]),
        )
        forms = [
            lambda x, labels: table(labels)[..., None, None],
            lambda x, labels: table(labels).sin()[..., None, None],
            lambda x, labels: table.weight[0, :, None, None],
            lambda x, labels: table.weight[1].repeat(x.shape[3])[: x.shape[3]],
            lambda x, labels: x.mean((2, 3), keepdim=True).cos(),
            lambda x, labels: labels.view(-1, 1, 1, 1) + 1.0,
        ]
        form = self.pick.choice(forms)
        return lambda x, _, labels: sign(x, form(x, labels))

    def fitted(self, x, other):
        """Brings the other map to the size of x."""
        options = self.pick.choice(RESIZE_MODES)
        return lambda other, x: F.interpolate(other, x.shape[2:], **options)

    def add(self, x, other):
        fit, alpha = self.fitted(x, other), self.pick.choice([1, 1, 1, -1, 0.5])
        is_same = other.shape[1] == x.shape[1]
        project = nn.Identity() if is_same else self.owned(nn.Conv2d(other.shape[1], x.shape[1], 1))
        scale = self.pick.choice([1, 0.7])
        return lambda x, other, _: torch.add(x, project(fit(other, x)), alpha=alpha) * scale

    def concatenate(self, x, other):
        fit = self.fitted(x, other)
        return lambda x, other, _: torch.cat([x, fit(other, x)], 1)

    def resample(self, x, _):
        enlarge = [RESAMPLE["up"], lambda x: F.interpolate(x, scale_factor=2.0)]
        function = self.one_of(SHRINK if min(x.shape[2:]) >= 8 else enlarge)
        return lambda x, *_: function(x)

    def attention(self, x, _):
        """In several spellings, some of which take the softmax over the queries."""
        heads, channels = self.pick.choice([(1, 5), (1, 40), (2, 16), (3, 8)])
        layers = [self.owned(nn.Conv2d(x.shape[1], heads * channels, 1)) for _ in range(4)]
        layers[3] = self.owned(nn.Conv2d(heads * channels, 16, 1))
        dim, order = self.pick.choice([-1, -1, -1, -2]), self.pick.choice(["ij", "ij", "ij", "ji"])
        spellings = [
            lambda q, k, v: F.scaled_dot_product_attention(q.mT, k.mT, v.mT).mT,
            lambda q, k, v: v @ (q.mT @ k / 3).softmax(dim).mT,
            lambda q, k, v: ((q.mT @ k).softmax(dim) @ v.mT).mT,
            lambda q, k, v: torch.einsum(
                "bhij,bhcj->bhci", torch.einsum(f"bhci,bhcj->bh{order}", q, k).softmax(dim), v
            ),
        ]
        mix = self.pick.choice(spellings)

        def step(x, *_):
            q, k, v = (layer(x).reshape(len(x), heads, channels, -1) for layer in layers[:3])
            return layers[3](mix(q, k, v).reshape(len(x), -1, *x.shape[2:]))

        return step

    def linear(self, x, _):
        if self.pick.random() < 0.3:  # along the rows
            layer = self.owned(nn.Linear(x.shape[3], x.shape[3]))
            return lambda x, *_: layer(x)
        layer = self.owned(nn.Linear(x.shape[1], 16))
        return lambda x, *_: layer(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


@pytest.fixture
def _varied_cpu(seed, threads, monkeypatch):
    torch.manual_seed(seed)
    threads(1 + seed % 3)
    monkeypatch.setattr(CpuBackend, "isa", (sets := _cpu.instruction_sets())[seed % len(sets)])
    monkeypatch.setattr(CpuBackend, "chunk_size", lambda self, plan: 2 + seed % 7)


@pytest.mark.usefixtures("_varied_cpu")
@pytest.mark.parametrize("seed", quick_then_slow(range(240), 20))
@torch.no_grad()
def test_any_network_is_as_in_eager_pytorch(seed):
    network = RandomNetwork(seed)
    (x, labels), eager = network.example, network(*network.example)
    found = [ncsn_fast.accelerate(network, backend=name)(x, labels) for name in ("cpu", "torch")]
    exact = network.double()(x.double(), labels)
    for outputs in found:
        for ours, theirs, right in zip(outputs, eager, exact, strict=True):
            # Some of these networks magnify the rounding of eager PyTorch too.
            assert error(ours, right) < 1e-4 + 20 * error(theirs, right)


@pytest.mark.usefixtures("_varied_cpu")
@pytest.mark.parametrize("seed", quick_then_slow(range(60), 4))
def test_any_networks_gradients_are_as_in_float64(seed):
    network = RandomNetwork(seed, smooth=True)
    x, labels = network.example
    upstream = [torch.randn_like(y) for y in network(x, labels)]

    def gradients(module, x, of_weights):
        leaves = [x := x.clone().requires_grad_(), *(network.parameters() if of_weights else ())]
        found = torch.autograd.grad(module(x, labels), leaves, upstream, materialize_grads=True)
        return found[0], torch.cat([gradient.flatten() for gradient in found])[None]

    eager = gradients(network, x, True)
    fused = [
        gradients(ncsn_fast.accelerate(network, backend=name), x, False)[0]
        for name in ("cpu", "torch")
    ]
    with_weights = gradients(ncsn_fast.accelerate(network), x, True)
    exact = gradients(network.double(), x.double(), True)
    for ours in (*fused, with_weights[0]):
        assert error(ours, exact[0]) < 1e-4 + 20 * error(eager[0], exact[0])
    assert error(with_weights[1], exact[1]) < 1e-4 + 20 * error(eager[1], exact[1])


@pytest.mark.parametrize("side", [3, 4])
@torch.no_grad()
def test_circular_padding_after_an_enlargement(side):
    layers = (
        nn.Conv2d(2, 8, 1),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 3, 3, padding=1, padding_mode="circular"),
    )
    network, x = nn.Sequential(*layers), torch.randn(2, 2, side, side)
    assert error(ncsn_fast.accelerate(network)(x), network(x)) < 1e-5
