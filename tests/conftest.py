import os
from dataclasses import replace

# Workers share the cores, so threads must not spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder as builder

    # Its overflow checks take 40% of the time, and outside debug mode their results are dropped.
    builder.options = replace(builder.options, sanitize_overflow=False)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also interpret the full-size networks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("slow") and not (HAS_GPU or item.config.getoption("--slow")):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
