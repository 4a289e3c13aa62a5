"""Small random networks, and child processes."""

import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ncsn_fast.models.architecture import ACTIVATIONS, Architecture
from ncsn_fast.models.model import assemble, convolutions, skeleton
from ncsn_fast.models.settings import SamplingSettings, geometric_ladder
from tests.goldens import synthetic_weight

ROOT = Path(__file__).parents[1]
GPU_OR_CPU = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_hopper = pytest.mark.skipif(
    GPU_OR_CPU.type == "cuda" and torch.cuda.get_device_capability() != (9, 0),
    reason="the CUDA kernel needs a Hopper card",
)
COMMAND = [sys.executable, "-m", "ncsn_fast"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "-m",
    "ncsn_fast",
]


def quick_then_slow(values, quick):
    """As parameters of a test, with all but the first few marked as slow."""
    return [pytest.param(v, marks=[pytest.mark.slow] * (k >= quick)) for k, v in enumerate(values)]


def exhaustive_but(kept, values):
    """As parameters of a slow test, of which CI runs only those `kept`."""
    return [pytest.param(v, marks=[pytest.mark.exhaustive] * (v not in kept)) for v in values]


def tiny(channels=1, side=8, width=4, levels=3, conditional=False, top=2.0, **traits):
    """A network with synthetic weights and a chain of seven steps."""
    if conditional:
        traits |= {"norm_levels": levels, "divide_by_sigma": False}
    settings = SamplingSettings((channels, side, side), 2, 2e-5, True)
    return network(
        Architecture(channels, width, **traits), geometric_ladder(top, 0.01, levels), settings
    )


def network(architecture, sigmas, settings=None):
    blanks = skeleton(architecture).named_parameters()
    weights = {name: synthetic_weight(name, blank.shape) for name, blank in blanks}
    return assemble(architecture, weights, sigmas, settings)


def random_case(seed):
    """Any depth, width, size, activation and padding, with an input and labels."""
    pick = random.Random(seed)
    conditional = pick.random() < 0.5
    architecture = Architecture(
        channels=pick.choice([1, 2, 3, 5, 17]),
        width=pick.choice([2, 5, 8, 12, 24, 40]),
        depth=pick.choice(["base", "base", "deeper", "deepest"]),
        norm_levels=4 if conditional else None,
        norm_keeps_means=not conditional or pick.random() < 0.7,
        activation=pick.choice(ACTIVATIONS),
        input_transform=pick.choice([None, "logit"]),
        divide_by_sigma=not conditional,
    )
    if pick.random() < 0.4:
        chosen = [name for name in convolutions(skeleton(architecture)) if pick.random() < 0.7]
        architecture = replace(architecture, circular_convs=frozenset(chosen))
    least = 2 ** sum(stage.halve for stage in architecture.stages) * (
        4 if architecture.circular_convs else 2
    )
    shape = pick.randint(1, 5), architecture.channels, *(least + pick.randint(0, 35) for _ in "hw")
    generator = torch.Generator().manual_seed(seed)
    x, labels = (
        torch.rand(shape, generator=generator),
        torch.randint(4, shape[:1], generator=generator),
    )
    return network(architecture, geometric_ladder(3, 0.01, 4)), x, labels


def run(*arguments, check=True, cwd=ROOT, env=None, **options):
    arguments, environment = list(map(str, arguments)), environment_with(env)
    done = subprocess.run(
        arguments, capture_output=True, text=True, cwd=cwd, env=environment, **options
    )
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def environment_with(changes=None):
    """Children import the package that the tests do, installed or not. None unsets a variable."""
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(ROOT)]
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | (changes or {})
    )
    return {name: value for name, value in environment.items() if value is not None}


def kill_when(condition, *arguments, signal=9):
    """Start a command, and signal it once the condition holds. Returns its status and stderr."""
    arguments = list(map(str, arguments))
    with subprocess.Popen(
        arguments, env=environment_with(), stderr=subprocess.PIPE, text=True
    ) as child:
        while not condition():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.005)
        child.send_signal(signal)
        message = child.stderr.read()
    return child.returncode, message
