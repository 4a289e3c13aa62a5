"""NCSN++ and its forks, each through `accelerate` as its own module."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import ncsn_fast
from ncsn_fast.compiler.summary import unfused_flops
from ncsn_fast.runtime.registry import known_module
from testbed import ncsnpp_style
from testbed.accuracy import error
from testbed.ncsnpp_style import NCSNpp, Speech
from tests.goldens import DATA, arrays, with_synthetic_weights
from tests.helpers import GPU_OR_CPU as DEVICE

pytestmark = pytest.mark.usefixtures("_no_gradients")

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 5e-3
LAYOUTS = {
    "small": (1, 8, (1, 2), 1, 0),
    "discrete": (3, 16, (1, 2, 2, 2), 1, 1),
    "pyramids": (3, 16, (1, 1, 2, 2), 2, 2, True),
    "cifar": (3, 128, (1, 2, 2, 2), 4, 1),
}


def last_plan(module):
    return known_module(module).calls[0][1].plan


def small_ncsnpp(kind=NCSNpp, channels=1):
    return with_synthetic_weights(kind(channels, 16, (1, 2), 1, 1), is_unet=True).to(DEVICE)


def arguments(channels=1, size=(8, 12)):
    return torch.rand(2, channels, *size, device=DEVICE), torch.tensor([30, 0.2], device=DEVICE)


@pytest.mark.parametrize(
    "name", ["small", "discrete", "pyramids", pytest.param("cifar", marks=pytest.mark.slow)]
)
def test_the_official_outputs(name):
    case = arrays(DATA / "ncsnpp" / f"{name}.npz")
    sigmas = case["sigmas"].double() if name == "discrete" else None
    module = with_synthetic_weights(NCSNpp(*LAYOUTS[name], sigmas=sigmas), is_unet=True)
    shapes = {key: list(weight.shape) for key, weight in module.named_parameters()}
    assert shapes == {k: v for k, v in json.loads(case["meta"])["shapes"].items() if k != "sigmas"}
    x, labels = case["x"], case["labels"]
    assert error(expected := module(x, labels), case["score"]) < 1e-4
    for backend in ("cpu", "torch"):
        found = ncsn_fast.accelerate(module, backend=backend)(x, labels)
        assert error(found, case["score"]) < 1e-4
        assert found.dtype == expected.dtype  # float64 for the discrete network
    assert not {"group_norm", "softmax"} & unfused_flops(last_plan(module)).keys()


class Extension(torch.autograd.Function):
    """Like the compiled `upfirdn2d` of every GPU, it works on raw memory."""

    @staticmethod
    def forward(ctx, x, kernel, up, down, pad):
        spread = np.zeros((*x.shape[:2], x.shape[2] * up, x.shape[3] * up), np.float32)
        spread[..., ::up, ::up] = x.cpu().numpy()
        padded, taps = np.pad(spread, [(0, 0), (0, 0), pad, pad]), kernel.cpu().numpy()
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps.shape, (2, 3))
        result = (windows[:, :, ::down, ::down] * taps[::-1, ::-1]).sum((4, 5))
        return torch.from_numpy(result).to(x.device)


def test_an_upfirdn2d_that_cannot_be_recorded(monkeypatch):
    def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)):
        return Extension.apply(input, kernel, up, down, pad)

    monkeypatch.setattr(ncsnpp_style, "upfirdn2d", upfirdn2d)
    module, given = small_ncsnpp(), arguments()
    assert error(ncsn_fast.accelerate(module)(*given), module(*given)) < TOLERANCE
    assert (
        len(last_plan(module).convs)
        == sum(isinstance(layer, nn.Conv2d | ncsnpp_style.Mix) for layer in module.modules()) - 1
    )  # the one of stride 2
    assert ncsnpp_style.upfirdn2d is upfirdn2d


def test_another_function_of_that_name_is_not_taken_for_it(monkeypatch):
    def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0), real=ncsnpp_style.upfirdn2d):
        return real(input.clamp(min=0), kernel, up, down, pad)

    for fork in (
        upfirdn2d,
        lambda input, kernel, up, down, pad: upfirdn2d(input, kernel, up, down, pad),
    ):
        monkeypatch.setattr(ncsnpp_style, "upfirdn2d", fork)
        module, given = small_ncsnpp(), arguments()
        assert error(ncsn_fast.accelerate(module)(*given), module(*given)) < TOLERANCE


def test_complex_spectrograms_of_any_length():
    module = with_synthetic_weights(Speech(16, (1, 2), 1, 1), is_unet=True).to(DEVICE)
    score = ncsn_fast.accelerate(module)
    for frames in (6, 20):
        x, t = torch.randn(1, 2, 8, frames, dtype=torch.complex64).to(DEVICE), arguments()[1][1:]
        found, expected = score(x, t), module(x, t)
        assert (found.shape, found.dtype) == ((1, 1, 8, frames), torch.complex64)
        assert error(torch.view_as_real(found), torch.view_as_real(expected)) < TOLERANCE


class Conditioned(NCSNpp):
    """Takes a second image and a class, and returns a pair."""

    def __init__(self, *layout):
        super().__init__(*layout)
        self.classes = nn.Embedding(5, 1)

    def forward(self, x, time_cond, *, condition, label=None):
        shift = 0 if label is None else self.classes(label)[:, :, None, None]
        output = super().forward(torch.cat([x, condition + shift], dim=1), time_cond)
        return output[:, :1], {"variance": output[:, 1:].exp(), "name": "pair"}


def test_conditions_class_labels_and_a_pair():
    module, (x, sigma) = small_ncsnpp(Conditioned, 2), arguments()
    score = ncsn_fast.accelerate(module)
    for label in (None, torch.tensor([4, 1], device=DEVICE)):
        options = {"time_cond": sigma + 1, "condition": x.flip(3), "label": label}
        (mean, rest), (expected, expected_rest) = score(x, **options), module(x, **options)
        assert error(mean, expected) < TOLERANCE
        assert error(rest["variance"], expected_rest["variance"]) < TOLERANCE
        assert rest["name"] == "pair"


def test_gradients():
    module, (x, sigma) = small_ncsnpp(), arguments()
    wrt = x.requires_grad_(), module.all_modules[4].Dense_0.weight
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = (
            torch.autograd.grad(score(x, sigma).square().sum(), wrt)
            for score in (ncsn_fast.accelerate(module), module)
        )
    assert all(error(a[None], b[None]) < 1e-3 for a, b in zip(found, expected, strict=True))


def test_sample_compiles_any_module():
    sigmas = torch.tensor([2.0, 0.5, 0.1], dtype=torch.float64)
    module = with_synthetic_weights(NCSNpp(1, 16, (1, 2), 1, 1, sigmas=sigmas), True).to(DEVICE)
    options = {"shape": (1, 8, 8), "steps_per_level": 2, "step_size": 1e-4, "seed": 0}
    found = ncsn_fast.sample(module, 3, **options)
    assert known_module(module).compiled
    expected = ncsn_fast.sample(module.__call__, 3, sigmas=module.sigmas, **options)
    assert error(found, expected) < TOLERANCE


@pytest.mark.parametrize("count", [1, 2, 3])
def test_threads_share_its_layers(count, threads):
    module = with_synthetic_weights(NCSNpp(3, 64, (1, 2), 1, 1, True), is_unet=True)
    score, (x, sigma) = ncsn_fast.accelerate(module, backend="cpu"), arguments(3, (20, 36))
    x, sigma = x.cpu().repeat(2, 1, 1, 1)[:count], sigma.cpu().repeat(2)[:count]
    assert error(alone := score(x, sigma), module(x, sigma)) < 1e-4
    for workers in (2, 5):
        threads(workers)
        assert error(score(x, sigma), alone) < 1e-5  # PyTorch's own products may differ
