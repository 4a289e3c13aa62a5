"""Random layers for the CUDA kernel."""

import torch.nn.functional as F

from ncsn_fast.backends.gpu.candidates import Candidate
from ncsn_fast.models.architecture import ACTIVATIONS
from ncsn_fast.models.blocks import make_activation
from tests.kernels.triton.rig import Layers, conv, instance_norms

CUDA_TILES = [
    Candidate("cuda", channels, pixels, warps=12)
    for channels, pixels in [(128, 256), (128, 144), (128, 64), (64, 72), (64, 32)]
]


def random_layer(pick, images, side):
    """A network and its input's shape. Its layer `tested` has random sizes and surroundings."""
    inputs, outputs = (pick.choice([5, 16, 40, 64, 96, 128, 200]) for _ in range(2))
    size, shrink = pick.choice([1, 3, 3]), pick.choice([1, 1, 1, 2])
    dilation = pick.randint(1, 4) if (size, shrink) == (3, 1) else 1
    norms, activates, after, gathers, circular = (pick.random() < 0.5 for _ in range(5))
    residuals, act = pick.randint(0, 2), make_activation(pick.choice(ACTIVATIONS))

    def forward(m, x, labels):
        x = F.avg_pool2d(m.first(x), 2)  # only layers below the full resolution take fp8
        y = m.first_norm(x, labels) if norms else x
        terms = [m.tested(act(y) if activates or not norms else y), m.a(x), m.b(x)]
        y, *added = (F.avg_pool2d(h, 2) if shrink == 2 else h for h in terms[: 1 + residuals])
        y = act(sum(added, y)) if after else sum(added, y)
        return m.last(m.tested_norm(y, labels)) if gathers else y

    module = Layers(
        forward,
        first=conv(3, inputs),
        **{name: conv(inputs, outputs, size, dilation, circular) for name in ("tested", "a", "b")},
        last=conv(outputs, 3),
        **instance_norms(inputs, ["first"]),
        **instance_norms(outputs, ["tested"]),
    )
    height, width = (2 * shrink * pick.randint(4, side) for _ in range(2))
    return module, (pick.choice([1, 3, images]), 3, height, width)
