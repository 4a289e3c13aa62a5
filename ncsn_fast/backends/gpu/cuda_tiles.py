"""Which of the CUDA kernel's many tiles are worth timing for a layer."""

from functools import cache

from triton import cdiv

from ncsn_kernels.fused_form import MOST_FILTERS, MOST_PIXELS, STRIP_COLUMNS, TEAM_FILTERS, Form

FEWEST_PIXELS = 32
# Costs are in units of one team's products for one pixel.
WEIGHTS_COST = 96  # a team with fewer pixels than this waits for its weights
JOB_COST = 24
HALO_COST = 0.1  # for each of its pixels
LONE_TEAM_COST = 0.2  # for each pixel, since no other team multiplies during its epilogue
CLOSE = 1.1  # a second tile is timed if the estimate puts it within this factor of the first
MANY_WAVES = 3  # from here on the estimate is good enough alone


@cache
def likeliest_forms(layer: Form, images: int, multiprocessors: int) -> list[Form]:
    """The layer with the one or two tiles that should finish first.

    Jobs run in waves of one a multiprocessor, so a tile that fills the last wave can beat a larger.
    """

    def waves(form: Form) -> int:
        return cdiv(form.jobs(images), multiprocessors)

    def cost(form: Form) -> float:
        pixels = form.strips.pixels
        products = form.teams * max(pixels, WEIGHTS_COST)
        exposed = LONE_TEAM_COST * pixels * (form.teams == 1)
        halo = HALO_COST * form.strips.halo_pixels(form.margin)
        return waves(form) * (JOB_COST + products + exposed + halo)

    forms = dict.fromkeys(
        layer.tiled(filters, pixels)
        for filters in (MOST_FILTERS, TEAM_FILTERS)
        for pixels in range(MOST_PIXELS, FEWEST_PIXELS - 1, -STRIP_COLUMNS)
    )
    first, *others = sorted(forms, key=cost)
    close = [form for form in others if cost(form) < CLOSE * cost(first)]
    # The estimate is least sure between one team and two.
    close.sort(key=lambda form: form.teams == first.teams)
    return [first, *close[: waves(first) < MANY_WAVES]]
