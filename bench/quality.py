"""Sample quality against evaluations, on Fashion-MNIST models.

    python -m bench.quality DATA [--only MODEL]... [--seeds K]

DATA holds Fashion-MNIST's four .gz files. Samples are kept in build/quality, so a run resumes.
With --cached, a setting whose samples are not there keeps the scores that were saved for it.
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import click
import numpy as np
import torch
from matplotlib.figure import Figure

from bench.judge import Judge
from bench.machine import RESULTS
from ncsn_fast.data.pictures import save_grid
from ncsn_fast.sampling.sampler import Sampler
from ncsn_fast.sampling.to_disk.record import settings_of

ROOT = Path(__file__).parents[1]
CACHE, PICTURES, SCORES = ROOT / "build/quality", ROOT / "docs/images", RESULTS / "quality.json"
SAMPLES, SHOWN = 1000, 16


class Setting(NamedTuple):
    method: str  # "broken" is the fast method with half of its noise
    evaluations: int | None = None
    fp8: bool = False  # as the torch back end rounds it


FULL, FAST, FAST_FP8 = Setting("langevin"), Setting("fast"), Setting("fast", fp8=True)
MODELS = {  # name: (where it is, its settings)
    "bundled": ("fashion", [FULL, Setting("fast", 103), FAST]),
    "ncsnv2_fashion": (
        ROOT / "tests/files/trained/ncsnv2_fashion",
        [
            *(FULL, Setting("fast", 100), FAST, FAST_FP8, Setting("fast", 25)),
            *(Setting("consistent"), Setting("consistent", 50), Setting("broken")),
        ],
    ),
    "ncsn_fashion": (ROOT / "tests/files/trained/ncsn_fashion", [FULL, FAST, FAST_FP8]),
    "ncsnpp_fashion": (
        ROOT / "tests/files/trained/ncsnpp_fashion",
        [Setting("predictor_corrector"), Setting("ancestral", 20), FAST],
    ),
}


def make_sampler(source, setting, seed):
    is_broken = setting.method == "broken"
    sampler = Sampler(
        source,
        seed=seed,
        method="fast" if is_broken else setting.method,
        evaluations=setting.evaluations,
        **({"precision": "fp8", "backend": "torch"} if setting.fp8 else {}),
    )
    if is_broken:
        steps = [s._replace(noise=s.noise / 2, carry=s.carry / 2) for s in sampler.schedule.steps]
        return sampler.changed(replace(sampler.schedule, steps=steps), None)
    return sampler


def cache_path(sampler):
    return CACHE / f"{hashlib.sha256(repr(settings_of(sampler)).encode()).hexdigest()[:16]}.npy"


def draw(sampler, count=SAMPLES):
    path = cache_path(sampler)
    if path.exists():
        return torch.from_numpy(np.load(path))[:count]
    images = sampler.collect(range(count))
    if count == SAMPLES:
        np.save(path, images.numpy())
    return images


def score(judge, source, setting, seed):
    images = draw(make_sampler(source, setting, seed))
    if not setting.fp8:
        return judge(images)
    twins = draw(make_sampler(source, setting._replace(fp8=False), seed))  # of the same noise
    distances = (images - twins).square().mean((1, 2, 3)).sqrt()
    return judge(images) | {"grey levels": 255 * distances.median().item()}


def plot(rows):
    figure = Figure(figsize=(12, 3), layout="constrained")
    for panel, model in zip(figure.subplots(1, len(MODELS)), MODELS, strict=True):
        for method in (
            "langevin",
            "fast",
            "fast, fp8",
            "consistent",
            "predictor_corrector",
            "ancestral",
        ):
            points = [
                (r["evaluations"], r["frechet"])
                for r in rows
                if (r["model"], r["method"]) == (model, method)
            ]
            if points:
                panel.scatter(*zip(*points, strict=True), label=method, s=14)
        panel.set_ymargin(0.6)  # room for the legend
        panel.set(
            title=model,
            xscale="log",
            xlim=(15, 1500),
            ylim=(0, None),
            xlabel="evaluations",
            ylabel="Frechet distance",
        )
        panel.legend(loc="best", fontsize="small")
    figure.savefig(PICTURES / "quality_plot.png", dpi=80)


def summarise(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["method"], row["evaluations"]].append(row)
    for setting, runs in groups.items():
        columns = {
            name: [run[name] for run in runs]
            for name in ("frechet", "kernel", "precision", "recall", "grey levels")
            if name in runs[0]
        }
        cells = [f"{mean(v):.3g} ({min(v):.3g} to {max(v):.3g})" for v in columns.values()]
        print(" | ".join([*map(str, setting), f"{len(runs)} seeds", *cells]))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True)
@click.option("--seeds", default=3)
@click.option("--cached", is_flag=True, help="Score only what has been drawn.")
def main(data, only, seeds, cached):
    CACHE.mkdir(parents=True, exist_ok=True)
    judge, rows = Judge(data, CACHE / "classifier.pt"), []
    saved = json.loads(SCORES.read_text())["rows"]

    def add(run, scores):
        rows.append(run | {name: round(value, 3) for name, value in scores.items()})

    for seed in range(seeds):
        run = {"model": "training images", "method": None, "evaluations": 0, "seed": seed}
        add(run, judge(judge.training[seed * SAMPLES :][:SAMPLES]))
    for model in only or MODELS:
        source, settings = MODELS[model]
        for setting, seed in product(settings, range(seeds)):
            sampler, method = make_sampler(source, setting, seed), setting.method
            run = {"model": model, "method": method + ", fp8" * setting.fp8}
            run |= {"evaluations": len(sampler.schedule.steps), "seed": seed}
            if cached and not cache_path(sampler).exists():
                rows += [row for row in saved if run.items() <= row.items()]
            else:
                add(run, score(judge, source, setting, seed))
    summarise(rows)
    if not only:
        lines = ",\n  ".join(map(json.dumps, rows))
        SCORES.write_text(
            f'{{"classifier accuracy": {judge.accuracy:.4f}, "rows": [\n  {lines}\n]}}\n'
        )
        shown = [judge.training[:SHOWN]] + [
            draw(make_sampler(source, setting, 0), SHOWN)
            for source, settings in MODELS.values()
            for setting in settings
        ]
        save_grid(torch.cat(shown), PICTURES / "quality_grid.png", SHOWN)
        plot(rows)


if __name__ == "__main__":
    main()
