"""Sample quality against evaluations, on Fashion-MNIST models.

    python -m bench.quality DATA [--only MODEL]... [--seeds K]

DATA holds Fashion-MNIST's four .gz files. Samples are kept in build/quality, so a run resumes.
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

import click
import numpy as np
import torch
from matplotlib.figure import Figure

from bench.judge import Judge
from bench.machine import RESULTS
from ncsn_fast.data.pictures import save_grid
from ncsn_fast.jobs.record import settings_of
from ncsn_fast.sampling.sampler import Sampler

ROOT = Path(__file__).parents[1]
CACHE, PICTURES = ROOT / "build/quality", ROOT / "docs/images"
SAMPLES, SHOWN = 1000, 16
FULL, FAST = ("langevin", None), ("fast", None)
MODELS = {  # name: (where it is, [(method, evaluations)])
    "bundled": ("fashion", [FULL, FAST]),
    "ncsnv2_fashion": (
        ROOT / "tests/data/trained/ncsnv2_fashion",
        [FULL, ("fast", 100), FAST, ("fast", 25), ("consistent", 50), ("broken", 50)],
    ),
    "ncsn_fashion": (ROOT / "tests/data/trained/ncsn_fashion", [FULL, FAST]),
}


def make_sampler(source, method, evaluations, seed):
    """ "broken" is the fast method with half of its noise."""
    is_broken = method == "broken"
    sampler = Sampler(
        source, seed=seed, method="fast" if is_broken else method, evaluations=evaluations
    )
    if is_broken:
        steps = [s._replace(noise=s.noise / 2, carry=s.carry / 2) for s in sampler.schedule.steps]
        sampler.schedule = replace(sampler.schedule, steps=steps)
    return sampler


def cache_path(sampler):
    return CACHE / f"{hashlib.sha256(repr(settings_of(sampler)).encode()).hexdigest()[:16]}.npy"


def draw(sampler):
    path = cache_path(sampler)
    if not path.exists():
        np.save(path, sampler.collect(range(SAMPLES)).numpy())
    return torch.from_numpy(np.load(path))


def plot(rows):
    figure = Figure(figsize=(10, 3), layout="constrained")
    for panel, model in zip(figure.subplots(1, len(MODELS)), MODELS, strict=True):
        for method in ("langevin", "fast", "consistent"):
            points = [
                (r["evaluations"], r["frechet"])
                for r in rows
                if (r["model"], r["method"]) == (model, method)
            ]
            if points:
                panel.scatter(*zip(*points, strict=True), label=method, s=14)
        panel.set(
            title=model,
            xscale="log",
            xlim=(15, 1500),
            ylim=(0, None),
            xlabel="evaluations",
            ylabel="Frechet distance",
        )
        panel.legend()
    figure.savefig(PICTURES / "quality_plot.png", dpi=80)


def summarise(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["method"], row["evaluations"]].append(row)
    for setting, runs in groups.items():
        columns = {
            name: [run[name] for run in runs]
            for name in ("frechet", "kernel", "precision", "recall")
        }
        cells = [f"{mean(v):.3g} ({min(v):.3g} to {max(v):.3g})" for v in columns.values()]
        print(" | ".join([*map(str, setting), f"{len(runs)} seeds", *cells]))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True)
@click.option("--seeds", default=3)
@click.option("--cached", is_flag=True, help="Score what has been drawn, and draw nothing.")
def main(data, only, seeds, cached):
    CACHE.mkdir(parents=True, exist_ok=True)
    judge, rows, shown = Judge(data, CACHE / "classifier.pt"), [], []

    def score(model, method, evaluations, seed, images):
        scores = {name: round(value, 3) for name, value in judge(images).items()}
        rows.append(
            {"model": model, "method": method, "evaluations": evaluations, "seed": seed} | scores
        )
        if seed == 0:
            shown.append(images[:SHOWN])

    for seed in range(seeds):
        score("training images", None, 0, seed, judge.training[seed * SAMPLES :][:SAMPLES])
    for model in only or MODELS:
        source, settings = MODELS[model]
        for (method, evaluations), seed in product(settings, range(seeds)):
            sampler = make_sampler(source, method, evaluations, seed)
            if not cached or cache_path(sampler).exists():
                score(model, method, len(sampler.schedule.steps), seed, draw(sampler))
    summarise(rows)
    if not only:
        lines = ",\n  ".join(map(json.dumps, rows))
        (RESULTS / "quality.json").write_text(
            f'{{"classifier accuracy": {judge.accuracy:.4f}, "rows": [\n  {lines}\n]}}\n'
        )
        save_grid(torch.cat(shown), PICTURES / "quality_grid.png", SHOWN)
        plot(rows)


if __name__ == "__main__":
    main()
