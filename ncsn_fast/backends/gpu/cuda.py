"""The `cuda` back end: the `triton` one, with the CUDA kernel forced wherever it can run."""

import torch

from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.compiler.operations import Conv, Plan
from ncsn_kernels import fused_conv

DILATIONS = (1, 2, 4)


def suits(conv: Conv, plan: Plan) -> bool:
    """The first and last layers have other formats, and the halving ones another stride."""
    is_inner = conv.sources[0] not in plan.images_ingested and conv.target not in plan.only_exported
    is_plain = (conv.kernel, conv.halve, conv.scale, conv.bias.shape[0]) == (3, False, 1, 1)
    channels = conv.source.channels, conv.target.channels
    fits = conv.dilation in DILATIONS and not any(c % fused_conv.CHANNEL_MULTIPLE for c in channels)
    return is_inner and is_plain and fits


class CudaBackend(TritonBackend):
    def check_plan(self, plan: Plan) -> None:
        super().check_plan(plan)
        if not any(suits(conv, plan) for conv in plan.convs):
            raise ValueError("backend 'cuda' cannot run: it needs a width that is a multiple of 32")

    def on_cuda_kernel(self, plan: Plan) -> set[Conv]:
        """The CUDA kernel has no fp32 form, so Triton repeats the work that overflowed fp16."""
        return {conv for conv in plan.convs if suits(conv, plan) and self.dtype == torch.float16}
