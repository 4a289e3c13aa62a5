"""Collects every benchmark's figures into one table, and saves it as data."""

import json
from pathlib import Path

import pytest
import torch

from bench import machine
from bench.workloads import UNETS, WORKLOADS

ROWS = []
ROUNDS = 3


def pytest_addoption(parser):
    parser.addoption("--workloads", default="cifar10,cifar10-batch1", help="names, or all")
    parser.addoption("--unets", default="all", help="names, or all")
    parser.addoption("--results", type=Path, help="where to save the figures, as JSON")


def pytest_generate_tests(metafunc):
    for argument, option, known in (("name", "--workloads", WORKLOADS), ("unet", "--unets", UNETS)):
        if argument in metafunc.fixturenames:
            names = metafunc.config.getoption(option)
            metafunc.parametrize(
                argument, known if names == "all" else names.split(","), scope="module"
            )


@pytest.fixture
def timed(benchmark, request):
    """`timed(group, contender, action, units)` adds a row: the median round, in ms a unit."""

    def measure(group, contender, action, units=1, memory=None, warm=False, **figures):
        def finished():
            action()
            if torch.cuda.is_available():
                torch.cuda.synchronize()

        benchmark.group = group
        if not warm:
            finished()
        if memory:
            memory.reset()
        benchmark.pedantic(finished, rounds=ROUNDS)
        seconds = benchmark.stats["median"] / units
        row = {"group": group, "contender": contender, "ms": 1000 * seconds}
        row |= {key: value(seconds) if callable(value) else value for key, value in figures.items()}
        row |= {"peak MB": memory.megabytes} if memory else {}
        ROWS.append({k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()})
        if path := request.config.getoption("--results"):  # now, so that a timeout keeps it
            rows = ",\n  ".join(map(json.dumps, ROWS))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(
                f'{{"machine": {json.dumps(machine.describe())},\n "rows": [\n  {rows}\n]}}\n'
            )

    return measure


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ms a unit of work, and as a multiple of the group's first row")
    first = {}
    for row in ROWS:
        group, contender, ms, *_ = row.values()
        ratio = ms / first.setdefault(group, ms)
        rest = "  ".join(f"{key} {value}" for key, value in list(row.items())[3:])
        terminalreporter.line(f"{group:<24}{contender:<32}{ms:>10.4g} {ratio:6.2f}x  {rest}")
