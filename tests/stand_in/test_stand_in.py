"""Runs other tests on the stand-in device, which needs a process of its own."""

import sys

import pytest
import torch

from tests.helpers import exhaustive_but, run

IN_CI = ["gpu_scenarios", "on_a_gpu", "gradients", "accelerate", "gpu_check", "noise"]
OTHERS = [
    "schedules",
    "changes",
    "editing",
    "fp8",
    "fp16_range",
    "unets",
    "diffusers",
    "python_code",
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
    assert passes_on_the_stand_in(f"tests/test_{name}.py", *chosen)
