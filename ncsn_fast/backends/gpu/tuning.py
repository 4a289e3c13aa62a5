"""Keep the fastest right candidate for each kind of layer, and remember it on disk."""

import hashlib
import math
import os
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
import triton

import ncsn_kernels
from ncsn_fast.backends.failures import context_is_lost, is_out_of_memory, whole_error
from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.gpu.binding import Binding, Chooser
from ncsn_fast.backends.gpu.bound_conv import BoundConv
from ncsn_fast.backends.gpu.candidates import Candidate, Card, candidates_for
from ncsn_fast.backends.gpu.compiling import compile_in_parallel, needed_compilations
from ncsn_fast.backends.gpu.graphs import capture_lock
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.backends.program import Action
from ncsn_fast.files import atomic_write
from ncsn_fast.progress import setup_bar

_winners: dict[Path, str] = {}  # the cache's entries that this process has read or written


def describe(bound: BoundConv) -> str:
    """Name the kind of layer, by all that decides which candidate wins except the batch size."""
    conv, own, next_prologue = bound.conv, bound.own_prologue, bound.next_prologue
    parts = {
        f"{conv.source.channels}x{conv.source.height}x{conv.source.width}": True,
        f"to {conv.target.channels}, {conv.kernel}x{conv.kernel}": True,
        f"dilation {conv.dilation}": conv.dilation > 1,
        "own norm": own and own.norm,
        f"own {conv.before}": own and own.activation,
        "fp8": bound.convolution.scales is not None,
        "circular": conv.circular,
        "halved": conv.halve,
        f"+{len(conv.residuals)}": conv.residuals,
        "scaled": conv.scale != 1,
        "in two maps": bound.convolution.appended is not None,
        "activated": conv.after,
        "statistics": conv.emits_statistics,
        "into fp32": bound.epilogue.target.dtype == torch.float32,
        "unstored": not bound.epilogue.stores,
        "then norm": next_prologue and next_prologue.norm,
        f"then {bound.epilogue.activation}": next_prologue and next_prologue.activates,
        "for fp8": next_prologue and next_prologue.prepared.dtype == E4M3,
    }
    return " ".join(text for text, applies in parts.items() if applies)


def tune(binding: Binding, card: Card) -> Chooser:
    """Compile the binding's kernels, and time the candidates of each kind of layer not yet known.

    Returns the function that gives each layer's winner.
    """
    if binding.first_rows.is_cpu:  # the interpreter compiles nothing, and its times mean nothing
        return lambda bound, card: candidates_for(bound, card)[0]
    launches, untuned = contenders(binding, card)
    with capture_lock:  # only our kernels are skipped here, so cuDNN runs and searches
        compilations = needed_compilations(launches)
    compile_in_parallel(compilations)
    for bound in setup_bar("timing kernels", untuned):
        best_candidate(bound, card)
    return best_candidate


def contenders(binding: Binding, card: Card) -> tuple[list[Action], list[BoundConv]]:
    """Return every launch that tuning or the program may make, and the layers to tune.

    There is one such layer for each kind that has no winner yet.
    """
    untuned: dict[str, BoundConv] = {}

    def contender(rank: int, bound: BoundConv, card: Card) -> Candidate:
        if winner := _remembered(bound, card):
            return winner
        untuned[describe(bound)] = bound
        return candidates_for(bound, card)[: rank + 1][-1]

    stages = binding.launches(card, partial(contender, 0))
    most = max((len(candidates_for(bound, card)) for bound in untuned.values()), default=1)
    for rank in range(1, most):
        stages += binding.launches(card, partial(contender, rank))
    return [launch for stage in stages for launch in stage], list(untuned.values())


def best_candidate(bound: BoundConv, card: Card) -> Candidate:
    if winner := _remembered(bound, card):
        return winner
    with capture_lock:
        seconds = measure(bound, card)
    winner, path = min(seconds, key=seconds.__getitem__), _cache_entry(bound, card)
    _winners[path] = str(winner)
    with suppress(OSError), atomic_write(path, durable=False) as file:  # it is only a cache
        file.write(_winners[path].encode())
    return winner


def measure(bound: BoundConv, card: Card) -> dict[Candidate, float]:
    """Time each candidate that gives the right result, in seconds, and warn of the others."""
    trial, seconds, faults = Trial(bound, card), {}, {}
    for candidate in candidates_for(bound, card):
        try:
            if trial.is_right(candidate):
                seconds[candidate] = trial.seconds(candidate)
            else:
                faults[candidate] = "its result is wrong"
        except Exception as error:
            if is_out_of_memory(error) or context_is_lost(bound.convolution.source.device):
                raise
            faults[candidate] = whole_error(error)
    causes = "".join(f"\n'{candidate}': {fault}" for candidate, fault in faults.items())
    if not seconds:
        raise RuntimeError(f"no kernel is right for the layer {describe(bound)}:{causes}")
    if faults:
        warnings.warn(f"ncsn_fast leaves out these kernels on {card.name}:{causes}", stacklevel=1)
    return seconds


def _remembered(bound: BoundConv, card: Card) -> Candidate | None:
    path = _cache_entry(bound, card)
    if path not in _winners:
        with suppress(OSError):
            _winners[path] = path.read_text(errors="replace")
    return next((c for c in candidates_for(bound, card) if str(c) == _winners.get(path)), None)


def _cache_entry(bound: BoundConv, card: Card) -> Path:
    source, candidates = bound.convolution.source, candidates_for(bound, card)
    batch_class = round(2 * math.log2(len(source))), -(-len(source) // card.multiprocessors)
    key = repr((_software(), card, source.dtype, batch_class, describe(bound), candidates))
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root)) / "ncsn_fast" / "tuning"


@cache
def _software() -> str:
    """The part of the cache's key that changes with torch, Triton or the GPU code."""
    folders = Path(ncsn_kernels.__file__).parent, Path(__file__).parent
    paths = [path for folder in folders for path in (*folder.glob("*.py"), *folder.glob("cuda/*"))]
    code = b"".join(path.read_bytes() for path in sorted(paths))
    return f"{torch.__version__} {triton.__version__} {hashlib.sha256(code).hexdigest()}"
