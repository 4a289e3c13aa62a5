"""The NCSN++ that a new run gets: the released networks' layout, fitted to the images' size."""

from ncsn_fast.models.ncsnpp import NcsnppArchitecture

LARGE_SIDE = 128  # images this large or larger get the layout of the 256-pixel releases
# No feature map is halved to under SMALLEST_SIDE. The first within ATTENTION_SIDE gets attention.
SMALLEST_SIDE, ATTENTION_SIDE = 4, 16
# Blocks at each resolution, by `depth`: for small images, and for large ones.
BLOCKS = {"shallow": (1, 1), "base": (4, 2), "deeper": (8, 4)}


def is_large(shape: tuple[int, ...]) -> bool:
    return max(shape[1:]) >= LARGE_SIDE


def published_chain(shape: tuple[int, ...]) -> tuple[int, float]:
    """The number of noise levels and the corrector's snr that releases of such a size have."""
    return (2000, 0.075) if is_large(shape) else (1000, 0.16)


def ncsnpp_for(shape: tuple[int, ...], width: int, depth: str | None) -> NcsnppArchitecture:
    """Choose an NCSN++ architecture for images of shape (C, H, W).

    It has the released networks' resolutions, or fewer if halving would leave a side fractional or
    under SMALLEST_SIDE.
    """
    if (depth := depth or "base") not in BLOCKS:
        raise ValueError(f"depth is {depth!r}; for NCSN++ choose from {list(BLOCKS)}")
    if width % (4 if width <= 32 else 32):
        raise ValueError(f"NCSN++'s width is a multiple of 4, or above 32 of 32, and not {width}")
    channels, *sides = shape
    multiples = (1, 1, 2, 2, 2, 2, 2) if is_large(shape) else (1, 2, 2, 2)
    levels = 1 + sum(
        all(side % 2**level == 0 and side >> level >= SMALLEST_SIDE for side in sides)
        for level in range(1, len(multiples))
    )
    attending = [level for level in range(levels) if max(sides) >> level <= ATTENTION_SIDE]
    return NcsnppArchitecture(
        channels,
        tuple(width * multiple for multiple in multiples[:levels]),
        width,
        BLOCKS[depth][is_large(shape)],
        tuple(attending[:1]),
        is_pyramid=is_large(shape) and levels > 1,
    )
