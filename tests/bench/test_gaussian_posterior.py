"""`restore` against a posterior that is known exactly."""

import pytest

from bench.gaussian_posterior import compare_with_posterior
from tests.helpers import quick_then_slow


@pytest.mark.parametrize("is_linear", quick_then_slow([True, False], 1))
def test_a_gaussian_priors_posterior(is_linear):
    found = compare_with_posterior(is_linear, samples=200)
    assert found["error of the mean"] < 0.1
    assert 0.65 < found["spread"] < 0.75
