"""What is timed: the published networks, and what forks do with them."""

from dataclasses import dataclass, replace

import torch

import ncsn_fast
from ncsn_fast.checkpoint.load import circular_convs
from ncsn_fast.compiler.fuse import make_plan
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.models.settings import SamplingSettings, geometric_ladder

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
LEVELS = 10  # NCSN's


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    size: tuple[int, int]
    cpu_batch: int
    gpu_batch: int
    chain_steps: int  # of the real job; only a few are timed
    bundled: bool = False

    @property
    def shape(self):
        return self.architecture.channels, *self.size

    @property
    def batch(self):
        return self.gpu_batch if DEVICE.type == "cuda" else self.cpu_batch

    @property
    def flops(self):
        return make_plan(self.architecture, *self.size).flops

    def model(self):
        """Randomly initialised, since times do not depend on the weights."""
        if self.bundled:
            return ncsn_fast.load("fashion", device=DEVICE)
        torch.manual_seed(0)
        settings = SamplingSettings(self.shape, 1, 2e-5, False)
        return (
            ScoreNetwork(self.architecture, geometric_ladder(1, 0.01, LEVELS), settings)
            .to(DEVICE)
            .eval()
        )


def ncsn(channels, width):
    return Architecture(channels, width, norm_levels=LEVELS, divide_by_sigma=False)


CIFAR = Workload(ncsn(3, 128), (32, 32), 16, 250, 1000)
MRI = Architecture(2, 128, "deepest")
LIDAR = Architecture(2, 128, circular_convs=circular_convs(Architecture(2, 128), "circular"))
WORKLOADS = {
    "cifar10": CIFAR,
    "cifar10-batch1": replace(CIFAR, cpu_batch=1, gpu_batch=1),
    "cifar10-batch7": replace(CIFAR, cpu_batch=7, gpu_batch=7),
    "mnist": Workload(ncsn(1, 64), (28, 28), 64, 500, 1000),
    "bundled": Workload(Architecture(1, 24), (28, 28), 64, 1000, 501, bundled=True),
    "bundled-batch1": Workload(Architecture(1, 24), (28, 28), 1, 1, 501, bundled=True),
    "width40": Workload(Architecture(3, 40), (32, 32), 7, 7, 1161),
    "v2-cifar10": Workload(Architecture(3, 128), (32, 32), 16, 250, 1161),
    "v2-celeba": Workload(Architecture(3, 128), (64, 64), 4, 64, 2501),
    "v2-bedroom": Workload(Architecture(3, 128, "deeper"), (128, 128), 1, 16, 3259),
    "v2-ffhq": Workload(Architecture(3, 128, "deepest"), (256, 256), 1, 4, 6934),
    "mri-384": Workload(MRI, (384, 384), 1, 1, 4000),
    "mri-158x320": Workload(MRI, (158, 320), 1, 1, 4000),
    "mimo": Workload(Architecture(2, 32, "deepest"), (64, 16), 100, 100, 117_861),
    "lidar": Workload(LIDAR, (64, 1024), 1, 8, 1161),
}
