"""Run a short plan on the Triton kernels, by a chosen candidate."""

import random

import torch

from ncsn_fast.backends.gpu import backend, binding, candidates
from ncsn_fast.backends.gpu.candidates import Card
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.compiler.operations import Conv, Plan, Resize, Value
from ncsn_fast.models.architecture import ACTIVATIONS, InputMap
from tests.goldens import synthetic_weight
from tests.helpers import GPU_OR_CPU as DEVICE

GUARD = 256
CARD = Card.of(DEVICE)
POINTERS = [candidates.MEDIUM, candidates.SMALL, candidates.TINY, candidates.CUDNN]
ROOMY = [candidates.LARGE, candidates.WHOLE_IMAGE] * (CARD.shared_bytes > 2**17)
TMA = [c._replace(tma=True) for c in [*POINTERS[:3], *ROOMY] if CARD.has_tma]
SMALL_WHOLE_IMAGE = candidates.SMALL._replace(design="whole image")
CANDIDATES = [*POINTERS, SMALL_WHOLE_IMAGE, *ROOMY, *TMA]


def weights_of(plan):
    weights = {}
    for conv in plan.convs:
        inputs, outputs = conv.source.channels, conv.target.channels
        shapes = {
            f"{conv.name}.weight": (outputs, inputs, conv.kernel, conv.kernel),
            f"{conv.name}.bias": (outputs,),
            f"{conv.norm}.embed.weight": (3, 3 * inputs),
        }
        weights |= {key: synthetic_weight(key, shape) for key, shape in shapes.items()}
    return weights


def every_operation(seed, channels, height, width):
    """A short plan with each kind of operation, and its weights."""
    pick = random.Random(seed)
    x, wide = Value(0, 3, height, width), channels + 64
    a, b, c, d, e, f = (Value(k, channels, height, width) for k in range(1, 7))
    g, h, i = (Value(k, wide, height // 2, width // 2) for k in range(7, 10))
    up, out = Value(10, wide, height, width), Value(11, 3, height, width)
    act, stats, circular = {"activate_input": True}, {"emits_statistics": True}, seed % 2 == 1
    operations = (
        Conv("a", x, a, circular=circular, **stats),
        Conv("b", a, b, "b_norm", dilation=pick.choice([2, 4]), circular=circular, **act),
        Conv("c", b, c, residuals=(a,), activate_output=True, **act, **stats),
        Conv("d", c, d, "d_norm", pool="mean"),
        Conv("e", d, e, pool="max", residuals=(c, d), **stats),
        Conv("f", e, f, "f_norm", dilation=2, **stats),
        Conv("g", c, g, kernel=1, halve=True),
        Conv("h", f, h, "h_norm", halve=True, circular=circular, residuals=(g,), **act, **stats),
        Conv("i", h, i, "i_norm", **act),
        Resize("up", i, up),
        Conv("out", up, out),
    )
    plan = Plan(operations, pick.choice(ACTIVATIONS), input_map=InputMap(0.5, 2.0))
    return plan, weights_of(plan)


def evaluate(engine, plan, weights, x):
    engine.load(plan, weights)
    program = engine.program(plan, len(x))
    program.x.copy_(x)
    program.labels.copy_((torch.arange(len(x)) + 1) % 3)
    program.run()
    return program


def suited(candidate, bound):
    if candidate.design == "cudnn" and not bound.suits_cudnn:
        return candidates.SMALL
    return candidate._replace(tma=candidate.tma and bound.suits_tma)


def force(monkeypatch, candidate):
    monkeypatch.setattr(backend, "tune", lambda *_: lambda bound, card: suited(candidate, bound))


def trials(plan, weights, precision, names=None):
    engine = backend.TritonBackend(DEVICE, precision)
    engine.load(plan, weights)
    x = torch.zeros(3, *plan.input[1:], device=DEVICE)
    whole = binding.Binding(plan, engine.layers, x, x.new_zeros(3, dtype=torch.int32), engine.dtype)
    return {
        op.name: Trial(whole.bound_conv(index), CARD)
        for index, op in enumerate(plan.operations)
        if op.name in (names or engine.layers)
    }
