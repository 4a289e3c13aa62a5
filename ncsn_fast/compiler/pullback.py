"""Gradients through the part of a graph that runs in PyTorch, by its own autograd."""

from collections.abc import Collection, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ncsn_fast.recording.graph import Evaluator, Node, call, call_with_result, ordered
from ncsn_fast.recording.shapes import aten


class Pullback:
    """A vector-Jacobian product by autograd, from `results` to the `wanted` nodes of `given`.

    Each call first computes `results` from `given` again.
    """

    __name__ = "autograd"

    def __init__(
        self, results: Sequence[Node], given: Sequence[Node], wanted: Collection[Node]
    ) -> None:
        self.evaluate = Evaluator(results, given)
        self.is_wanted = [node in wanted for node in given]

    def __call__(
        self,
        values: Sequence[Tensor],
        upstream: Sequence[Tensor],
        *,
        create_graph: bool = False,
        fills_unused: bool = False,
    ) -> list[Tensor | None]:
        """Return a gradient for each wanted node.

        A node that no result depends on gets None, or zeros with `fills_unused`.
        """
        # A CUDA graph's capture covers only what this thread allocates.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            # Aliases make these partial derivatives, even where one value came from another.
            aliases = [
                value.view_as(value) if create_graph else value.detach().requires_grad_(is_wanted)
                for value, is_wanted in zip(values, self.is_wanted, strict=True)
            ]
            leaves = [
                alias for alias, is_wanted in zip(aliases, self.is_wanted, strict=True) if is_wanted
            ]
            pairs = zip(self.evaluate(aliases, _guard_layout), upstream, strict=True)
            reached = [(result, gradient) for result, gradient in pairs if result.requires_grad]
            if not reached:
                return [torch.zeros_like(leaf) if fills_unused else None for leaf in leaves]
            results, gradients = zip(*reached, strict=True)
            return list(
                torch.autograd.grad(
                    *(results, leaves, gradients),
                    create_graph=create_graph,
                    allow_unused=True,
                    materialize_grads=fills_unused,
                )
            )


def _guard_layout(node: Node, result: Any) -> None:
    """Make the gradient that reaches an `instance_norm` contiguous.

    For a batch of one image, PyTorch's `instance_norm` misreads a gradient that is channels-last.
    """
    if node.is_a(aten.instance_norm) and result.requires_grad:
        result.register_hook(Tensor.contiguous)


def pulled_back(
    gradients: dict[Node, Node], given: Collection[Node], wanted: Collection[Node]
) -> dict[Node, Node]:
    """Build nodes for the gradients of the `wanted` nodes among `given`.

    `gradients` maps each result to the node of its gradient.
    """
    read = {source for node in ordered(gradients, given) for source in node.inputs}
    needed = [node for node in given if node in read]
    leaves = [node for node in needed if node in wanted]
    found = call_with_result(
        Pullback(list(gradients), needed, leaves),
        [needed, list(gradients.values())],
        {"fills_unused": True},
        lambda: [leaf.meta() for leaf in leaves],
    )
    return {leaf: call(getitem, found, position) for position, leaf in enumerate(leaves)}
