"""What `help` and the reference show of the public names."""

import inspect
import re
import sys
from typing import get_args

import pytest

import ncsn_fast
from ncsn_fast import names, score_matching
from ncsn_fast.backends.choice import BACKENDS
from ncsn_fast.backends.interface import DTYPES
from ncsn_fast.checkpoint.published import RELEASES
from ncsn_fast.models.architecture import ACTIVATIONS, INPUT_TRANSFORMS, STAGES
from ncsn_fast.sampling.methods import LANGEVIN_METHODS, SIGMA_METHODS
from ncsn_fast.training.new_ncsnpp import BLOCKS
from ncsn_fast.training.recipe import NCSNPP_PRESETS, SETTINGS
from tests.helpers import run

EXPORTED = [getattr(ncsn_fast, name) for name in ncsn_fast.__all__]
METHODS = [f for name, f in vars(score_matching).items() if not name.startswith("_")]
FUNCTIONS = [f for f in EXPORTED + METHODS if inspect.isfunction(f)]


def described(function):
    return set(re.findall(r"^    ([a-z_]+): ", inspect.getdoc(function), re.M))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_option_is_named_typed_and_described(function):
    parameters = inspect.signature(function).parameters
    assert all(p.kind != p.VAR_KEYWORD and p.annotation != p.empty for p in parameters.values())
    defers = "arguments are as for `sample`" in function.__doc__
    inherited = described(ncsn_fast.sample) if defers else set()
    assert parameters.keys() - inherited <= described(function) <= parameters.keys()


def test_train_takes_every_setting_of_a_recipe():
    assert inspect.signature(ncsn_fast.train).parameters.keys() >= SETTINGS


def test_the_names_of_options_are_those_that_the_code_knows():
    known = {
        names.Method: [*LANGEVIN_METHODS, *SIGMA_METHODS],
        names.Precision: DTYPES,
        names.BackendName: BACKENDS,
        names.Activation: ACTIVATIONS,
        names.InputTransform: filter(None, INPUT_TRANSFORMS),
        names.Depth: [*STAGES, *BLOCKS],
        names.Preset: [*RELEASES, *NCSNPP_PRESETS],
    }
    for literal, values in known.items():
        assert set(get_args(literal)) == set(values)


@pytest.mark.slow
def test_a_plain_import_reaches_every_name_and_does_not_wait_for_torch():
    script = (
        "import sys, ncsn_fast; assert 'torch' not in sys.modules;"
        "print(ncsn_fast.score_matching.exact_loss.__name__); from ncsn_fast import *"
    )
    assert run(sys.executable, "-c", script).stdout == "exact_loss\n"
