"""Compiles a small network's kernels in parallel. It needs a process with the interpreter off."""

import warnings

import triton

from ncsn_fast.backends.gpu.candidates import candidates_for
from ncsn_fast.backends.gpu.compiling import compile_in_parallel, needed_compilations
from ncsn_fast.backends.gpu.launches import launches_for
from ncsn_fast.backends.gpu.tuning import contenders
from ncsn_fast.backends.program import run_all
from ncsn_fast.models.architecture import Architecture
from testbed.offline import CARDS, all_launches, compiling_for, meta_binding
from testbed.workloads import plan_of

CARD = CARDS[90]


def check():
    """Afterwards tuning and the program find every kernel cached, but the one that failed."""
    binding = meta_binding(plan_of(Architecture(1, 8), 1, 4, 4))
    compiled = []
    triton.knobs.compilation.listener = lambda metadata, cache_hit, **_: (
        cache_hit or compiled.append(metadata["name"])
    )
    with compiling_for(CARD):
        launches, untuned = contenders(binding, CARD)
        first, *rest = needed_compilations(launches)
        filters = list(warnings.filters)
        compile_in_parallel([lambda: 1 / 0, *rest])
        assert warnings.filters == filters
        assert len(compiled) == len(rest) > 5
        compiled.clear()
        for bound in untuned:
            for candidate in candidates_for(bound, CARD):
                run_all(launches_for(bound, candidate, CARD)[0])
        run_all(all_launches(binding, CARD, lambda bound, card: candidates_for(bound, card)[-1]))
        assert compiled == [first().name] == ["ingest_kernel"]
        assert needed_compilations(launches) == []


if __name__ == "__main__":
    check()
    print("checked")
