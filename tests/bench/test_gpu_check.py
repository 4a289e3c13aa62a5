import json
import shlex
import sys
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from bench import gpu_check, gpu_layers, headline, stages
from bench.figures import STEP_UNIT, figures_in
from testbed.workloads import WORKLOADS, ncsn
from tests.helpers import ROOT, environment_with, run


def python(code):
    return shlex.join([sys.executable, "-c", code])


def reporting(name, value):
    return f"from bench.figures import *; report({name!r}, {value}, STEP_UNIT)\n"


@pytest.mark.slow
def test_figures_and_tracebacks_survive_a_failure_and_a_hang(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stages, "GRACE", 1)
    monkeypatch.setattr(stages, "GROUP_SHARE", 0.01)
    monkeypatch.setattr(stages, "SHORTEST_GROUP", 1)
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    groups = [
        {
            "late": python(reporting("slow peer", 90) + "time.sleep(600)"),
            "stuck": python(deaf + "def deadlocked(): time.sleep(600)\ndeadlocked()"),
        },
        {"bad": python(reporting("ours", 40) + "1 / 0"), "good": python(reporting("peer", 60))},
    ]
    assert not stages.run_groups(groups, tmp_path, 300, environment_with())
    report = (tmp_path / "report.md").read_text()
    for part in ("late: INTERRUPTED", "KeyboardInterrupt", "stuck: INTERRUPTED", "in deadlocked"):
        assert part in report
    for part in ("bad: FAILED (1)", "ZeroDivisionError", "good: passed", "| slow peer | 90 |"):
        assert part in report
    ratio = {"name": "ours", "value": 1.5, "unit": "times as fast as peer"}
    assert json.loads((tmp_path / "figures.json").read_text())[-1] == ratio
    assert "| ours | 1.5 | times as fast as peer |" in capsys.readouterr().out


def test_the_report_goes_to_out_and_names_what_did_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.shutil, "which", lambda name: name)
    arguments = ["--only", "cudnn", "--seconds", "1"]
    result = CliRunner().invoke(gpu_check.main, arguments, env={"OUT": str(tmp_path)})
    assert result.exit_code == 0
    assert "use --only cudnn" in (tmp_path / "report.md").read_text()
    assert "headline" not in result.output


def test_its_stages_name_files_that_exist():
    words = [word for command in gpu_check.STAGES.values() for word in shlex.split(command)]
    paths = [word for word in words if word.startswith("tests/")]
    paths += [word.replace(".", "/") + ".py" for word in words if word.startswith("bench.")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "units"),
    [
        ("ours --n 1", ["s", STEP_UNIT, headline.ERROR_UNIT]),
        ("peer official --seconds 0", [STEP_UNIT, headline.ERROR_UNIT]),
        pytest.param(
            "peer compile-fp32 --seconds 0",
            [STEP_UNIT, headline.ERROR_UNIT],
            marks=pytest.mark.exhaustive,
        ),
        ("convolutions --seconds 0.01", ["us", "TFLOP/s"] * 2),
    ],
)
def test_the_headline_reports_its_figures_on_a_cpu(command, units):
    arguments = "--workload", "bundled-batch1", *command.split()
    printed = run(
        sys.executable, "-m", "bench.headline", *arguments, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    figures = figures_in(printed.stdout)
    assert [figure["unit"] for figure in figures] == units
    assert all(f["value"] < 1e-4 for f in figures if f["unit"] == headline.ERROR_UNIT)


@pytest.mark.gpu
def test_the_tables_of_layers_time_every_kind(monkeypatch):
    def table(*options):
        return (
            CliRunner().invoke(gpu_layers.main, ["mnist", *options], catch_exceptions=False).output
        )

    small = replace(WORKLOADS["mnist"], architecture=ncsn(1, 32), size=(8, 8), gpu_batch=2)
    monkeypatch.setitem(WORKLOADS, "mnist", small)
    candidates = table("--backend", "triton")
    assert candidates.count("cudnn 64x128") == candidates.count("\n      ") > 10
    if torch.cuda.get_device_capability() == (9, 0):
        assert table("--backend", "cuda").count("\n      cuda ") > 10
