"""The choice among candidates, with made-up times."""

import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from ncsn_fast import FallbackWarning
from ncsn_fast.backends import choice
from ncsn_fast.backends.gpu import tuning
from ncsn_fast.backends.gpu.backend import TritonBackend
from ncsn_fast.backends.gpu.candidates import CUDNN, MEDIUM, SMALL
from ncsn_fast.backends.gpu.trial import Trial
from ncsn_fast.models.architecture import Architecture
from testbed.offline import CARDS, bound_layer, meta_binding
from testbed.workloads import plan_of


def a_layer():
    return bound_layer(meta_binding(plan_of(Architecture(3, 16), 4, 8, 8)), "res1.0.conv1")


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """MEDIUM would be the fastest, but is wrong. Returns the candidates that have been timed."""
    calls, seconds = [], {MEDIUM: 1, SMALL: 2, CUDNN: 3}
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(tuning, "candidates_for", lambda bound, card: list(seconds))
    monkeypatch.setattr(Trial, "__init__", lambda self, bound, card: None)
    monkeypatch.setattr(Trial, "is_right", lambda self, candidate: candidate != MEDIUM)
    monkeypatch.setattr(Trial, "seconds", lambda self, c: calls.append(c) or seconds[c])
    return calls


def test_the_fastest_right_candidate_is_kept_on_disk(timed):
    bound = a_layer()
    with pytest.warns(UserWarning, match="result is wrong"):
        assert tuning.best_candidate(bound, CARDS[90]) == SMALL
    tuning._winners.clear()
    assert tuning.best_candidate(bound, CARDS[90]) == SMALL
    assert timed == [SMALL, CUDNN]

    (entry,) = tuning.cache_folder().iterdir()
    entry.write_bytes(b"\xff damaged")
    tuning._winners.clear()
    with pytest.warns(UserWarning, match="result is wrong"):
        assert tuning.best_candidate(bound, CARDS[90]) == SMALL
    with pytest.warns(UserWarning, match="A100"):
        tuning.best_candidate(bound, CARDS[80])
    assert len(timed) == 6


@pytest.mark.parametrize(
    ("capability", "failure", "cause"),
    [((7, 5), None, "Ampere"), ((9, 0), OSError("no gcc"), "cannot build its launcher.*no gcc")],
)
def test_a_card_that_triton_cannot_use_gets_torch(capability, failure, cause, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(choice, "import_module", mock.Mock(side_effect=failure))
    with pytest.warns(FallbackWarning) if failure else nullcontext():
        chosen = choice.choose(torch.device("cuda"), None, "fp16")
    assert chosen.backend == "torch"
    assert re.search(cause, chosen.reason)


def test_an_image_past_32_bit_offsets_is_refused():
    backend = TritonBackend(torch.device("meta"), "fp16")
    backend.check_plan(plan_of(Architecture(1, 16), 1, 2**13, 2**13))
    with pytest.raises(ValueError, match=r"limit of 2\^30"):
        backend.check_plan(plan_of(Architecture(1, 16), 1, 2**13, 2**13 + 2))


def test_running_out_of_memory_is_not_held_against_a_candidate(timed, monkeypatch):
    def fail(self, candidate):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trial, "is_right", fail)
    with pytest.raises(torch.OutOfMemoryError):
        tuning.best_candidate(a_layer(), CARDS[90])
