import pytest
import torch

from tests.helpers import GPU_OR_CPU as DEVICE


@pytest.fixture
def x():
    return torch.randn(3, 2, 6, 4).to(DEVICE)
