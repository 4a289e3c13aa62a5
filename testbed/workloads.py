"""What is timed and compiled: the published networks, and what forks do with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pytest
import torch

import ncsn_fast
from ncsn_fast.checkpoint.load import circular_convs
from ncsn_fast.compiler.planner import plan_graph
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import ScoreNetwork, skeleton
from ncsn_fast.models.score_graph import score_plan
from ncsn_fast.models.settings import SamplingSettings, geometric_ladder
from ncsn_fast.recording.call import Call
from ncsn_fast.recording.record import record
from testbed.ncsnpp_style import NCSNpp, Speech

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
LEVELS = 10  # NCSN's


def plan_of(architecture, images, height, width):
    """The plan of this network, whose weights are never written and so take no memory."""
    network = skeleton(architecture).to_empty(device="cpu")
    network.sigmas = torch.ones(architecture.norm_levels or 1)
    return score_plan(network, (images, architecture.channels, height, width))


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

    @cached_property
    def flops(self):
        return self.plan(1).flops

    def plan(self, images):
        return plan_of(self.architecture, images, *self.size)

    def arguments(self, images):
        x = torch.rand(images, *self.shape, device=DEVICE)
        return x, torch.zeros(images, dtype=torch.int64, device=DEVICE)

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


@dataclass(frozen=True)
class UNet:
    """A network that users bring as a module of their own, and call as `module(x, level)`."""

    build: Callable
    shape: tuple[int, int, int]
    cpu_batch: int
    gpu_batch: int
    dtype: torch.dtype = torch.float32

    batch = Workload.batch

    def model(self):
        torch.manual_seed(0)
        return self.build().to(DEVICE).eval()

    def arguments(self, images):
        x = torch.rand(images, *self.shape, dtype=self.dtype, device=DEVICE)
        return x, torch.linspace(1, 40, images, device=DEVICE)

    def plan(self, images):
        with torch.no_grad():
            graph = record(self.model(), Call(self.arguments(images), {}, False)).graph
        return plan_graph(graph)


def ddpm():
    """The network of google/ddpm-cifar10-32, with random weights."""
    return pytest.importorskip("diffusers").UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
        norm_eps=1e-6,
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
LARGE_UNET = 128, (1, 1, 2, 2, 2, 2, 2), 2, 4
UNETS = {
    "ddpm-cifar10": UNet(ddpm, (3, 32, 32), 16, 250),
    "ncsnpp-cifar10": UNet(partial(NCSNpp, 3, 128, (1, 2, 2, 2), 4, 1), (3, 32, 32), 16, 250),
    "ncsnpp-256": UNet(partial(NCSNpp, 3, *LARGE_UNET, pyramid=True), (3, 256, 256), 1, 4),
    "speech": UNet(partial(Speech, *LARGE_UNET), (2, 256, 320), 1, 1, torch.complex64),
}
