"""`accelerate` and the official loop, on modules that share no code with ours."""

import argparse
import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ncsn_fast
from ncsn_fast.backends.choice import default_precision
from ncsn_fast.models.equivalence import read_architecture
from ncsn_fast.models.score_graph import score_plan
from ncsn_fast.runtime import pool
from ncsn_fast.runtime.registry import compiled_forms
from testbed import official_style
from testbed.accuracy import error
from testbed.official_style import Network, copy_of
from tests.goldens import CHAINS, DATA, arrays, golden
from tests.helpers import GPU_OR_CPU as DEVICE
from tests.helpers import tiny

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 5e-3
LABELS = torch.tensor([0, 2], device=DEVICE)


def official(kind=Network, **traits):
    return copy_of(tiny(**traits), kind).to(DEVICE)


def images(*shape):
    return torch.rand(shape or (2, 1, 10, 12), device=DEVICE)


def agrees(score, module, x=None, labels=LABELS):
    x = images() if x is None else x
    with torch.no_grad():
        return error(score(x, labels), module(x, labels)) < TOLERANCE


class Undivided(Network):
    forward = Network.undivided


def circular(module, chosen):
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d) and chosen(name):
            layer.padding_mode = "circular"
    return module


def flagged(module, name):
    setattr(module, name, True)
    return module


def without_sigmas(module):
    del module.sigmas
    return module


ENDS = ("begin_conv", "end_conv")
FORKS = {
    "ncsnv2": official,
    "ncsn": lambda: official(conditional=True),
    "lidar": lambda: circular(official(width=32), lambda name: not name.endswith((".conv", *ENDS))),
    "ising": lambda: circular(official(), ENDS.__contains__),
    "undivided": lambda: official(Undivided),
    "no sigmas": lambda: without_sigmas(official()),
    "logit": lambda: flagged(official(), "logit_transform"),
    "rescaled": lambda: flagged(official(), "rescaled"),
    "relu": lambda: official(activation="relu"),
    "lrelu": lambda: official(activation="lrelu"),
    "swish as a function": lambda: Network(
        1, 4, sigmas=torch.ones(3), act=lambda x: x * x.sigmoid()
    ).to(DEVICE),
    "data parallel": lambda: nn.DataParallel(official(), [0]),
}


@pytest.mark.parametrize("fork", FORKS)
def test_what_forks_change_is_read_from_the_module(fork):
    module = FORKS[fork]()
    assert agrees(ncsn_fast.accelerate(module), module)


def test_distributed_data_parallel():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(official())
        score = ncsn_fast.accelerate(wrapped)
        assert score.module is wrapped.module
        assert agrees(score, wrapped.module)
    finally:
        dist.destroy_process_group()


OTHER_FUNCTIONS = {
    "a sigmoid": lambda m: m.register_forward_hook(lambda _, __, y: y.sigmoid()),
    "a scaled output": lambda m: m.register_forward_hook(lambda _, __, y: 2 * y),
    "another pool": lambda m: setattr(m.refine2, "pool", nn.functional.avg_pool2d),
    "a clamp": lambda m: m.register_forward_pre_hook(lambda _, a: (a[0].clamp(0, 0.9), a[1])),
    "GELU": lambda m: setattr(m, "act", nn.GELU()),
    "GroupNorm as the activation": lambda m: setattr(m, "act", nn.GroupNorm(1, 4).to(DEVICE)),
    "reflected padding": lambda m: setattr(m.end_conv, "padding_mode", "reflect"),
}


@pytest.mark.parametrize("change", OTHER_FUNCTIONS)
@pytest.mark.slow
def test_another_function_is_computed_but_not_saved_as_ours(change, tmp_path):
    module = official()
    OTHER_FUNCTIONS[change](module)
    assert agrees(ncsn_fast.accelerate(module), module)
    assert not agrees(official(), module)
    options = {"shape": (1, 8, 8), "steps_per_level": 1, "step_size": 1e-5, "seed": 0}
    options |= {"sigmas": module.sigmas, "clamp": False, "denoise": False}
    found, expected = (ncsn_fast.sample(score, 2, **options) for score in (module, module.__call__))
    assert error(found, expected) < TOLERANCE
    with pytest.raises(ValueError, match=r"computes something else|unexpected: act"):
        ncsn_fast.save(module, tmp_path / "model.safetensors")


