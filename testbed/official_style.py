"""The networks and the sampling loop as researchers have them: plain eager PyTorch, op by op.

Written from the papers' description and sharing no code with ncsn_fast, this is the benchmarks'
baseline and the tests' stand-in for a user's own copy of the model. The tests hold it to the
official code's outputs.
"""

import torch
import torch.nn.functional as F
from torch import nn

# (stage, its width, its dilation or 0 for halving, refine block, its width)
DEEPER = [
    ("res1", 1, 1, "refine5", 1),
    ("res2", 2, 0, "refine4", 1),
    ("res3", 2, 0, "refine3", 2),
    ("res4", 4, 2, "refine2", 2),
    ("res5", 4, 4, "refine1", 4),
]
TABLES = {
    "base": [
        ("res1", 1, 1, "refine4", 1),
        ("res2", 2, 0, "refine3", 1),
        ("res3", 2, 2, "refine2", 2),
        ("res4", 2, 4, "refine1", 2),
    ],
    "deeper": DEEPER,
    "deepest": [*DEEPER[:3], ("res31", 2, 0, "refine31", 2), *DEEPER[3:]],
}


def conv(inputs, outputs, dilation=1, bias=True):
    return nn.Conv2d(inputs, outputs, 3, 1, dilation, dilation, bias=bias)


class Norm(nn.Module):
    def __init__(self, channels, levels):
        super().__init__()
        self.instance_norm = nn.InstanceNorm2d(channels)
        if levels:
            self.embed = nn.Embedding(levels, 3 * channels)
        else:
            for name in ("alpha", "gamma", "beta"):
                setattr(self, name, nn.Parameter(torch.rand(channels)))

    def forward(self, x, labels):
        if hasattr(self, "embed"):
            gamma, alpha, beta = self.embed(labels)[..., None, None].chunk(3, dim=1)
        else:
            gamma, alpha, beta = (v[:, None, None] for v in (self.gamma, self.alpha, self.beta))
        means = x.mean((2, 3), keepdim=True)
        means = (means - means.mean(1, keepdim=True)) / (means.var(1, keepdim=True) + 1e-5).sqrt()
        return gamma * (self.instance_norm(x) + means * alpha) + beta


class Halving(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)

    def forward(self, x):
        return F.avg_pool2d(self.conv(x), 2)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, dilation, levels, act, is_first):
        super().__init__()
        self.non_linearity = act
        self.normalize1, self.normalize2 = Norm(inputs, levels), Norm(inputs, levels)
        self.conv1 = conv(inputs, inputs, dilation or 1)
        if is_first and not dilation:
            self.conv2, self.shortcut = Halving(inputs, outputs, 3), Halving(inputs, outputs, 1)
        else:
            self.conv2 = conv(inputs, outputs, dilation or 1)
            if is_first and dilation > 1:
                self.shortcut = conv(inputs, outputs, dilation)

    def forward(self, x, labels):
        h = self.conv1(self.non_linearity(self.normalize1(x, labels)))
        h = self.conv2(self.non_linearity(self.normalize2(h, labels)))
        return h + (self.shortcut(x) if hasattr(self, "shortcut") else x)


class Units(nn.Module):
    def __init__(self, channels, count, levels, act):
        super().__init__()
        self.act, self.count, self.conditional = act, count, bool(levels)
        for name in (f"{u + 1}_{j}" for u in range(count) for j in (1, 2)):
            setattr(self, f"{name}_conv", conv(channels, channels, bias=False))
            if levels:
                setattr(self, f"{name}_norm", Norm(channels, levels))

    def forward(self, x, labels):
        for u in range(1, self.count + 1):
            skipped = x
            for j in (1, 2):
                if self.conditional:
                    x = getattr(self, f"{u}_{j}_norm")(x, labels)
                x = getattr(self, f"{u}_{j}_conv")(self.act(x))
            x += skipped
        return x


class Branches(nn.Module):
    def __init__(self, inputs, outputs, levels, bias):
        super().__init__()
        self.convs = nn.ModuleList(conv(count, outputs, bias=bias) for count in inputs)
        self.norms = nn.ModuleList(Norm(count, levels) for count in inputs if levels)

    def normalised(self, k, x, labels):
        return self.norms[k](x, labels) if self.norms else x


