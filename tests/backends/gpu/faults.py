"""Faults to plant in the GPU back end, each where only the whole step's self-test can see it."""

from ncsn_fast.backends.gpu import backend, binding, launches
from ncsn_kernels.langevin import langevin
from ncsn_kernels.resize import resize

_launch_counts = {}
CAUSE = "line one of the cause\nline two"


def _halved(launcher, written):
    """The launcher, with the argument at position `written` halved after it."""

    def launch(*arguments):
        launcher(*arguments)
        arguments[written].mul_(0.5)

    return launch


def _halved_update(output, x, **state):
    langevin(output, x, **state)
    x.mul_(0.5)


def _racing(source, target):
    """Each launch differs from the last, by less than any tolerance would catch."""
    if target.device not in _launch_counts:
        _launch_counts[target.device] = target.new_zeros(())
    resize(source, target)
    target.mul_(1 + 2e-3 * _launch_counts[target.device].add_(1).remainder_(2))


def _does_not_compile(*arguments):
    raise SyntaxError("the kernel does not compile") from TypeError(CAUSE)


# name: (module, launcher, its replacement, words of the message)
FAULTS = {
    "ingest": (binding, "ingest", _halved(binding.ingest, 1), "% off"),
    "pool": (binding, "pool", _halved(binding.pool, 1), "% off"),
    "resize": (binding, "resize", _halved(binding.resize, 1), "% off"),
    "prologue": (launches, "prologue", _halved(launches.prologue, 1), "% off"),
    "langevin": (backend, "langevin", _halved_update, "Langevin update is off"),
    "no output": (binding, "resize", lambda source, target: target.fill_(float("nan")), "nan% off"),
    "race": (binding, "resize", _racing, "changes from run to run"),
    "compiler": (binding, "pool", _does_not_compile, f"not compile\ncaused by TypeError: {CAUSE}"),
}


def plant(monkeypatch, name):
    """Returns the words that the error must hold."""
    module, launcher, replacement, words = FAULTS[name]
    monkeypatch.setattr(module, launcher, replacement)
    return words
