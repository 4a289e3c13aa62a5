"""One training step of NCSNv2 on 32x32 pictures."""

import pytest
import torch

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.models.settings import geometric_ladder
from ncsn_fast.training.learner import Learner
from ncsn_fast.training.recipe import Recipe
from testbed.official_style import copy_of
from testbed.workloads import DEVICE

ON_GPU = DEVICE.type == "cuda"


def official_step(model):
    module = copy_of(model).train()
    optimizer = torch.optim.Adam(module.parameters(), 1e-4)
    average = [weight.detach().clone() for weight in module.parameters()]

    def step(x):
        labels = torch.randint(len(module.sigmas), [len(x)], device=DEVICE)
        sigma, z = module.sigmas[labels].view(-1, 1, 1, 1), torch.randn_like(x)
        loss = 0.5 * (sigma * module(x + sigma * z, labels) + z).square().sum((1, 2, 3)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for kept, weight in zip(average, module.parameters(), strict=True):
            kept.copy_(0.999 * kept + 0.001 * weight.detach())

    return step


@pytest.mark.parametrize("contender", ["ours", "official"])
@pytest.mark.parametrize(
    ("width", "batch"), [(128, 128)] if ON_GPU else [(128, 16), (64, 32), (24, 32)]
)
def bench_training_step(width, batch, contender, timed):
    model = ScoreNetwork(Architecture(3, width), geometric_ladder(50, 0.01, 232)).to(DEVICE)
    x = torch.rand(batch, 3, 32, 32, device=DEVICE)
    if contender == "ours":
        step = Learner(model, Recipe(batch_size=batch), DEVICE, compile=ON_GPU).take_step
    else:
        step = official_step(model)
    with torch.backends.cudnn.flags(
        enabled=True, benchmark=contender == "official", allow_tf32=True
    ):
        rate = {"images/s": lambda seconds: 1 / seconds}
        timed(f"training, width {width}", contender, lambda: step(x), batch, batch=batch, **rate)
