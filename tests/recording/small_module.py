"""A small module around any function, for tests of what a recording follows."""

import argparse
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from testbed.official_style import conv
from tests.helpers import GPU_OR_CPU as DEVICE

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 5e-3


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Small(nn.Module):
    """Two convolutions, with `middle(self, h, *rest)` between them."""

    factor = 1.0

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, conv(2, 8), conv(8, 2)
        self.config = argparse.Namespace(model=argparse.Namespace(gain=1.0, gain_1=1.0), step=0)
        self.table, self.array, self.log = {"gains": [1.0]}, np.ones(2, np.float32), []
        self.configs, self.parent = [self.config.model], weakref.ref(self.config.model)
        self.slotted = Slotted()
        self.register_buffer("gain", torch.ones(()))
        self.dropout, self.batch_norm = nn.Dropout(0.5), nn.BatchNorm2d(8)
        self.to(DEVICE).eval()

    def forward(self, x, *rest):
        return self.last(self.middle(self, self.first(x), *rest))


def is_compiled(score):
    return "% of the arithmetic is fused" in str(score)
