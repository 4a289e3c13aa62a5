"""The very next call sees a change to the module, however it was made."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import ncsn_fast
from ncsn_fast.backends.choice import choose
from ncsn_fast.backends.cpu import CpuBackend
from ncsn_fast.backends.hashing import BLOCK_WORDS, Hasher
from ncsn_fast.runtime import registry
from ncsn_fast.runtime.registry import compiled_forms
from ncsn_kernels import _cpu
from testbed.accuracy import error
from testbed.official_style import Network, copy_of
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 5e-3


def filters(model):
    return model.res3[0].conv1.weight


def fused_adam_step(model):
    filters(model).grad = torch.ones_like(filters(model))
    filters(model).grad[0] = 0  # so that the first values stay as they are
    torch.optim.Adam([filters(model)], 0.05, fused=True).step()


def add_lora(model):
    down, up = (torch.randn(shape).to(DEVICE) / 8 for shape in ((2, 8, 1, 1), (8, 2, 1, 1)))
    model.res1[0].conv1.register_forward_hook(
        lambda _, x, y: y + F.conv2d(F.conv2d(x[0], down), up)
    )


FOLLOWED = {
    "a negated filter": lambda m: filters(m).data[3].neg_(),
    "two filters swapped": lambda m: filters(m).data[3:5].copy_(filters(m).data[3:5].flip(0)),
    "mirrored kernels": lambda m: filters(m).data[1:].copy_(filters(m).data[1:].flip(-1)),
    "the same memory transposed": lambda m: setattr(filters(m), "data", filters(m).data.mT),
    "a fused Adam step": fused_adam_step,
    "a replaced parameter": lambda m: setattr(
        m.end_conv, "bias", nn.Parameter(m.end_conv.bias + 1)
    ),
    "a replaced layer": lambda m: setattr(m, "end_conv", nn.Conv2d(8, 1, 3, padding=1).to(DEVICE)),
    "a padding mode": lambda m: setattr(m.end_conv, "padding_mode", "circular"),
    "a buffer's values": lambda m: m.sigmas.mul_(2),
    "a flag": lambda m: setattr(m, "rescaled", True),
    "a hook": lambda m: m.res2[1].conv1.register_forward_hook(lambda _, __, y: y.abs()),
    "a LoRA hook": add_lora,
    "an activation's setting": lambda m: setattr(m.act, "alpha", 0.2),
    "a dilation": lambda m: vars(m.end_conv).update(dilation=(2, 2), padding=(2, 2)),
    "a layer's class": lambda m: setattr(m.act, "__class__", nn.Tanh),
    "a layer's forward": lambda m: setattr(m.act, "forward", torch.sin),
    "pruning": lambda m: prune.l1_unstructured(m.res3[0].conv1, "weight", 0.5),
    "a parametrization": lambda m: parametrize.register_parametrization(
        m.end_conv, "weight", nn.ReLU()
    ),
}


@pytest.fixture
def warm():
    """A model, its score after one call, and an input."""
    model, x = tiny(width=8).to(DEVICE), torch.rand(2, 1, 8, 8, device=DEVICE)
    score = ncsn_fast.accelerate(model)
    with torch.no_grad():
        score(x, 1)
        yield model, score, x


@pytest.mark.parametrize("change", FOLLOWED)
def test_it_is_followed(warm, change):
    model, score, x = warm
    before = model(x, 1)
    FOLLOWED[change](model)
    assert error(before, model(x, 1)) > 2 * TOLERANCE
    assert error(score(x, 1), model(x, 1)) < TOLERANCE


@pytest.mark.parametrize("change", ["two filters swapped", "pruning"])
def test_sample_follows_it_too(warm, change):
    model, other = warm[0], tiny(width=8).to(DEVICE)
    ncsn_fast.sample(model, 1, seed=0)
    FOLLOWED[change](model)
    filters(other).copy_(filters(model))
    found, expected = (ncsn_fast.sample(m, 1, seed=0) for m in (model, other))
    assert torch.equal(found, expected)


def test_a_change_of_mode_or_sigmas_packs_no_weights(warm, monkeypatch):
    model, score, x = warm
    monkeypatch.delattr(choose(DEVICE, None, None).backend_class, "pack")
    monkeypatch.setattr("ncsn_fast.runtime.compiled.build_and_test", lambda make, b, _: make(b))
    score.train().sigmas = [3.0, 2.0]
    assert model.training
    assert error(score(x, 1), model(x, 1)) < TOLERANCE


def test_frozen_skips_the_checks_from_its_first_call_on(warm):
    model, _, x = warm
    frozen = ncsn_fast.accelerate(model, frozen=True)
    FOLLOWED["a negated filter"](model)
    first = frozen(x, 1)
    assert error(first, model(x, 1)) < TOLERANCE
    FOLLOWED["mirrored kernels"](model)
    assert torch.equal(frozen(x, 1), first)
    assert error(copy.deepcopy(frozen)(x, 1), model(x, 1)) < TOLERANCE


@pytest.mark.parametrize("in_data_parallel", [False, True])
@torch.no_grad()
def test_the_switch_may_come_before_an_ema_helper(in_data_parallel):
    module, average = copy_of(tiny()).to(DEVICE), copy_of(tiny(top=3.0)).to(DEVICE)
    average.end_conv.weight.neg_()
    score, x = ncsn_fast.accelerate(module), torch.rand(2, 1, 8, 8, device=DEVICE)
    outer = nn.DataParallel(score, [0]) if in_data_parallel else score
    outer.load_state_dict(nn.DataParallel(copy_of(tiny(top=3.0))).state_dict())
    shadow = dict(average.named_parameters())
    for name, weight in score.named_parameters():  # as the official helper looks them up
        weight.data.copy_(shadow[name].data)
    labels = torch.tensor([0, 1], device=DEVICE)
    assert error(outer(x, y=labels), average(x, labels)) < TOLERANCE


def test_the_result_can_be_saved_trained_and_printed(tmp_path):
    score = ncsn_fast.accelerate(tiny())
    ncsn_fast.save(nn.DataParallel(score), tmp_path / "model.safetensors")
    assert torch.equal(ncsn_fast.load(tmp_path).end_conv.weight, score.end_conv.weight.cpu())
    options = {"steps": 1, "batch_size": 2, "report_every": 0, "device": "cpu"}
    tuned = ncsn_fast.train(torch.rand(4, 1, 8, 8), tmp_path / "run", init=score, **options)
    assert torch.equal(tuned.sigmas, score.sigmas.cpu())
    assert str(choose(DEVICE, None, None)) in str(score)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
@pytest.mark.parametrize("conditional", [False, True])
@torch.no_grad()
def test_our_model_in_half_precision(dtype, tolerance, conditional):
    model, x = tiny(width=8, conditional=conditional).to(dtype), torch.rand(2, 1, 8, 8).to(dtype)
    exact = copy.deepcopy(model).float()(x.float(), 1)
    assert error(model(x, 1), exact) < tolerance
    assert error(ncsn_fast.accelerate(model)(x, 1), exact) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_every_hash_kernel_agrees_with_torch(seed, monkeypatch, threads):
    pick = random.Random(seed)
    dtype = [torch.float32, torch.float16, torch.float64, torch.bfloat16][seed]
    sizes = [1, BLOCK_WORDS, *(pick.randint(1, 3 * BLOCK_WORDS) for _ in range(3))]
    tensors = [torch.randn(size + 1).to(dtype)[1:] for size in sizes]
    tensors.append(torch.randn(6, 5, 3, 3)[::2].permute(0, 2, 3, 1))
    expected = Hasher(tensors, None)()
    threads(2)
    for isa in _cpu.instruction_sets():
        monkeypatch.setattr(CpuBackend, "isa", isa)
        hashes = Hasher(tensors * 40, CpuBackend.hash_kernel())()
        assert torch.equal(hashes, expected.repeat(40))
    on_device = Hasher(
        [tensor.to(DEVICE) for tensor in tensors],
        choose(DEVICE, "triton", "fp16").backend_class.hash_kernel(),
    )
    assert torch.equal(on_device(), on_device.by_torch())


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_a_dropped_module_takes_its_programs_with_it(refers_to_itself):
    model = tiny()
    if refers_to_itself:
        model.logger = model.extra_repr
    ncsn_fast.sample(model, 1)
    programs = weakref.ref(compiled_forms(model)[0])
    assert compiled_forms(copy.copy(model)) == compiled_forms(copy.deepcopy(model)) == []
    assert b"runtime" not in pickle.dumps(model)
    del model
    if refers_to_itself:
        gc.collect()
    assert programs() is None


def test_the_result_has_attributes_of_its_own(warm, monkeypatch):
    model, score, x = warm
    for mode in (True, False):
        expected = score.train(mode)(x, 1)
    monkeypatch.delattr(registry, "record")
    score.step, forward = 1, score.forward
    score.forward = lambda x, y: 2 * forward(x, y)
    assert torch.equal(score.train()(x, 1), 2 * expected)
    assert not hasattr(model, "step")
    del score.step


def test_a_patched_base_class_is_seen(monkeypatch):
    module = copy_of(tiny(), type("Fork", (Network,), {}))
    score, x = ncsn_fast.accelerate(module), torch.rand(1, 1, 8, 8)
    score(x, 0)
    monkeypatch.setattr(Network, "forward", lambda self, x, labels: x)
    assert torch.equal(score(x, 0), x)


def test_a_parents_state_dict_loads_with_either_names():
    parent, other = (nn.Sequential(ncsn_fast.accelerate(tiny(top=top))) for top in (2.0, 5.0))
    released = {
        key.replace("0.", "0.module.", 1): value for key, value in other.state_dict().items()
    }
    parent.load_state_dict(released)
    assert parent[0].sigmas[0] == 5
