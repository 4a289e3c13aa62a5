"""`sample(model, n=1000)` on the CIFAR-10 network, and its set-up time.

python -m bench.headline [--backend NAME] [--precision NAME] [--set-up-only]
"""

import time

import click

import ncsn_fast
from bench.workloads import WORKLOADS


@click.command(help=__doc__)
@click.option("--backend")
@click.option("--precision")
@click.option("--set-up-only", is_flag=True)
def main(set_up_only, **engine):
    model = WORKLOADS["cifar10"].model()
    calls = {
        "first call, of 10 steps (set-up)": {"steps_per_level": 1},
        "second call, of 10 steps": {"steps_per_level": 1},
        "the published chain of 1000 steps": {"steps_per_level": 100},
        "method='fast'": {"steps_per_level": 100, "method": "fast"},
    }
    for title, options in list(calls.items())[: 2 if set_up_only else None]:
        start = time.perf_counter()
        ncsn_fast.sample(model, 1000, seed=0, progress=False, **engine, **options)
        print(f"{title}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main()
