"""Keep the fastest right candidate for each kind of layer, and remember it on disk."""

import hashlib
import math
import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import triton

import ncsn_kernels
from ncsn_fast.backends.fp8 import E4M3
from ncsn_fast.backends.gpu.candidates import Candidate, Card, candidates_for
from ncsn_fast.backends.gpu.graphs import capture_lock
from ncsn_fast.backends.gpu.site import Site
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.files import atomic_write

_chosen: dict[str, str] = {}


def describe(site: Site) -> str:
    """All that decides which candidate wins at a site, but the batch size."""
    conv, follower = site.conv, site.follower
    parts = {
        f"{conv.source.channels}x{conv.source.height}x{conv.source.width}": True,
        f"to {conv.target.channels}, {conv.kernel}x{conv.kernel}": True,
        f"dilation {conv.dilation}": conv.dilation > 1,
        "fp8": site.convolution.scales is not None,
        "circular": conv.circular,
        "halved": conv.halve,
        f"+{len(conv.residuals)}": conv.residuals,
        "activated": conv.activate_output,
        "statistics": conv.emits_statistics,
        "unstored": not site.epilogue.stores,
        "then norm": follower and follower.norm,
        f"then {site.epilogue.activation}": follower and follower.activates,
        "for fp8": follower and follower.prepared.dtype == E4M3,
    }
    return " ".join(text for text, applies in parts.items() if applies)


def best_candidate(site: Site, card: Card) -> Candidate:
    candidates = {str(candidate): candidate for candidate in candidates_for(site, card)}
    source = site.convolution.source
    if source.is_cpu:  # the interpreter's times mean nothing
        return next(iter(candidates.values()))
    batch_class = round(2 * math.log2(len(source))), -(-len(source) // card.multiprocessors)
    key = repr((_software(), card, source.dtype, batch_class, describe(site), list(candidates)))
    path = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    if key not in _chosen:
        with suppress(OSError):
            _chosen[key] = path.read_text(errors="replace")
    if _chosen.get(key) not in candidates:
        with capture_lock:
            seconds = measure(site, card)
        _chosen[key] = str(min(seconds, key=seconds.__getitem__))
        with suppress(OSError), atomic_write(path, durable=False) as file:  # it is only a cache
            file.write(_chosen[key].encode())
    return candidates[_chosen[key]]


def measure(site: Site, card: Card) -> dict[Candidate, float]:
    """The seconds that each right candidate takes."""
    trial, seconds = Trial(site, card), {}
    for candidate in candidates_for(site, card):
        try:
            fault = None if trial.is_right(candidate) else "its result is wrong"
        except (triton.TritonError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            fault = str(error).strip().rpartition("\n")[2]
        if fault is None:
            seconds[candidate] = trial.seconds(candidate)
        else:
            warnings.warn(
                f"ncsn_fast leaves out '{candidate}' on {card.name}: {fault}", stacklevel=1
            )
    if not seconds:
        raise RuntimeError(
            f"no kernel is right for the layer {describe(site)}: use backend='torch'"
        )
    return seconds


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root)) / "ncsn_fast" / "tuning"


@cache
def _software() -> str:
    folders = Path(ncsn_kernels.__file__).parent, Path(__file__).parent
    code = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return f"{torch.__version__} {triton.__version__} {hashlib.sha256(code).hexdigest()}"