def scaled_by_sigma(module, arguments):
    x, labels = arguments
    return x / module.sigmas[labels].view(-1, 1, 1, 1), labels


@pytest.mark.parametrize(
    "change", [OTHER_FUNCTIONS["a sigmoid"], lambda m: m.register_forward_pre_hook(scaled_by_sigma)]
)
def test_a_fork_that_reads_its_own_sigmas_takes_no_others(change):
    change(module := official())
    with pytest.raises(ValueError, match="assign to them"):
        ncsn_fast.sample(module, 1, shape=(8, 8), steps_per_level=1, step_size=1e-5, sigmas=[3, 1])


def test_weights_that_are_not_finite_are_named():
    module = official()
    module.end_conv.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"NaN or infinity, in end_conv\.bias"):
        ncsn_fast.accelerate(module)(images(), LABELS)


def test_later_changes_to_the_module_are_followed():
    module = official(width=16)  # at width 4 these changes magnify fp16's rounding tenfold
    score = ncsn_fast.accelerate(module)
    assert agrees(score, flagged(module, "rescaled"))
    assert agrees(score, circular(module, ENDS.__contains__))
    module.end_conv = nn.Conv2d(16, 1, 3, padding=1).to(DEVICE)
    assert agrees(score, module)
    module.end_conv.weight.data[0, 3] = 0
    assert agrees(score, module)


def test_sample_reads_a_live_modules_config():
    ours, module = tiny(), official()
    sampling = argparse.Namespace(n_steps_each=2, step_lr=2e-5, denoise=True)
    module.config = argparse.Namespace(data=argparse.Namespace(image_size=8), sampling=sampling)
    expected = ncsn_fast.sample(ours, 2, seed=0)
    for model in (module, nn.DataParallel(module), ncsn_fast.accelerate(module)):
        assert torch.equal(ncsn_fast.sample(model, 2, seed=0), expected)


@torch.no_grad()
def test_any_input_and_a_new_result_each_time():
    module = official(conditional=True)
    score, x = ncsn_fast.accelerate(module), images(3, 14, 9, 1).permute(0, 3, 2, 1)[..., ::2]
    expected = module(x, torch.full((3,), 2, device=DEVICE))
    results = [
        score(x, labels)
        for labels in (2, torch.tensor(2), torch.tensor([2], dtype=torch.int32), [2, 2, 2])
    ]
    results.append(score(x.double(), 2))
    with torch.autocast(DEVICE.type):
        results.append(score(x, 2))
    score(x + 1, 0)
    for result in results:
        assert result.is_contiguous()
        assert result.dtype == torch.float32
        assert error(result, expected) < TOLERANCE
    assert len({result.data_ptr() for result in results}) == len(results)
    with pytest.warns(UserWarning, match="degrees of freedom"):  # as the module itself does
        assert score(x[:0], 0).shape == (0, 1, 9, 7)
    assert agrees(copy.deepcopy(score), module)


def test_inference_mode_first_and_then_not():
    with torch.inference_mode():
        module = official()
        score = ncsn_fast.accelerate(module)
        assert agrees(score, module)
    assert agrees(score, module)


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((2, 1, 8, 8), 3, r"0\.\.2"),
        ((2, 1, 8, 8), [0, -1], r"0\.\.2"),
        ((2, 1, 8, 8), [0, 1, 2], "3 labels for 2"),
        ((2, 1, 8, 8), [0.5, 1.0], "integer"),
        ((2, 3, 8, 8), 0, "1-channel"),
        ((2, 1, 1, 8), 0, "too small"),
        ((1, 8, 8), 0, r"\[N, C, H, W\]"),
    ],
)
def test_bad_calls(shape, labels, message):
    with pytest.raises(ValueError, match=message):
        ncsn_fast.accelerate(official())(images(*shape), labels)


