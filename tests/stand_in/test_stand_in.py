"""Runs other tests on the stand-in device, which needs a process of its own."""

import sys

import pytest
import torch

from tests.helpers import exhaustive_but, run

IN_CI = [
    *("backends/gpu/test_gpu_scenarios", "backends/gpu/test_on_a_gpu", "backends/test_noise"),
    *("compiler/test_gradients", "runtime/test_accelerate", "bench/test_gpu_check"),
]
OTHERS = [
    *("sampling/test_schedules", "sampling/test_editing", "backends/test_fp8"),
    *(f"runtime/test_{name}" for name in ("changes", "fp16_range", "unets", "diffusers")),
    *(f"recording/test_{name}" for name in ("python_code", "python_state", "side_effects")),
]

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU itself")


def passes_on_the_stand_in(*arguments):
    report = run(sys.executable, "-m", "pytest", "--stand-in", "-q", *arguments).stdout
    return "passed" in report and "skipped" not in report


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(IN_CI, IN_CI + OTHERS))
def test_what_the_gpu_check_will_run(name):
    too_large = "full_chunk or large_inputs"
    chosen = "-k", f"not ({too_large} or on_a_cpu)", "-m", "not slow"
    assert passes_on_the_stand_in(f"tests/{name}.py", *chosen)