class Refine(nn.Module):
    def __init__(self, inputs, outputs, levels, act, is_last):
        super().__init__()
        self.act, self.pool = act, F.avg_pool2d if levels else F.max_pool2d
        self.adapt_convs = nn.ModuleList(Units(count, 2, levels, act) for count in inputs)
        self.output_convs = Units(outputs, 3 if is_last else 1, levels, act)
        if len(inputs) > 1:
            self.msf = Branches(inputs, outputs, levels, bias=True)
        self.crp = Branches([outputs] * 2, outputs, levels, bias=False)

    def forward(self, inputs, labels):
        adapted = [chain(x, labels) for chain, x in zip(self.adapt_convs, inputs, strict=True)]
        x, size = adapted[0], adapted[0].shape[2:]
        if len(adapted) > 1:
            first, second = (
                self.msf.convs[k](self.msf.normalised(k, h, labels)) for k, h in enumerate(adapted)
            )
            x = first + F.interpolate(second, size, mode="bilinear", align_corners=True)
        x = path = self.act(x)
        for k, layer in enumerate(self.crp.convs):
            path = layer(self.pool(self.crp.normalised(k, path, labels), 5, 1, 2))
            x = path + x
        return self.output_convs(x, labels)


class Network(nn.Module):
    """NCSN if `levels` is given, else NCSNv2."""

    def __init__(self, channels, width, depth="base", levels=None, sigmas=None, act=None):
        super().__init__()
        self.act, self.table = act or nn.ELU(), TABLES[depth]
        self.logit_transform = self.rescaled = False
        if sigmas is not None:
            self.register_buffer("sigmas", sigmas)
        self.begin_conv, self.end_conv = conv(channels, width), conv(width, channels)
        self.normalizer = Norm(width, levels)
        before, below = width, []
        for name, times, dilation, _, _ in self.table:
            sizes = (before, times * width, True), (times * width, times * width, False)
            blocks = [Residual(i, o, dilation, levels, self.act, first) for i, o, first in sizes]
            setattr(self, name, nn.ModuleList(blocks))
            before = times * width
        for stage, times, _, name, refined in self.table[::-1]:
            inputs, below = [times * width, *below], [refined * width]
            setattr(self, name, Refine(inputs, below[0], levels, self.act, stage == "res1"))

    def undivided(self, x, labels):
        h = self.begin_conv(x if self.logit_transform or self.rescaled else 2 * x - 1)
        outputs, below = {}, []
        for name, *_ in self.table:
            first, second = getattr(self, name)
            outputs[name] = h = second(first(h, labels), labels)
        for stage, _, _, name, _ in self.table[::-1]:
            below = [getattr(self, name)([outputs[stage], *below], labels)]
        return self.end_conv(self.act(self.normalizer(below[0], labels)))

    def forward(self, x, labels):
        output = self.undivided(x, labels)
        return (
            output / self.sigmas[labels][:, None, None, None] if hasattr(self, "sigmas") else output
        )


def copy_of(model, kind=Network):
    """With the weights, activation, input transform and padding of one of our models."""
    conditional = hasattr(model.normalizer, "embed")
    depth = "deepest" if hasattr(model, "res31") else "deeper" if hasattr(model, "res5") else "base"
    width, channels = model.begin_conv.weight.shape[:2]
    sigmas = model.sigmas.clone() if model.divide_by_sigma else None
    copy = kind(channels, width, depth, conditional and len(model.sigmas), sigmas, model.act)
    copy.load_state_dict(dict(model.named_parameters()) | dict(copy.named_buffers()))
    copy.logit_transform, copy.rescaled = model.logit_transform, model.rescaled
    for name, layer in copy.named_modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = model.get_submodule(name).padding_mode
    return copy.to(model.begin_conv.weight.device).eval()


@torch.no_grad()
def langevin_loop(score, x, sigmas, steps_per_level, step_size):
    """With no logging and no copies on the way, which the released loops do have."""
    for level, sigma in enumerate(sigmas):
        labels = torch.full((len(x),), level, device=x.device)
        size = step_size * (sigma / sigmas[-1]) ** 2
        for _ in range(steps_per_level):
            x = x + size * score(x, labels) + (2 * size) ** 0.5 * torch.randn_like(x)
    return x.cpu()
