"""A few steps of each workload's chain: through every interface of ours, and by every peer."""

import math
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import ncsn_fast
from bench.contenders import PEERS
from bench.machine import PeakMemory, half_precision_rate
from testbed.accuracy import error
from testbed.official_style import copy_of, langevin_loop
from testbed.workloads import DEVICE, WORKLOADS

# Cards differ twentyfold, so a round there is a quarter second of this one's best arithmetic.
ROUND_FLOPS = half_precision_rate() / 4 if DEVICE.type == "cuda" else 2.5e11
MOST_STEPS = 200
STEP_SIZE = 2e-5
INTERFACES = ["sample", "accelerate", "anneal_Langevin_dynamics", "inpaint"]
if DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
    INTERFACES.append("fp8")


class Case:
    def __init__(self, name):
        self.name, self.workload = name, WORKLOADS[name]
        self.model, self.batch = self.workload.model(), self.workload.batch
        self.x = torch.rand(self.batch, *self.workload.shape, device=DEVICE)
        self.labels = torch.zeros(self.batch, dtype=torch.int64, device=DEVICE)
        self.steps = min(
            MOST_STEPS, max(1, round(ROUND_FLOPS / (self.workload.flops * self.batch)))
        )
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.expected = copy_of(self.model)(self.x[:1], self.labels[:1])

    def error(self, score):
        return error(score(self.x, self.labels)[:1], self.expected)

    def figures(self, steps):
        return {
            "units": steps * self.batch,  # image-evaluations
            "batch": self.batch,
            "images/s": lambda seconds: 1 / (seconds * self.workload.chain_steps),
            "TFLOP/s": lambda seconds: self.workload.flops / seconds / 1e12,
        }


@pytest.fixture(scope="module")
def case(name):
    return Case(name)


@pytest.mark.parametrize("interface", INTERFACES)
@torch.no_grad()
def bench_ours(case, interface, timed):
    memory, model, x = PeakMemory(), case.model, case.x
    # The same steps at the top level as the peers take, so that the rounds compare.
    sigmas, each = model.sigmas[:1].tolist(), case.steps
    step = ncsn_fast.Step(sigmas[0], STEP_SIZE, math.sqrt(2 * STEP_SIZE))
    chain = {"schedule": ncsn_fast.Schedule([step] * each), "progress": False}
    score, mask = ncsn_fast.accelerate(model), torch.rand(x.shape[2:]) < 0.5
    action = {
        "sample": partial(ncsn_fast.sample, model, case.batch, **chain),
        "accelerate": partial(langevin_loop, score, x, sigmas, each, STEP_SIZE),
        "anneal_Langevin_dynamics": partial(
            ncsn_fast.anneal_Langevin_dynamics,
            x,
            model,
            sigmas,
            each,
            STEP_SIZE,
            final_only=True,
            denoise=False,
        ),
        "inpaint": partial(ncsn_fast.inpaint, model, x, mask, **chain),
        "fp8": partial(ncsn_fast.sample, model, case.batch, precision="fp8", **chain),
    }[interface]
    figures = case.figures(each)
    if interface == "sample":  # the first, which builds the engine
        figures |= {"memory": memory, "error": lambda _: case.error(score)}
    if interface == "fp8":
        figures["error"] = case.error(ncsn_fast.accelerate(model, precision="fp8"))
    timed(case.name, f"ours: {interface}", action, **figures)


@pytest.mark.parametrize("peer", PEERS)
@torch.no_grad()
def bench_peer(case, peer, timed):
    if peer.startswith("openvino") and find_spec("openvino") is None:
        pytest.skip("OpenVINO comes with the [bench] extra")
    memory = PeakMemory()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        score = PEERS[peer](case.model, case.x)
        found = case.error(score)
        accuracy = {} if peer.startswith("convs-alone") else {"error": found}
        action = partial(langevin_loop, score, case.x, [1.0], case.steps, STEP_SIZE)
        warm = DEVICE.type == "cpu"  # by the call above; CUDA graphs need more calls
        timed(
            case.name,
            peer,
            action,
            memory=memory,
            warm=warm,
            **case.figures(case.steps),
            **accuracy,
        )
