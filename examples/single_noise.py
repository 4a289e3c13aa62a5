"""Why many noise levels? One network trained at sigma 0.01 alone, and one on a ladder.

python examples/single_noise.py fashion-mnist --out single_noise.png
"""

import tempfile

import click
from matplotlib.figure import Figure

import ncsn_fast
from ncsn_fast.data.pictures import grid

RUNS = {
    "one level, sigma 0.01": {"sigmas": [0.01], "steps_per_level": 1000, "step_size": 2e-5},
    "a ladder": {},
}


@click.command(help=__doc__)
@click.argument("data")
@click.option("--out", default="single_noise.png")
@click.option("--steps", default=2500, help="Training steps of each network.")
@click.option("--n", default=24, help="Samples from each.")
def main(data: str, out: str, steps: int, n: int) -> None:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    shared = {
        "width": 16,
        "batch_size": 16,
        "learning_rate": 2e-3,
        "steps": steps,
        "report_every": 0,
    }
    for panel, (title, settings) in zip(figure.subplots(1, 2), RUNS.items(), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            model = ncsn_fast.train(data, folder, **shared, **settings)
        panel.imshow(grid(ncsn_fast.sample(model, n, seed=0), columns=6).convert("RGB"))
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(out, dpi=80)


if __name__ == "__main__":
    main()
