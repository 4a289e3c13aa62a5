"""The `cuda` back end: the `triton` one, with the CUDA kernel for the layers that suit it."""

import torch

from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.compiler.operations import Conv
from ncsn_fast.compiler.plan import Plan
from ncsn_kernels.fused_form import MOST_INPUTS

MOST_DILATION = 4  # beyond it, a halo is many times the size of its tile


def suits(conv: Conv) -> bool:
    return (
        conv.kernel in (1, 3)
        and conv.dilation <= MOST_DILATION
        and conv.source.channels <= MOST_INPUTS
    )


class CudaBackend(TritonBackend):
    def on_cuda_kernel(self, plan: Plan) -> set[Conv]:
        """The CUDA kernel has no fp32 form, so Triton repeats the work that overflowed fp16."""
        return {conv for conv in plan.convs if suits(conv) and self.dtype == torch.float16}