def test_sigmas_can_be_assigned():
    module = official()
    score = ncsn_fast.accelerate(module)
    score.sigmas = torch.tensor([9.0, 5.0, 4.0, 0.5], dtype=torch.float64)
    assert module.sigmas.tolist() == score.sigmas.tolist() == [9, 5, 4, 0.5]
    assert agrees(score, module, labels=LABELS + 1)


def test_flags_and_weights_set_on_the_score_reach_the_module():
    module, other = official(), official(top=5.0)
    score = ncsn_fast.accelerate(module)
    score.rescaled = other.rescaled = True
    score.load_state_dict(other.state_dict())
    assert agrees(score, other)
    score.load_state_dict(score.state_dict())
    assert score.rescaled


def test_torch_func():
    module, x = official(), images()
    found, expected = (
        torch.func.jvp(lambda x, score=score: score(x, LABELS), (x,), (x,))[1]
        for score in (ncsn_fast.accelerate(module), module)
    )
    assert error(found, expected) < TOLERANCE


@pytest.mark.slow
def test_the_cache_is_bounded():
    module = official()
    score = ncsn_fast.accelerate(module)
    for side in range(4, 4 + 2 * pool.MAX_IDLE):
        assert agrees(score, module, images(2, 1, side, 8))
    (compiled,) = compiled_forms(module)
    assert len(compiled.pool.idle) == pool.MAX_IDLE


def test_two_threads():
    module = official()
    score, inputs = ncsn_fast.accelerate(module), [images(2, 1, 8 + k % 3, 8) for k in range(40)]
    with ThreadPoolExecutor(2) as workers:
        results = list(workers.map(torch.no_grad()(lambda x: score(x, LABELS)), inputs))
    assert all(
        error(y, module(x, LABELS)) < TOLERANCE for x, y in zip(inputs, results, strict=True)
    )


def test_new_weights_are_used_at_once():
    module = official()
    score, first = ncsn_fast.accelerate(module), copy.deepcopy(module.state_dict())
    assert agrees(score, module)
    score(images(), LABELS).square().mean().backward()
    torch.optim.Adam(module.parameters(), 0.005).step()
    assert agrees(score, module)
    module.load_state_dict(first)
    assert agrees(score, module)
    for weight in module.parameters():
        weight.data.copy_(weight.data * 1.1)
    assert agrees(score, module)
    module.begin_conv.weight.data = module.begin_conv.weight.data.flip(0)
    assert agrees(score, module)
    module.load_state_dict(first, assign=True)
    score(images(), LABELS).sum().backward()
    assert agrees(score, module)
    assert module.end_conv.weight.grad is not None


@pytest.mark.parametrize("conditional", [False, True])
def test_gradients(conditional):
    module, x = official(conditional=conditional), images().requires_grad_()
    wrt = [x, module.begin_conv.weight, module.refine2.crp.convs[0].weight]

    def derivatives(score):
        y = score(x + 0.001 * score(x, LABELS), LABELS)  # the inner call feeds the outer one
        first = torch.autograd.grad(y.square().sum(), wrt, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), wrt)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = derivatives(ncsn_fast.accelerate(module)), derivatives(module)
    for a, b in zip(found, expected, strict=True):
        assert error(a[None], b[None]) < 1e-3


