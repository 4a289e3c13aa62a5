"""Record the network's layers as a torch.fx graph."""

from functools import lru_cache, partial

from torch import fx, nn

from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.blocks import NoNorm
from ncsn_fast.models.model import ScoreNetwork, skeleton
from ncsn_fast.models.norm import ConditionalInstanceNormPlus


@lru_cache(maxsize=16)
def trace(architecture: Architecture) -> tuple[ScoreNetwork, fx.Graph]:
    """A graph of additions and calls to leaf layers, and the network that its targets name.

    `fx.symbolic_trace` patches `nn.Module` for the whole process while it runs, which would break
    other threads. So the leaves of a private skeleton record themselves.
    """
    network, graph = skeleton(architecture), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def record(name: str, *inputs: fx.Proxy) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, inputs, {})

    for name, layer in network.named_modules():
        is_leaf = isinstance(layer, ConditionalInstanceNormPlus) or not any(
            True for _ in layer.children()
        )
        if is_leaf and not isinstance(layer, NoNorm | nn.Identity):
            layer.forward = partial(record, name)
    h, labels = (fx.Proxy(graph.placeholder(name), tracer) for name in ("h", "labels"))
    graph.output(network.layers(h, labels).node)  # type: ignore[arg-type, attr-defined]
    return network, graph
