"""`sample(model, n=1000)` on the CIFAR-10 network, and its set-up time.

python -m bench.headline [BACKEND]
"""

import sys
import time

import ncsn_fast
from bench.workloads import WORKLOADS


def main(backend=None):
    model = WORKLOADS["cifar10"].model()
    calls = {
        "first call, of 10 steps (set-up)": {"steps_per_level": 1},
        "second call, of 10 steps": {"steps_per_level": 1},
        "the published chain of 1000 steps": {"steps_per_level": 100},
        "method='fast'": {"steps_per_level": 100, "method": "fast"},
    }
    for title, options in list(calls.items())[: 2 if "--set-up-only" in sys.argv else None]:
        start = time.perf_counter()
        ncsn_fast.sample(model, 1000, seed=0, backend=backend, progress=False, **options)
        print(f"{title}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main(*(word for word in sys.argv[1:] if not word.startswith("--")))
