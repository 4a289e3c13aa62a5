"""The launches that run one layer with a given candidate, and prepare the next layer's input."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ncsn_fast.backends.definitions import convolve
from ncsn_fast.backends.gpu.bound_conv import BoundConv
from ncsn_fast.backends.gpu.candidates import Candidate, Card
from ncsn_fast.backends.program import Action
from ncsn_fast.compiler.attention import attention
from ncsn_kernels.conv import Convolution, conv, conv_whole_image
from ncsn_kernels.epilogue import Epilogue, Tile, finish
from ncsn_kernels.fused_form import MOST_UNMERGED_TILES
from ncsn_kernels.prologue import prologue
from ncsn_kernels.statistics import INLINE_TILES, merge, new_statistics

Launches = tuple[list[Action], Tensor | None]  # and the target's statistics, for later norms


def launches_for(bound: BoundConv, candidate: Candidate, card: Card) -> Launches:
    if candidate.design == "cuda":
        return _cuda_launches(bound, candidate)
    epilogue, next_prologue, tile = bound.epilogue, bound.next_prologue, candidate.tile(bound, card)
    target, tiles = epilogue.target, tile.count(epilogue.target)
    statistics = new_statistics(target, tiles) if bound.conv.emits_statistics else None
    epilogue = replace(epilogue, statistics=statistics)
    if next_prologue and next_prologue.norm is None:
        epilogue, next_prologue = replace(epilogue, activated=next_prologue.prepared), None

    launch: Action
    if candidate.design == "cudnn":
        launch = partial(_with_cudnn, bound.convolution, epilogue, tile)
    elif candidate.design == "whole image" and next_prologue and next_prologue.norm:
        launch = partial(
            conv_whole_image,
            bound.convolution,
            epilogue,
            tile,
            candidate.tma,
            may_hold=candidate.tma and card.capability == 90,  # other forms would spill
            **vars(next_prologue),
        )
        next_prologue = None
    else:
        launch = partial(conv, bound.convolution, epilogue, tile, candidate.tma)
    launches, statistics = with_merge(launch, statistics, target)
    if next_prologue:
        activation = epilogue.activation if next_prologue.activates else None
        prepared, norm = next_prologue.prepared, next_prologue.norm
        launches.append(partial(prologue, target, prepared, norm, statistics, activation))
    return launches, statistics


def with_merge(
    launch: Action, statistics: Tensor | None, target: Tensor, most_tiles: int = INLINE_TILES.value
) -> Launches:
    """A convolution's launch, and one to merge its statistics if they are in many tiles."""
    if statistics is None or statistics.shape[1] <= most_tiles:
        return [launch], statistics
    merged = new_statistics(target, 1)
    return [launch, partial(merge, statistics, merged)], merged


def sum_launches(source: Tensor, epilogue: Epilogue, tile: Tile, gathers: bool) -> Launches:
    """The launches of an epilogue with no convolution before it. `gathers` asks for statistics."""
    statistics = new_statistics(source, tile.count(source)) if gathers else None
    launch = partial(finish, source, replace(epilogue, statistics=statistics), tile)
    return with_merge(launch, statistics, source)


def attend(sources: list[Tensor], target: Tensor, heads: int, scale: float) -> None:
    """Run torch's attention directly on the maps [N, H, W, C]. Padding channels stay zero."""
    queries, keys, values = (x.permute(0, 3, 1, 2) for x in sources)
    target.permute(0, 3, 1, 2).copy_(attention(queries, keys, values, heads, scale))


def _cuda_launches(bound: BoundConv, candidate: Candidate) -> Launches:
    from ncsn_kernels.fused_conv import fused_conv  # its imports come only with torch for CUDA

    layer, target = bound.fused, bound.epilogue.target
    form = layer.form(candidate.channels, candidate.pixels)
    statistics = new_statistics(target, form.tiles) if bound.conv.emits_statistics else None
    layer = layer._replace(epilogue=replace(layer.epilogue, statistics=statistics))
    return with_merge(partial(fused_conv, layer, form), statistics, target, MOST_UNMERGED_TILES)


def _with_cudnn(convolution: Convolution, epilogue: Epilogue, tile: Tile) -> None:
    source, weight = (
        tensor.permute(0, 3, 1, 2) for tensor in (convolution.source, convolution.weight)
    )
    products = convolve(
        source, weight, convolution.padding, convolution.dilation, convolution.stride, search=True
    )
    finish(products.permute(0, 2, 3, 1).contiguous(), epilogue, tile)
