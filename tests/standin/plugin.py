"""`pytest -p tests.standin.plugin` gives the tests the stand-in, and also every program that they start.

A test fails if the stand-in has refused anything in it, even where the package caught the error and went on.
"""

import os
import tempfile
from pathlib import Path

import pytest

from tests.standin import LOG_VARIABLE

CHECKOUT = Path(__file__).parents[2]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    log = tempfile.NamedTemporaryFile(prefix="standin-")  # noqa: SIM115 - It is closed when pytest ends.
    early_config.add_cleanup(log.close)
    os.environ[LOG_VARIABLE] = log.name
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # tests/startup/sitecustomize.py imports the stand-in from there.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(CHECKOUT)]))
    from tests.standin.installation import install

    install()


def take_refusals():
    """Return what has been refused since the last call, in this process or in those that it started."""
    log = Path(os.environ[LOG_VARIABLE])
    refusals = list(dict.fromkeys(log.read_text().splitlines()))
    log.write_text("")
    return refusals


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        result = yield
    finally:
        refusals = take_refusals()
    if refusals:
        pytest.fail("\n".join(["The stand-in refused these, and the test went on:", *refusals]), pytrace=False)
    return result
