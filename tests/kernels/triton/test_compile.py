import sys

import pytest

from ncsn_fast.compiler.summary import unfused_flops
from testbed.offline import CARDS
from testbed.workloads import UNETS
from tests.helpers import exhaustive_but, run
from tests.kernels.triton.check_workloads import ALL_WORKLOADS, likeliest_launches


@pytest.mark.slow
@pytest.mark.parametrize("capability", exhaustive_but([90], CARDS))
def test_machine_code(capability):
    module = "tests.kernels.triton.check_machine_code"
    assert (
        "cudnn"
        in run(sys.executable, "-m", module, capability, env={"TRITON_INTERPRET": None}).stdout
    )


@pytest.mark.slow
def test_a_first_call_compiles_all_of_its_kernels_ahead(tmp_path):
    empty = {
        "TRITON_INTERPRET": None,
        "TRITON_CACHE_DIR": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    assert (
        run(sys.executable, "-m", "tests.kernels.triton.check_compiling", env=empty).stdout
        == "checked\n"
    )


@pytest.mark.parametrize("name", ALL_WORKLOADS)
@pytest.mark.slow
def test_every_workload_plans_onto_our_kernels(name):
    plan, launches = likeliest_launches(ALL_WORKLOADS[name])
    modules = [
        launch.func.__module__
        for launch in launches
        if launch.func.__name__ not in ("copy_", "attend")
    ]
    assert all(module.startswith("ncsn_kernels.") for module in modules)
    assert modules.count("ncsn_kernels.conv") == len(plan.convs)
    assert unfused_flops(plan)["conv2d"] < 0.02 * plan.flops * plan.images


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_u_nets_and_the_odd_workloads_compile():
    """`test_machine_code` compiles the CIFAR-10 networks, which the other workloads are like."""
    module, names = "tests.kernels.triton.check_workloads", [*UNETS, "bundled", "lidar"]
    report = run(sys.executable, "-m", module, *names, env={"TRITON_INTERPRET": None}).stdout
    assert len(report.splitlines()) == len(names)
