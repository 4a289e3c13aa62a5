import gc
import os
import shlex
import sys
from dataclasses import replace

# Workers share the cores, so threads must not spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The Hub's client raises OverflowError for a timeout of over 24 days, which some people set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86400))

import pytest
import torch

import ncsn_fast
from ncsn_fast.cli.main import main

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder as builder

    # Its overflow checks take 40% of the time, and outside debug mode their results are dropped.
    builder.options = replace(builder.options, sanitize_overflow=False)


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run on two pretend GPUs")


def pytest_configure(config):
    if config.getoption("--stand-in"):
        from tests.stand_in.install import install

        modes = install()
        modes.__enter__()
        config.add_cleanup(lambda: modes.__exit__(None, None, None))


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch, Triton and diffusers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or --stand-in")


@pytest.fixture(autouse=True, scope="session")
def _own_tuning_cache(tmp_path_factory):
    """Choices timed beside other tests, or made up, must not reach the user's cache."""
    from ncsn_fast.backends.gpu import tuning

    folder = tmp_path_factory.mktemp("tuning")
    tuning.cache_folder = lambda: folder


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.safetensors, and returns what it printed."""
    from tests.helpers import tiny

    monkeypatch.chdir(tmp_path)
    ncsn_fast.save(tiny(channels=3), "model.safetensors")

    def call(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["ncsn-fast", *shlex.split(line)])
        if not fails:
            main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stopped:
            main()
        (message,) = capsys.readouterr().err.splitlines()
        assert stopped.value.code != 0
        return message

    return call
