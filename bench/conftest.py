"""The benchmarks' options, and the figures that they add to pytest-benchmark's JSON."""

import pytest
import torch

from bench import machine
from testbed.workloads import UNETS, WORKLOADS

ROUNDS = 3


def pytest_addoption(parser):
    parser.addoption("--workloads", default="cifar10,cifar10-batch1", help="names, or all")
    parser.addoption("--unets", default="all", help="names, or all")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info |= machine.describe()


def pytest_generate_tests(metafunc):
    for argument, option, known in (("name", "--workloads", WORKLOADS), ("unet", "--unets", UNETS)):
        if argument in metafunc.fixturenames:
            names = metafunc.config.getoption(option)
            metafunc.parametrize(
                argument, known if names == "all" else names.split(","), scope="module"
            )


@pytest.fixture
def timed(benchmark):
    """`timed(group, contender, action, units)` times an action that does so many units of work.

    The contenders of a group must do the same work, or the standard table would misrank them.
    """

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
        extra = {"contender": contender, "ms a unit": 1000 * seconds}
        extra |= {
            key: value(seconds) if callable(value) else value for key, value in figures.items()
        }
        benchmark.extra_info |= extra | ({"peak MB": memory.megabytes} if memory else {})

    return measure
