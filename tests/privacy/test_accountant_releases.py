"""The noise does not depend on the release of dp-accounting."""

import json
import math
import os
import sys
from pathlib import Path

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedminimax.privacy.accounting import Exposure
from tests.support import execute

EPSILON, DELTA, ROUNDS = 3, 1e-5, 50
# For each: how many are drawn, of how many, and whether by Poisson sampling.
SAMPLINGS = {"all": (20, 20, False), "most": (19, 20, False), "few": (2, 100, False), "poisson": (10, 100, True)}
PROGRAM = f"""
import importlib.metadata, json
from fedminimax.privacy import accounting
from fedminimax.privacy.accounting import Exposure

accounting.check_versions = lambda extra: None
found = {{name: Exposure(*each).multiplier({{1: {ROUNDS}}}, {EPSILON}, {DELTA}) for name, each in {SAMPLINGS}.items()}}
print(json.dumps([importlib.metadata.version("dp-accounting"), found]))
"""


def exact_multiplier():
    """Balle and Wang (2018), theorem 8. The rounds add up to one release with 1/√rounds of the noise."""

    def delta_of(sigma):
        half, shift = 1 / (2 * sigma), EPSILON * sigma
        return norm.cdf(half - shift) - math.exp(EPSILON) * norm.cdf(-half - shift)

    return math.sqrt(ROUNDS) * brentq(lambda sigma: delta_of(sigma) - DELTA, 0.1, 100)


def multipliers():
    return {name: Exposure(*each).multiplier({1: ROUNDS}, EPSILON, DELTA) for name, each in SAMPLINGS.items()}


def test_without_sampling_the_noise_is_that_of_the_gaussian_mechanism():
    assert multipliers()["all"] == pytest.approx(exact_multiplier(), rel=1e-3)


@pytest.mark.slow
def test_the_next_release_gives_the_same_noise():
    """0.7.0 halves the multiplier of an unsampled release by itself. Only its own pins keep it out of the range."""
    install = ["install", "--no-deps", "--no-compile", "--target", "next", "dp-accounting==0.7.0"]
    result = execute(sys.executable, "-m", "pip", *install, "--disable-pip-version-check")
    assert result.returncode == 0, result.stderr

    path = os.pathsep.join([str(Path("next").absolute()), os.environ["PYTHONPATH"]])
    result = execute(sys.executable, "-c", PROGRAM, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    version, found = json.loads(result.stdout)
    assert version == "0.7.0"
    assert found["all"] == pytest.approx(exact_multiplier(), rel=1e-3)
    assert found == pytest.approx(multipliers(), rel=1e-9)
