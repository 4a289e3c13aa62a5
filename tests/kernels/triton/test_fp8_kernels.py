import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter

from ncsn_fast.backends.fp8 import E4M3, LARGEST
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.models.blocks import make_activation
from ncsn_fast.models.score_graph import score_plan
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny
from tests.kernels.triton.rig import (
    CANDIDATES,
    CARD,
    Layers,
    conv,
    evaluate,
    force,
    instance_norms,
    suited,
    trials,
)


@pytest.fixture(autouse=True)
def fp8_hardware(monkeypatch):
    """The interpreter's casts to and from e4m3 are wrong, so torch makes them as a GPU would."""
    if CARD.capability < 89:
        pytest.skip("this card has no fp8")
    convert = interpreter._convert_float

    def by_torch(values, source, target, rounding):
        if source == tl.float8e4nv:
            floats = torch.tensor(values).view(E4M3).float().numpy()
            return floats.astype(f"float{target.primitive_bitwidth}")
        if target == tl.float8e4nv:
            clipped = torch.tensor(np.clip(values, -LARGEST, LARGEST))
            return clipped.to(E4M3).view(torch.uint8).numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)


def fp8_layers(channels, activation="elu"):
    """Four layers in fp8, fed by an epilogue, a norm and both pools.

    They stand side by side, since in a row one rounding that went the other way would spread.
    """
    act = make_activation(activation)

    def forward(m, x, labels):
        full = m.full(x)
        b, c = m.b(act(F.avg_pool2d(m.a(full), 2))), F.avg_pool2d(m.c(full), 2)
        e = b + m.d(act(m.d_norm(c, labels))) + m.e(F.avg_pool2d(m.e_norm(c, labels), 5, 1, 2))
        return m.out(e + m.f(F.max_pool2d(c, 5, 1, 2)))

    return Layers(
        forward,
        full=conv(3, 16),
        **{name: conv(16, channels) for name in "ac"},
        b=conv(channels, channels, circular=channels < 64),
        d=conv(channels, channels, dilation=2),
        **{name: conv(channels, channels) for name in "ef"},
        out=conv(channels, 3),
        **instance_norms(channels, "de"),
    )


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize("candidate", CANDIDATES, ids=str)
@pytest.mark.parametrize("channels", [40, pytest.param(128, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_it_is_as_the_torch_back_end_defines_it(candidate, channels, monkeypatch):
    force(monkeypatch, candidate)
    module = fp8_layers(channels)
    x, engine = torch.rand(1, 3, 10, 14), TritonBackend(DEVICE, "fp8")
    exact, defined = (
        evaluate(TorchBackend(torch.device("cpu"), precision), module, x).outputs[0]
        for precision in ("fp32", "fp8")
    )
    (found,), (layers, _) = evaluate(engine, module, x).outputs, engine.load(module.plan(x.shape))
    assert {conv.name for conv, held in layers.items() if held.weight.dtype == E4M3} == {*"bdef"}
    # A value at the edge of a step may round either way, so the two agree only in part.
    assert error(found, defined) < 0.4 * error(defined, exact) < 0.02


@pytest.mark.parametrize("name", ["res2.1.conv1", "refine2.output_convs.1_1_conv"])
def test_from_fp8_to_fp8_on_operands_that_torch_rounded(name):
    model = tiny(width=24, conditional=name.startswith("res"))
    (trial,) = trials(score_plan(model.to(DEVICE), (3, 1, 10, 6)), "fp8", [name]).values()
    assert trial.bound.convolution.source.dtype == trial.bound.next_prologue.prepared.dtype == E4M3
    assert all(map(trial.is_right, {suited(candidate, trial.bound) for candidate in CANDIDATES}))
    trial.bound.convolution.scales[0] *= 1.5
    assert not trial.is_right(suited(CANDIDATES[0], trial.bound))


@pytest.mark.parametrize("key", ["a.bias", "c.bias", "d_norm.embed.weight", "e_norm.embed.weight"])
@pytest.mark.parametrize("channels", [16, 128])  # Hopper has other instructions for wide layers
@pytest.mark.slow
def test_a_value_past_the_range_reaches_the_output(key, channels):
    module, x = fp8_layers(channels, "relu"), torch.rand(1, 3, 10, 14)
    module.get_parameter(key).data[..., -1] = 2 * LARGEST
    assert evaluate(TritonBackend(DEVICE, "fp8"), module, x).outputs[0].isnan().any()
