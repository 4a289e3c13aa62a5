import copy
import multiprocessing
import shutil
import sys

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends.cpu import CpuBackend
from ncsn_fast.models.score_graph import score_plan
from ncsn_kernels import _cpu
from testbed.accuracy import error
from tests.goldens import REFERENCES, reference
from tests.helpers import ROOT, quick_then_slow, random_case, run, tiny


@pytest.fixture(params=_cpu.instruction_sets(), ids=lambda isa: isa.name)
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(CpuBackend, "isa", request.param)


@pytest.mark.parametrize("name", REFERENCES)
@torch.no_grad()
def test_goldens(name, monkeypatch):
    model, case = reference(name)
    for isa in _cpu.instruction_sets():
        monkeypatch.setattr(CpuBackend, "isa", isa)
        score = ncsn_fast.accelerate(copy.deepcopy(model), backend="cpu")
        assert error(score(case["x"], case["labels"]), case["score"]) < 1e-4, isa.name


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("seed", quick_then_slow(range(10), 2))
@torch.no_grad()
def test_any_network_on_any_number_of_threads(seed, threads):
    model, x, labels = random_case(seed)
    score = ncsn_fast.accelerate(model, backend="cpu")
    alone = score(x, labels)
    assert error(alone, model(x, labels)) < 1e-4
    for count in (2, 3):
        threads(count)
        assert torch.equal(score(x, labels), alone)
        assert torch.equal(score(x[-1:], labels[-1:]), alone[-1:])


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(
    ("batch", "width", "side"), [(1, 80, 18), (1, 24, 28), (3, 72, 20), (37, 20, 9)]
)
@torch.no_grad()
@pytest.mark.slow
def test_threads_share_layers_or_take_groups(batch, width, side, threads):
    model, x = tiny(width=width, conditional=True), torch.rand(batch, 1, side, side)
    score, expected = ncsn_fast.accelerate(model, backend="cpu"), model(x, 1)
    alone = score(x, 1)
    assert error(alone, expected) < 1e-4
    for count in (2, 5):
        threads(count)
        assert torch.equal(score(x, 1), alone)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("method", ["langevin", "fast"])
def test_any_chain_is_the_torch_back_ends(method, threads):
    threads(2)
    model, images = tiny(channels=3), torch.rand(3, 3, 33, 29)
    options = {"seed": 2**63 + 5, "first": 2**33, "method": method, "clamp": False, "device": "cpu"}
    mask = torch.rand(33, 29) < 0.3
    ours, plain = (
        ncsn_fast.inpaint(model, images, mask, backend=name, **options) for name in ("cpu", "torch")
    )
    assert error(ours, plain) < 1e-4


def test_a_forked_child_does_not_hang(threads):
    threads(2)
    program = CpuBackend(torch.device("cpu"), "fp32").program(score_plan(tiny(), (4, 1, 8, 8)), 4)
    program.run()
    child = multiprocessing.get_context("fork").Process(target=program.run, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_under_address_sanitizer(tmp_path):
    shutil.copytree(
        ROOT / "kernels/ncsn_kernels",
        tmp_path / "ncsn_kernels",
        ignore=shutil.ignore_patterns("*.so"),
    )
    flags = {
        "CXXFLAGS": "-O1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all",
    }
    run(
        sys.executable,
        "setup.py",
        "build_ext",
        "-b",
        tmp_path,
        "-t",
        tmp_path / "objects",
        env=flags,
    )
    libraries = [
        run("c++", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
    }
    backward = (
        "tests/compiler/test_random_networks.py::test_any_networks_gradients_are_as_in_float64"
    )
    chosen = [
        __file__,
        "tests/compiler/test_gradients.py",
        *(f"{backward}[{seed}]" for seed in range(12)),
    ]
    script = (
        "import sys, pytest; from ncsn_kernels import _cpu;"
        f"assert _cpu.__file__.startswith({str(tmp_path)!r});"
        f"sys.exit(pytest.main([*{chosen!r}, '-qxs', '-k', 'any_ or take_groups or kinks']))"
    )
    assert "passed" in run(sys.executable, "-c", script, env=sanitized).stdout
