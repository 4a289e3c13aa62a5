"""Requests past a limit are refused before they use time or memory."""

import resource
import sys

import numpy as np
import pytest

from tests.helpers import COMMAND, run

ALIASES = ["a0: &a0 {x: 1}", *(f"a{k}: &a{k} {{<<: [{f'*a{k - 1}, ' * 9}]}}" for k in range(1, 30))]
CONFIGS = {
    "aliases": ("\n".join(ALIASES), "over 100,000 values"),
    "nesting": ("[" * 100_000, "over 32 deep"),
    "size": ("- 1\n" * 10**6, "larger than 256 KiB"),
    "levels": ("model: {sigma_begin: 9, sigma_end: 1, num_classes: 1e12}", "limit of 100,000"),
}


def capped(cpu_seconds, gigabytes):
    def apply():
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)

    return apply


@pytest.mark.parametrize(
    "line",
    [
        "sample fashion --out a --n 10000001",
        "sample fashion --out a --n 1 --method fast --evaluations 20000000",
        "sample fashion --out a --n 1 --sigmas 50:0.01:1000000000",
        "inpaint fashion . --mask . --out a --completions 1000000000",
    ],
)
def test_the_command_line_refuses_within_a_second(line, tmp_path):
    done = run(*COMMAND, *line.split(), check=False, cwd=tmp_path, preexec_fn=capped(1, 0.2))
    (message,) = done.stderr.splitlines()
    assert line.split()[-2] in message
    assert not list(tmp_path.iterdir())


def test_the_library_refuses_within_a_second_each(tmp_path):
    for name, (text, _) in CONFIGS.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "x.npy", np.zeros((20, 1, 4, 4), np.float32))
    script = f"""
import signal, pytest, torch, ncsn_fast
from pathlib import Path
from ncsn_fast.sampling.to_disk.inpaint_files import inpainting_job
from ncsn_fast.sampling.inpainting import Inpainting
from tests.helpers import tiny

def refused(words, call, *arguments, **options):
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # a second of CPU time ends the process
    with pytest.raises((ValueError, MemoryError), match=words):
        call(*arguments, **options)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)

model, mask = tiny(), torch.arange(4) < 2
torch.save(dict(model.named_parameters()), "weights.pt")
task = Inpainting(model, "x.npy", mask, completions=10**6, first=0, device="cpu")
for name, words in { {name: words for name, (_, words) in CONFIGS.items()} }.items():
    refused(words, ncsn_fast.load, "weights.pt", name)
refused("draw them in parts", ncsn_fast.sample, model, 10**12, device="cpu")
refused("completions must be under", ncsn_fast.inpaint, model, "x.npy", mask, completions=10**9)
refused("limit of 10,000,000", inpainting_job, task, Path("out"))
print("refused")
"""
    done = run(sys.executable, "-c", script, cwd=tmp_path, preexec_fn=capped(120, 3))
    assert done.stdout == "refused\n"
