"""What users do on a GPU, end to end. These also run on the stand-in device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import ncsn_fast
from ncsn_fast import FallbackWarning, progress
from ncsn_fast.backends import choice
from ncsn_fast.backends.gpu import backend, binding, driver, trial, tuning
from ncsn_fast.backends.gpu.candidates import CUDNN
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.backends.program import run_all
from ncsn_fast.processes import find_place
from ncsn_fast.training import reports
from testbed.accuracy import error
from tests.backends.gpu.faults import FAULTS, plant
from tests.helpers import needs_hopper, tiny
from tests.stand_in.streams import Cards

pytestmark = pytest.mark.gpu

draw = partial(ncsn_fast.sample, seed=0, clamp=False, steps_per_level=1)
on_torch = partial(draw, backend="torch")


def test_a_thousand_images_on_the_tuned_path(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(progress, "SETUP_DELAY", 0)
    model = partial(tiny, levels=2, conditional=True)
    with mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as replays:
        images = draw(model(), n=1000, progress=True)
    assert error(images, draw(model(), n=1000, device="cpu")) < 5e-3
    assert replays.call_count > 100
    assert "timing kernels" in capsys.readouterr().err

    tuning._winners.clear()  # as in a new process
    with mock.patch.object(tuning, "measure", side_effect=AssertionError):
        assert torch.equal(draw(model(), n=1000, progress=False), images)
    assert capsys.readouterr().err == ""


@needs_hopper
def test_the_cuda_back_end(monkeypatch):
    on_cuda, expected = partial(draw, n=2, backend="cuda"), on_torch(tiny(), 2)
    assert error(on_cuda(tiny()), expected) < 5e-3
    with pytest.raises(ValueError, match="in fp16 or fp8"):
        on_cuda(tiny(), precision="fp32")
    plant(monkeypatch, "pool")
    with pytest.raises(RuntimeError, match=r"'cuda' back end failed.*% off"):
        on_cuda(tiny())
    monkeypatch.setattr(choice, "nvrtc_obstacle", lambda: "NVRTC is missing")
    with pytest.raises(ValueError, match="'cuda' cannot run: NVRTC is missing"):
        on_cuda(tiny())


def test_a_faulty_kernel_never_gives_an_image(monkeypatch):
    expected = on_torch(tiny(), 2)
    draw(tiny(), 2)  # the tuning cache now vouches for every layer
    for fault in FAULTS:
        with monkeypatch.context() as patch:
            model, words = tiny(), plant(patch, fault)
            with pytest.warns(FallbackWarning, match=words) as warned:
                first, second = draw(model, 2), draw(model, 3)
            assert len(warned) == 1
            assert torch.equal(first, expected)
            assert error(second[:2], expected) < 5e-3

    constant = mock.patch.object(backend, "hash_blocks", lambda *arguments: arguments[-1].zero_())
    with constant, pytest.warns(FallbackWarning, match="hash"):
        assert torch.equal(draw(tiny().cuda(), 2), expected)

    words = plant(monkeypatch, "langevin")
    options = {"sigmas": torch.tensor([2, 0.5]).cuda(), "shape": [5], "step_size": 0.1}
    with pytest.warns(FallbackWarning, match=words):
        found = draw(lambda x, _: -x, 3, **options)
    assert torch.equal(found, on_torch(lambda x, _: -x, 3, **options))

    words = plant(monkeypatch, "pool")
    model, x = tiny(), torch.rand(2, 1, 8, 8)
    with pytest.warns(FallbackWarning, match=words):
        assert error(ncsn_fast.accelerate(model)(x.cuda(), 0), model(x, 0)) < 5e-3
    with pytest.raises(RuntimeError, match=words):
        draw(model, 2, backend="triton")


def test_a_candidate_that_fails_is_left_out(monkeypatch, tmp_path):
    def seconds(self, candidate, time=Trial.seconds):
        if candidate == CUDNN:
            raise RuntimeError("first line\nlast line")
        return time(self, candidate)

    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(trial, "run_all", lambda launches: None)  # so every output stays NaN
        with pytest.warns(FallbackWarning, match="no kernel is right"):
            expected = draw(tiny(), 2)
        patch.setattr(trial, "run_all", run_all)
        patch.setattr(torch, "equal", lambda first, again: False)  # as a race would
        with pytest.warns(FallbackWarning, match="no kernel is right"):
            draw(tiny(), 2)
    monkeypatch.setattr(Trial, "seconds", seconds)
    with pytest.warns(UserWarning, match="cudnn.*first line\nlast line"):
        assert error(draw(tiny(), 2), expected) < 5e-3


def test_a_fault_that_kills_the_context(monkeypatch, request):
    if not request.config.getoption("--stand-in"):
        pytest.skip("a real one would end the test run")
    model = tiny()
    score, x = ncsn_fast.accelerate(model), torch.rand(2, 1, 8, 8).cuda()
    score(x, 0)
    advice = "new process, and pass backend='torch'.*illegal memory access"

    def crash(*arguments):
        monkeypatch.setattr(Cards, "lost", True)

    with (
        mock.patch.object(driver, "launch_graph", crash),
        pytest.raises(RuntimeError, match=advice),
    ):
        score(x, 0)  # long after the self-test
    Cards.lost = False
    monkeypatch.setattr(binding, "resize", crash)
    with pytest.raises(RuntimeError, match=advice):
        draw(tiny(), 2)


def test_other_threads_use_the_gpu_during_a_capture(monkeypatch):
    expected, begin, sums = draw(tiny(), 2), driver.begin_capture, []

    def draw_on_every_pooled_stream():
        for _ in range(32):
            with torch.cuda.stream(torch.cuda.Stream()):
                sums.append(torch.randn(4, device="cuda").mul_(0).add_(1).sum().item())

    def synchronize():
        with suppress(RuntimeError):  # CUDA refuses it while any stream is capturing
            torch.cuda.synchronize()

    def disturb_captures(disturbances):
        def begin_and_wait(stream):
            begin(stream)
            with ThreadPoolExecutor(1) as other:
                other.submit(next(disturbances, threading.get_ident)).result()

        monkeypatch.setattr(driver, "begin_capture", begin_and_wait)

    disturb_captures(iter([synchronize, synchronize, draw_on_every_pooled_stream]))
    assert torch.equal(draw(tiny(), 2), expected)
    assert sums == [4] * 32
    disturb_captures(iter([synchronize] * 100))
    with pytest.warns(FallbackWarning, match="CUDA error 901"):
        assert error(draw(tiny(), 2), expected) < 5e-3


def test_inside_the_users_own_graph():
    model, x, labels = tiny().cuda(), torch.rand(2, 1, 8, 8).cuda(), torch.tensor([0, 1]).cuda()
    score, graph = torch.no_grad()(ncsn_fast.accelerate(model)), torch.cuda.CUDAGraph()
    changed = torch.no_grad()(ncsn_fast.accelerate(other := tiny().cuda()))
    changed(x, 0)
    other.rescaled = True
    on_the_cpu = torch.no_grad()(ncsn_fast.accelerate(tiny()))
    score(x, labels)
    with torch.cuda.graph(graph):
        y = score(x, labels) + score(x, 2)
        with pytest.raises(RuntimeError, match="once with this shape"):
            score(x[:1], 0)
        with pytest.raises(RuntimeError, match="move the module"):
            on_the_cpu(x, 0)
        with pytest.raises(RuntimeError, match="module has changed"):
            changed(x, 0)
    with mock.patch("ncsn_fast.runtime.pool.MAX_IDLE", 0):  # evicts all that the graph does not pin
        score(x[:1], 0)
    x.uniform_()
    labels += 1
    model.end_conv.weight.data.neg_()
    graph.replay()
    assert error(y, model(x, labels) + model(x, 2)) < 5e-3
    model.end_conv.weight.data.neg_()  # back to the values that the last ordinary call saw
    assert error(score(x, 0), model(x, 0)) < 5e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel_on_two_cards(monkeypatch):
    model, x, labels = (
        tiny().cuda(),
        torch.rand(4, 1, 8, 8).cuda(),
        torch.tensor([0, 1, 2, 0]).cuda(),
    )
    parallel = nn.DataParallel(ncsn_fast.accelerate(model, precision="fp32"))
    wrt = x.requires_grad_(), model.begin_conv.weight
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            found, expected = parallel(x, labels), model(x, labels)
            assert error(found, expected) < 1e-4
            gradients = [torch.autograd.grad(y.square().sum(), wrt) for y in (found, expected)]
            assert all(error(a[None], b[None]) < 1e-3 for a, b in zip(*gradients, strict=True))
            with torch.no_grad():
                model.end_conv.weight.neg_()
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert find_place(None).device == torch.device("cuda:1")
    with pytest.raises(ValueError, match="cuda:99 is not present"):
        draw(model, 1, device="cuda:99")


def test_training_outlives_a_failing_report(monkeypatch, tmp_path):
    train = partial(
        ncsn_fast.train, torch.rand(8, 1, 8, 8), tmp_path, width=4, batch_size=2, sigmas=[1, 0.1]
    )
    plant(monkeypatch, "compiler")  # reports do not use our kernels
    train(steps=1)
    assert (tmp_path / "reports/samples_000001.png").exists()
    monkeypatch.setattr(reports, "sample", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    with pytest.warns(UserWarning, match="training goes on: .*full") as warned:
        train(steps=2, report_every=1)
    assert len(warned) == 2  # the resumed step's, and the last
    assert (tmp_path / "reports/held_out_000002.csv").exists()
