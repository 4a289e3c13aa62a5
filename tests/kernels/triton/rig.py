"""Run a short plan on the Triton kernels, by a chosen candidate."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from ncsn_fast.backends.gpu import backend, binding, candidates
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.backends.program import Operands
from ncsn_fast.compiler.differentiate import Request, differentiate
from ncsn_fast.compiler.planner import plan_graph
from ncsn_fast.models.architecture import ACTIVATIONS
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.norm import ConditionalInstanceNormPlus
from ncsn_fast.models.score_graph import score_call
from ncsn_fast.recording.record import record
from testbed.ncsnpp_style import RESAMPLE
from tests.goldens import with_synthetic_weights
from tests.helpers import GPU_OR_CPU as DEVICE

GUARD = 256
CARD = Card.of(DEVICE)
POINTERS = [candidates.MEDIUM, candidates.SMALL, candidates.TINY, candidates.CUDNN]
LARGEST = [candidates.LARGE, candidates.WIDE, candidates.LARGE._replace(design="whole image")]
TMA = [c._replace(tma=True) for c in [*POINTERS[:3], *LARGEST] if CARD.has_tma]
SMALL_WHOLE_IMAGE = candidates.SMALL._replace(design="whole image")
CANDIDATES = [*POINTERS, SMALL_WHOLE_IMAGE, *LARGEST, *TMA]


class Layers(nn.Module):
    """Named layers, and a function of (layers, x, labels) as their forward."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        with_synthetic_weights(self)

    def forward(self, x, labels):
        return self.function(self, x, labels)

    def plan(self, shape, device=DEVICE):
        graph = record(self, score_call(shape, torch.device(device))).graph
        return plan_graph(graph)


def conv(inputs, outputs, size=3, dilation=1, circular=False):
    mode = "circular" if circular else "zeros"
    return nn.Conv2d(inputs, outputs, size, 1, dilation * (size // 2), dilation, padding_mode=mode)


def instance_norms(channels, names):
    return {f"{name}_norm": ConditionalInstanceNormPlus(channels, 3, True) for name in names}


def every_operation(seed, channels):
    """A short network with each kind of NCSN's operations."""
    pick, wide, circular = random.Random(seed), channels + 64, seed % 2 == 1
    dilation, act = pick.choice([2, 4]), make_activation(pick.choice(ACTIVATIONS))

    def forward(m, x, labels):
        a = m.a(2 * x - 1)
        c = act(a + m.c(act(m.b(act(m.b_norm(a, labels))))))
        d = m.d(F.avg_pool2d(m.d_norm(c, labels), 5, 1, 2))
        f = m.f(m.f_norm(c + d + m.e(F.max_pool2d(d, 5, 1, 2)), labels))
        h = F.avg_pool2d(m.g(c), 2) + F.avg_pool2d(m.h(act(m.h_norm(f, labels))), 2)
        i = m.i(act(m.i_norm(h, labels)))
        return m.out(F.interpolate(i, x.shape[2:], mode="bilinear", align_corners=True))

    return Layers(
        forward,
        a=conv(3, channels, circular=circular),
        b=conv(channels, channels, dilation=dilation, circular=circular),
        **{name: conv(channels, channels) for name in "cde"},
        f=conv(channels, channels, dilation=2),
        g=conv(channels, wide, 1),
        h=conv(channels, wide, circular=circular),
        i=conv(wide, wide),
        out=conv(wide, 3),
        **instance_norms(channels, "bdfh"),
        **instance_norms(wide, "i"),
    )


def unet_operations(first, second):
    """A short network with each kind of a U-Net's operations. `first` is a multiple of 16."""

    def forward(m, x, labels):
        a = m.a(x)
        b = m.b(F.silu(m.b_norm(a))) + m.embed(labels.float()[:, None])[:, :, None, None]
        both = torch.cat([a, b], 1)  # a group lies across the two
        c = (m.c(F.silu(m.c_norm(both))) + m.shortcut(both)) * 0.7
        small = m.d(RESAMPLE["down"](F.silu(m.d_norm(c))))
        mixed = m.e(m.e_norm(small.softmax(1)))  # PyTorch's, so that c has to last
        q, k, v = (h.flatten(2).mT for h in (mixed, small, m.v(small)))
        mixed = F.scaled_dot_product_attention(q, k, v).mT.unflatten(2, small.shape[2:])
        enlarged = RESAMPLE["up"](mixed) + F.interpolate(small, scale_factor=2) + c
        return m.out(torch.cat([enlarged, b], 1))

    return Layers(
        forward,
        a=conv(3, first),
        b=conv(first, second),
        embed=nn.Linear(1, second),
        c=conv(first + second, first),
        shortcut=conv(first + second, first, 1),
        d=conv(first, first),
        **{name: conv(first, first, 1) for name in "ev"},
        out=conv(first + second, 3),
        c_norm=nn.GroupNorm(1 if first == second else 2, first + second),
        **{f"{name}_norm": nn.GroupNorm(4, first, eps=1e-6) for name in "bde"},
    )


def gradient_plan(plan, device="cpu"):
    """For the gradient in x, in fp16."""
    request = Request(plan.outputs, frozenset(plan.inputs[:1]))
    return differentiate(plan, request, torch.device(device), is_narrow=True).plan


def labels_for(x):
    return (torch.arange(len(x)) + 1) % 3


def evaluate(engine, module, x, chunk=None):
    """The program, after one run on x."""
    program = engine.program(module.plan(x.shape, engine.device), chunk or len(x))
    for target, value in zip(program.inputs, (x, labels_for(x)), strict=True):
        target.copy_(value)
    program.run()
    return program


def suited(candidate, bound):
    if candidate.design == "cudnn" and not bound.suits_cudnn:
        return candidates.SMALL
    return candidate._replace(tma=candidate.tma and bound.suits_tma)


def force(monkeypatch, candidate):
    monkeypatch.setattr(backend, "tune", lambda *_: lambda bound, card: suited(candidate, bound))


def trials(plan, precision, names=None, kind=backend.TritonBackend):
    engine = kind(DEVICE, precision)
    operands = Operands.around(plan, *engine.load(plan), DEVICE, exports_float32=False)
    buffers = binding.Buffers(plan, plan.images, engine.dtype, DEVICE)
    whole = binding.Binding(operands, buffers, slice(0, plan.images), engine.on_cuda_kernel(plan))
    chosen = [conv for conv in plan.convs if names is None or conv.name in names]
    return {conv.name: Trial(whole.bound_conv(conv), CARD) for conv in chosen}
