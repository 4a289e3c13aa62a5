import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from ncsn_fast.backends.fp8 import E4M3, LARGEST
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.portable import TorchBackend
from ncsn_fast.compiler.fuse import make_plan
from ncsn_fast.compiler.operations import Conv, Plan, Value
from ncsn_fast.models.live import read_architecture
from tests.goldens import error
from tests.gpu_kernels.rig import CANDIDATES, CARD, evaluate, force, suited, trials, weights_of
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny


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
    x, full = Value(0, 3, 10, 14), Value(1, 16, 10, 14)
    a, b, c, d, e, f = (Value(k, channels, 5, 7) for k in range(2, 8))
    operations = (
        Conv("full", x, full),
        Conv("a", full, a, halve=True),
        Conv("b", a, b, circular=channels < 64, activate_input=True),
        Conv("c", full, c, halve=True, emits_statistics=True),
        Conv("d", c, d, "d_norm", dilation=2, activate_input=True),
        Conv("e", c, e, "e_norm", pool="mean", residuals=(b, d)),
        Conv("f", c, f, pool="max", residuals=(e,)),
        Conv("out", f, Value(8, 3, 5, 7)),
    )
    plan = Plan(operations, activation)
    return plan, weights_of(plan)


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize("candidate", CANDIDATES, ids=str)
@pytest.mark.parametrize("channels", [40, pytest.param(128, marks=pytest.mark.slow)])
def test_it_is_as_the_torch_back_end_defines_it(candidate, channels, monkeypatch):
    force(monkeypatch, candidate)
    plan, weights = fp8_layers(channels)
    x, engine = torch.rand(1, *plan.input[1:]), TritonBackend(DEVICE, "fp8")
    exact, defined = (
        evaluate(TorchBackend(torch.device("cpu"), precision), plan, weights, x).output
        for precision in ("fp32", "fp8")
    )
    found = evaluate(engine, plan, weights, x).output
    assert [name for name, held in engine.layers.items() if held.weight.dtype == E4M3] == [*"bdef"]
    # A value at the edge of a step may round either way, so the two agree only in part.
    assert error(found, defined) < 0.4 * error(defined, exact) < 0.02


@pytest.mark.parametrize("name", ["res2.1.conv1", "refine2.output_convs.1_1_conv"])
def test_from_fp8_to_fp8_on_operands_that_torch_rounded(name):
    model = tiny(width=24, conditional=name.startswith("res"))
    plan, weights = make_plan(read_architecture(model), 10, 6), dict(model.named_parameters())
    (trial,) = trials(plan, weights, "fp8", [name]).values()
    assert trial.bound.convolution.source.dtype == trial.bound.next_prologue.prepared.dtype == E4M3
    assert all(map(trial.is_right, {suited(candidate, trial.bound) for candidate in CANDIDATES}))
    trial.bound.convolution.scales[0] *= 1.5
    assert not trial.is_right(suited(CANDIDATES[0], trial.bound))


@pytest.mark.parametrize("key", ["a.bias", "c.bias", "d_norm.embed.weight", "e_norm.embed.weight"])
@pytest.mark.parametrize("channels", [16, 128])  # Hopper has other instructions for wide layers
def test_a_value_past_the_range_reaches_the_output(key, channels):
    plan, weights = fp8_layers(channels, "relu")
    weights[key][..., -1] = 2 * LARGEST
    x = torch.rand(1, *plan.input[1:])
    assert evaluate(TritonBackend(DEVICE, "fp8"), plan, weights, x).output.isnan().any()
