import math

import pytest
import torch

from ncsn_fast.backends.gpu import binding
from tests.kernels.triton.rig import GUARD


@pytest.fixture
def guard_bands(monkeypatch):
    """Buffers start as NaN, between bands of NaN, which a stray read or write gives away."""
    whole = []

    def allocate(shape, dtype, device):
        whole.append(
            torch.full([math.prod(shape) + 2 * GUARD], math.nan, dtype=dtype, device=device)
        )
        return whole[-1][GUARD:-GUARD].view(shape)

    monkeypatch.setattr(binding, "allocate", allocate)
    return whole
