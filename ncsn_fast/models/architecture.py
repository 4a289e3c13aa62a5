"""Everything but the weights that decides which function a score network computes."""

from dataclasses import dataclass
from typing import NamedTuple

ACTIVATIONS = ("elu", "relu", "lrelu", "swish")
INPUT_TRANSFORMS = (None, "logit", "rescaled")


class Stage(NamedTuple):
    """Two residual blocks and the refine block that reads them.

    `channels` and `refine_channels` are multiples of the network's width.
    """

    name: str
    channels: int
    refine_name: str
    refine_channels: int
    halve: bool = False
    dilation: int = 1


STAGES = {
    "base": (
        Stage("res1", 1, "refine4", 1),
        Stage("res2", 2, "refine3", 1, halve=True),
        Stage("res3", 2, "refine2", 2, dilation=2),
        Stage("res4", 2, "refine1", 2, dilation=4),
    ),
    "deeper": (
        Stage("res1", 1, "refine5", 1),
        Stage("res2", 2, "refine4", 1, halve=True),
        Stage("res3", 2, "refine3", 2, halve=True),
        Stage("res4", 4, "refine2", 2, dilation=2),
        Stage("res5", 4, "refine1", 4, dilation=4),
    ),
}
STAGES["deepest"] = (
    *STAGES["deeper"][:3],
    Stage("res31", 2, "refine31", 2, halve=True),
    *STAGES["deeper"][3:],
)


@dataclass(frozen=True)
class Architecture:
    """The layers and options of an NCSN or NCSNv2 network."""

    channels: int
    width: int
    depth: str = "base"
    # How many noise levels NCSN's conditional norms have. None means NCSNv2, whose norms have none.
    norm_levels: int | None = None
    # True means InstanceNorm++. False means plain conditional instance norm, with no alpha term.
    norm_keeps_means: bool = True
    activation: str = "elu"
    input_transform: str | None = None
    divide_by_sigma: bool = True
    circular_convs: frozenset[str] = frozenset()
    # The values that the network maps to [0, 1] as its first step. Its sigmas are in their units.
    input_range: tuple[float, float] = (0, 1)

    def __post_init__(self) -> None:
        choices = {"depth": STAGES, "activation": ACTIVATIONS, "input_transform": INPUT_TRANSFORMS}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose from {list(allowed)}")
        if self.width < 2:
            raise ValueError(f"width must be at least 2, not {self.width}")

    def __str__(self) -> str:
        family = "NCSN" if self.conditional else "NCSNv2"
        return f"{family}, {self.depth} depth, width {self.width}, {self.channels}-channel input"

    @property
    def conditional(self) -> bool:
        return self.norm_levels is not None

    @property
    def stages(self) -> tuple[Stage, ...]:
        return STAGES[self.depth]

    @property
    def shrinkage(self) -> int:
        """How many times smaller the coarsest feature map's sides are than the image's."""
        return 1 << sum(stage.halve for stage in self.stages)

    @property
    def unit(self) -> float:
        """The width of `input_range`."""
        return self.input_range[1] - self.input_range[0]

    def chain_divides(self, levels: int) -> bool:
        """Whether the last layer's output must be divided by sigma to give the score.

        It must if the network ends with that division. It also must if the network ignores its
        label and has several noise levels: such a fork divides in its sampler.
        """
        return self.divide_by_sigma or (not self.conditional and levels > 1)

    def check_levels(self, levels: int) -> None:
        if self.conditional and levels != self.norm_levels:
            raise ValueError(f"sigmas has {levels} levels, but the weights have {self.norm_levels}")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error for an image shape (C, H, W) that the network cannot take."""
        if len(shape) != 3 or shape[0] != self.channels:
            raise ValueError(
                f"this network takes {self.channels}-channel images of shape "
                f"({self.channels}, H, W), not {tuple(shape)}"
            )
        smallest = self.shrinkage
        last = self.stages[-1]
        if any(name.startswith(f"{last.name}.") for name in self.circular_convs):
            smallest *= last.dilation  # circular padding wraps round once at most
        if min(shape[1:]) < smallest:
            raise ValueError(
                f"a {shape[1]}x{shape[2]} image is too small for this network's depth "
                f"({self.depth}): each side needs at least {smallest} pixels"
            )