@pytest.mark.parametrize("name", CHAINS)
def test_the_official_loop_reproduces_its_chain(name, monkeypatch):
    module, chain = copy_of(golden(name)[0]), arrays(DATA / "chains" / f"{name}.npz")
    sigmas = golden(name)[1]["sigmas"]
    arguments = chain["x0"], module, sigmas.numpy(), chain["steps_per_level"], chain["step_size"]
    torch.manual_seed(0)
    states = ncsn_fast.anneal_Langevin_dynamics(*arguments)
    assert len(states) == len(chain["noise"]) + 1
    assert error(states[-2], chain["last_state"]) < 1e-5
    assert error(states[-1], chain["denoised"]) < 1e-5
    torch.manual_seed(0)
    (last,) = ncsn_fast.anneal_Langevin_dynamics(*arguments, final_only=True, denoise=False)
    assert torch.equal(last, states[-2])
    assert compiled_forms(module)[0].pool.idle


def test_the_official_signature_on_any_function(capsys):
    parameters = inspect.signature(ncsn_fast.anneal_Langevin_dynamics).parameters
    assert [(name, p.default) for name, p in parameters.items()][3:] == [
        ("n_steps_each", 200),
        ("step_lr", 8e-6),
        ("final_only", False),
        ("verbose", False),
        ("denoise", True),
    ]
    ncsn_fast.anneal_Langevin_dynamics(
        images(), lambda x, _: -x, torch.tensor([1, 0.5]), 2, verbose=True
    )
    assert capsys.readouterr().out.count("level") == 4
    with pytest.raises(FloatingPointError, match="level 1"):
        ncsn_fast.anneal_Langevin_dynamics(images(), lambda x, y: x / (1 - y[0]), [1, 0.5], 1)


def test_switching_tf32_off_asks_for_fp32():
    gpu = torch.device("cuda")
    assert (default_precision(gpu), default_precision(torch.device("cpu"))) == ("fp16", "fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert default_precision(gpu) == "fp32"


@torch.no_grad()
def test_inside_torch_compile():
    module, graphs = official(), []
    score = ncsn_fast.accelerate(module)
    compiled = torch.compile(
        lambda x, y: score(x, y) * 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert agrees(compiled, module)
    assert sum(len(graph.graph.nodes) for graph in graphs) < 10


@torch.no_grad()
def test_a_fork_that_rounds_odd_sizes_up():
    model = tiny()
    for layer in model.modules():
        if isinstance(layer, nn.AvgPool2d):
            layer.ceil_mode = True
    assert agrees(ncsn_fast.accelerate(model.to(DEVICE)), model, images(2, 1, 8, 9))


@pytest.mark.parametrize("conditional", [False, True])
@torch.no_grad()
@pytest.mark.slow
def test_the_official_spellings_are_fused_and_round_odd_sizes_down(conditional, monkeypatch):
    def four_quarters(self, x):
        y = self.conv(x)
        return sum(y[:, :, i::2, j::2] for j in (0, 1) for i in (0, 1)) / 4.0

    def flat_statistics(self, x, labels):
        means = torch.mean(x, dim=(2, 3))
        centre, spread = means.mean(-1, keepdim=True), torch.var(means, dim=-1, keepdim=True)
        means = (means - centre) / torch.sqrt(spread + 1e-5)
        vectors = (
            self.embed(labels).chunk(3, -1) if conditional else (self.gamma, self.alpha, self.beta)
        )
        gamma, alpha, beta = (vector.view(-1, x.shape[1], 1, 1) for vector in vectors)
        h = torch.zeros(x.shape, device=x.device)
        h += self.instance_norm(x)
        h += means[..., None, None] * alpha
        return gamma * h + beta

    module, odd = official(conditional=conditional), images(2, 1, 8, 9)
    expected = module(odd, LABELS)
    monkeypatch.setattr(official_style.Halving, "forward", four_quarters)
    monkeypatch.setattr(official_style.Norm, "forward", flat_statistics)
    score = ncsn_fast.accelerate(module)
    assert agrees(score, module)
    assert len(score_plan(module, (2, 1, 10, 12)).stages) == 1
    assert read_architecture(module) == read_architecture(tiny(conditional=conditional))
    with pytest.raises(RuntimeError, match="size"):
        module(odd, LABELS)
    assert error(score(odd, LABELS), expected) < TOLERANCE
