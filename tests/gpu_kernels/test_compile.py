import sys

import pytest

from tests.gpu_kernels.offline import CARDS
from tests.helpers import run


@pytest.mark.parametrize("capability", CARDS)
def test_machine_code(capability):
    module = "tests.gpu_kernels.check_machine_code"
    assert (
        "cudnn"
        in run(sys.executable, "-m", module, capability, env={"TRITON_INTERPRET": None}).stdout
    )
