"""A pytest plugin. `./test.sh --shift-seeds 1` runs the tests on other draws, which shows those that pass by luck."""

import os

import pytest
import torch

from tests.startup.seed_shift import VARIABLE, shift_seeds

# These go on from stored runs, and so need the draws with which those began.
FROZEN = (
    "tests/runs/test_formats.py",
    "tests/sites/test_stored_studies.py",
    "tests/sites/test_corrected_studies.py::test_a_stored_sum",
    "tests/tasks/test_limits.py::test_a_stored_run",
    "tests/tasks/test_limits.py::test_a_finished_stored_run",
)


def pytest_addoption(parser):
    parser.addoption("--shift-seeds", type=int, default=0, metavar="N", help="give every seed its Nth other draws")


def pytest_configure(config):
    if shift := config.getoption("shift_seeds"):
        shift_seeds(shift)
        os.environ[VARIABLE] = str(shift)


@pytest.fixture(autouse=True)
def seeded_modules(pytestconfig):
    """A module that a test builds would otherwise start from other weights each time."""
    torch.default_generator.manual_seed(pytestconfig.getoption("shift_seeds"))


def pytest_collection_modifyitems(config, items):
    if config.getoption("shift_seeds"):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid.startswith(FROZEN)])
        items[:] = [item for item in items if not item.nodeid.startswith(FROZEN)]
