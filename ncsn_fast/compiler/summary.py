"""Describes a plan to a user: its operations, and how much of the arithmetic is fused."""

import math
from collections import Counter

from ncsn_fast.compiler.operations import Attention, Conv
from ncsn_fast.compiler.plan import Plan, Torch, ToTensor, operation_name
from ncsn_fast.compiler.views import REARRANGE
from ncsn_fast.recording.graph import Node
from ncsn_fast.recording.shapes import aten

CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.convolution)


def flops_of(node: Node) -> int:
    """The FLOPs of a convolution, a matrix product or attention, for the whole batch, or else 0."""
    results, shapes = math.prod(node.shape), [source.shape for source in node.inputs]
    if node.is_a(aten.conv_transpose2d):
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if node.is_a(*CONVOLUTIONS):
        return 2 * results * math.prod(shapes[1][1:])
    if node.is_a(aten.linear, aten.matmul, aten.mm, aten.bmm):
        return 2 * results * shapes[0][-1]
    if node.is_a(aten.scaled_dot_product_attention):
        return 2 * (math.prod(shapes[0]) + results) * shapes[1][-2]
    if node.is_a(aten.einsum) and len(shapes) == 2:
        letters = node.args[0].replace(" ", "").partition("->")[0].split(",")
        sizes = dict(zip("".join(letters), (*shapes[0], *shapes[1]), strict=False))
        return 2 * math.prod(sizes.values())
    return 0


def unfused_flops(plan: Plan) -> Counter[str]:
    """The FLOPs of the operations that PyTorch runs, by name. Views are left out."""
    flops: Counter[str] = Counter()
    for node in (node for stage in plan.torch_stages for node in stage.nodes):
        if not node.is_a(*REARRANGE):
            flops[operation_name(node)] += flops_of(node)
    return flops


def fused_share(plan: Plan) -> str:
    """A line such as "95.1% of the arithmetic is fused; PyTorch runs einsum (4.6%), softmax"."""
    unfused = unfused_flops(plan)
    fused = plan.images * sum(
        op.flops for op in plan.operations if isinstance(op, Conv | Attention)
    )
    total = max(1, fused + unfused.total())
    names = [
        name + f" ({flops / total:.1%})" * (flops >= total / 1000)
        for name, flops in unfused.most_common()
    ]
    rest = f"; PyTorch runs {', '.join(names)}" if names else ""
    return f"{fused / total:.1%} of the arithmetic is fused{rest}"


def listing(plan: Plan) -> str:
    """The plan as text, with a line for each fused operation and for each stage in PyTorch."""
    rows = []
    for stage in plan.stages:
        if isinstance(stage, Torch):
            rows.append(f"PyTorch: {stage}")
            continue
        for op in stage:
            name = op.name if isinstance(op, Conv) else ""
            sources = " ".join(map(str, op.sources if isinstance(op, Conv) else op.reads))
            target = "" if isinstance(op, ToTensor) else op.target
            shape = "x".join(map(str, target[1:]))
            rows.append(f"{name:<36} {sources:>9} -> {target!s:<4} {shape:<12} {op}")
    buffers = len(set(plan.buffers.values()))
    counts = f"{len(plan.operations)} operations, {buffers} buffers"
    return "\n".join([*rows, f"{counts}, {plan.flops / 1e9:.2f} GFLOP an image", fused_share(plan)])
