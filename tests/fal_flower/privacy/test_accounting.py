"""Epsilons against reference values, and against the Gaussian mechanism's exact formula."""

import math
import subprocess
import sys

import pytest
from scipy.stats import norm

from fal_flower.privacy.accounting import Charge, epsilon, noise_for
from fal_flower.support.errors import InputError


@pytest.mark.parametrize(
    ("charge", "expected"),
    [
        (Charge(1, 1, 1), 4.3874),
        (Charge(1.5, 0.04, 2249), 6.7774),
        (Charge(1.3, 0.004, 3750), 0.8436),
    ],
)
def test_the_prv_accountants_values(charge, expected):
    assert epsilon([charge], 1e-5) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("charges", [[(1, 100)], [(2, 3), (5, 40)], [(0.1, 30)]])
def test_without_sampling_it_never_understates_the_exact_epsilon(charges):
    """Balle and Wang 2018, Theorem 8."""
    found = epsilon([Charge(noise, 1.0, count) for noise, count in charges], 1e-5)
    mu = math.sqrt(sum(count / noise**2 for noise, count in charges))

    def delta(eps):
        return norm.cdf(mu / 2 - eps / mu) - math.exp(eps + norm.logcdf(-mu / 2 - eps / mu))

    assert delta(found) <= 1e-5 < delta(0.8 * found)


def test_the_callers_logging_is_left_alone():
    program = (
        "import logging; from fal_flower.privacy.accounting import *;"
        "epsilon([Charge(1, 1, 1)], 1e-5); print(logging.root.handlers, logging.root.level)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 30\n"


def test_the_noise_is_the_least_that_keeps_the_budget():
    def charges(noise):
        return [Charge(noise, 0.05, 200)]

    noise = noise_for(2, 1e-5, charges)
    assert epsilon(charges(noise), 1e-5) <= 2 < epsilon(charges(noise - 0.011), 1e-5)
    with pytest.raises(InputError, match="dp-epsilon"):
        noise_for(1e-6, 1e-5, charges)
