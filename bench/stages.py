"""Runs groups of commands within a time budget, and keeps a report of them up to date."""

import json
import os
import resource
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from bench.figures import DEADLINE_VARIABLE, figures_in, with_ratios

ROOT = Path(__file__).parents[1]
GROUP_SHARE = 0.75  # of the time left, so that a hang in one group leaves some for the next
SHORTEST_GROUP = 15  # seconds; importing torch takes a third of that
# An interrupt makes Python and pytest print their tracebacks. An abort does it for a stuck call.
STOP_SIGNALS = (signal.SIGINT, signal.SIGABRT)
GRACE = 4  # seconds after each of those


def _prepare_child():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Stage:
    """One command, in a process group of its own."""

    def __init__(self, command, environment):
        self.start, self.status = time.monotonic(), None
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            shlex.split(command),
            cwd=ROOT,
            env=environment | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            process_group=0,
            preexec_fn=_prepare_child,
        )

    def is_running(self):
        code = self.process.poll()
        if code is not None:
            self.conclude("passed" if code == 0 else f"FAILED ({code})")
        return code is None

    def conclude(self, verdict):
        self.status = self.status or f"{verdict}, {time.monotonic() - self.start:.0f} s"

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def finish(self):
        """End all of its processes, and return what they printed."""
        self.send(signal.SIGKILL)
        self.process.wait()
        with self.output:
            self.output.seek(0)
            return self.output.read().replace(str(ROOT), ".")


def run_group(commands, seconds, environment):
    """Run the commands side by side. Returns each one's status and log, by name."""
    environment = environment | {DEADLINE_VARIABLE: str(time.time() + seconds)}
    stages = {name: Stage(command, environment) for name, command in commands.items()}

    def still_running_after(wait):
        end = time.monotonic() + wait
        while (
            running := [s for s in stages.values() if s.is_running()]
        ) and time.monotonic() < end:
            time.sleep(0.05)
        return running

    try:
        late = still_running_after(seconds)
        for number in STOP_SIGNALS:
            for stage in late:
                stage.conclude("INTERRUPTED")
                stage.send(number)
            late = still_running_after(GRACE)
    finally:
        logs = {name: stage.finish() for name, stage in stages.items()}
    return {name: (stage.status, logs[name]) for name, stage in stages.items()}


def run_groups(groups, out, seconds, environment):
    """Run the groups in order, and print the figures last. Returns whether all that ran passed."""
    deadline, results = time.monotonic() + seconds, {}
    out.mkdir(parents=True, exist_ok=True)
    for group in groups:
        left = deadline - time.monotonic() - GRACE * len(STOP_SIGNALS)
        limit = left if group is groups[-1] else GROUP_SHARE * left
        if limit < SHORTEST_GROUP:
            results |= {name: (f"not reached: use --only {name}", "") for name in group}
        else:
            results |= run_group(group, limit, environment)
        for name in group:
            print(f"{name}: {results[name][0]}", flush=True)
        table = _write_report(results, out)
    print(f"\n{table}\n\nThe logs are in {out / 'report.md'}")
    return not any(status.startswith(("FAILED", "INTERRUPTED")) for status, _ in results.values())


def _write_report(results, out):
    """Returns the table of figures."""
    figures = with_ratios([figure for _, log in results.values() for figure in figures_in(log)])
    rows = [f"| {figure['name']} | {figure['value']:g} | {figure['unit']} |" for figure in figures]
    table = "\n".join(["| Figure | Value | Unit |", "| --- | --- | --- |", *rows])
    statuses = "\n".join(f"- {name}: {status}" for name, (status, _) in results.items())
    logs = [f"## {name}\n\n```\n{log}\n```" for name, (_, log) in results.items() if log]
    (out / "report.md").write_text("\n\n".join(["# GPU check", table, statuses, *logs]) + "\n")
    (out / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
    return table
