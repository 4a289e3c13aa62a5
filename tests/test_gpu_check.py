import shlex

from bench.gpu_check import ROOT, STAGES, run_stages


def test_it_carries_on_after_a_failure_and_a_hang(tmp_path):
    stages = {
        "bad": (60, "echo oops; exit 3"),
        "stuck": (0.2, "sleep 600"),
        "good": (60, "echo fine"),
    }
    assert not run_stages(stages, tmp_path, 300)
    report = (tmp_path / "report.md").read_text()
    for part in ("bad: FAILED (3)", "oops", "stuck: OUT OF TIME", "good: passed", "fine"):
        assert part in report


def test_its_stages_name_files_that_exist():
    words = [word for _, command in STAGES.values() for word in shlex.split(command)]
    paths = [word for word in words if word.startswith("tests/")]
    paths += [word.replace(".", "/") + ".py" for word in words if word.startswith("bench.")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
