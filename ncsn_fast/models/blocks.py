"""The residual and refine blocks. Attribute names and their order are the official state dict's."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from ncsn_fast.compiler.operations import LEAKY_SLOPE
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.norm import ConditionalInstanceNormPlus, InstanceNormPlus


def make_activation(name: str) -> nn.Module:
    if name == "lrelu":
        return nn.LeakyReLU(LEAKY_SLOPE)
    return {"elu": nn.ELU, "relu": nn.ReLU, "swish": nn.SiLU}[name]()


def make_norm(architecture: Architecture, channels: int) -> nn.Module:
    if architecture.norm_levels is None:
        return InstanceNormPlus(channels)
    return ConditionalInstanceNormPlus(
        channels, architecture.norm_levels, architecture.norm_keeps_means
    )


def conv3x3(inputs: int, outputs: int, dilation: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=bias)


def _then_halve(conv: nn.Conv2d) -> nn.Module:
    return nn.Sequential(OrderedDict(conv=conv, mean=nn.AvgPool2d(2)))


class NoNorm(nn.Module):
    """The identity, for the places where NCSN has a norm and NCSNv2 has none."""

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return x


def _refine_norm(architecture: Architecture, channels: int) -> nn.Module:
    return make_norm(architecture, channels) if architecture.conditional else NoNorm()


class ResizeLike(nn.Module):
    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        if x.shape[2:] == like.shape[2:]:
            return x
        return nn.functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)


class ResidualBlock(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        inputs: int,
        outputs: int,
        *,
        dilation: int,
        halve: bool = False,
        project: bool = False,
    ) -> None:
        super().__init__()
        self.act = make_activation(architecture.activation)
        self.conv1 = conv3x3(inputs, inputs, dilation)
        self.normalize2 = make_norm(architecture, inputs)
        conv2 = conv3x3(inputs, outputs, dilation)
        self.conv2 = _then_halve(conv2) if halve else conv2
        self.shortcut: nn.Module
        if halve:
            self.shortcut = _then_halve(nn.Conv2d(inputs, outputs, 1))
        else:
            self.shortcut = conv3x3(inputs, outputs, dilation) if project else nn.Identity()
        self.normalize1 = make_norm(architecture, inputs)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        h = self.conv1(self.act(self.normalize1(x, labels)))
        return self.shortcut(x) + self.conv2(self.act(self.normalize2(h, labels)))


class UnitChain(nn.Module):
    """RefineNet's residual convolution units."""

    def __init__(self, architecture: Architecture, channels: int, units: int) -> None:
        super().__init__()
        self.act = make_activation(architecture.activation)
        self.units = [(f"{unit}_1", f"{unit}_2") for unit in range(1, units + 1)]
        for unit in self.units:
            for layer in unit:
                self.add_module(f"{layer}_norm", _refine_norm(architecture, channels))
                self.add_module(f"{layer}_conv", conv3x3(channels, channels, bias=False))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        for unit in self.units:
            h = x
            for layer in unit:
                h = self.get_submodule(f"{layer}_norm")(h, labels)
                h = self.get_submodule(f"{layer}_conv")(self.act(h))
            x = x + h
        return x


class MultiScaleFusion(nn.Module):
    """Convolves a fine map and a coarse one, and adds them at the fine one's size."""

    def __init__(self, architecture: Architecture, inputs: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv3x3(channels, outputs) for channels in inputs)
        self.norms = nn.ModuleList(_refine_norm(architecture, channels) for channels in inputs)
        self.resize = ResizeLike()

    def forward(self, fine: Tensor, coarse: Tensor, labels: Tensor) -> Tensor:
        coarse = self.resize(self.convs[1](self.norms[1](coarse, labels)), fine)
        return coarse + self.convs[0](self.norms[0](fine, labels))


class ChainedPooling(nn.Module):
    """RefineNet's chained residual pooling."""

    def __init__(self, architecture: Architecture, channels: int) -> None:
        super().__init__()
        self.act = make_activation(architecture.activation)
        self.convs = nn.ModuleList(conv3x3(channels, channels, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(_refine_norm(architecture, channels) for _ in range(2))
        pool = nn.AvgPool2d if architecture.conditional else nn.MaxPool2d
        self.pool = pool(5, stride=1, padding=2)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        x = path = self.act(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            path = conv(self.pool(norm(path, labels)))
            x = x + path
        return x


class RefineBlock(nn.Module):
    def __init__(
        self, architecture: Architecture, inputs: Sequence[int], outputs: int, output_units: int
    ) -> None:
        super().__init__()
        self.adapt_convs = nn.ModuleList(UnitChain(architecture, count, 2) for count in inputs)
        self.output_convs = UnitChain(architecture, outputs, output_units)
        self.msf = MultiScaleFusion(architecture, inputs, outputs) if len(inputs) > 1 else None
        self.crp = ChainedPooling(architecture, outputs)

    def forward(self, fine: Tensor, coarse: Tensor | None, labels: Tensor) -> Tensor:
        # The coarse input was made last, so it goes first, while it is still in the cache.
        if self.msf is not None:
            coarse = self.adapt_convs[1](coarse, labels)
        h = self.adapt_convs[0](fine, labels)
        if self.msf is not None:
            h = self.msf(h, coarse, labels)
        return self.output_convs(self.crp(h, labels), labels)
