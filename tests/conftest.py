import copy
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
import torch

from fedminimax.runs.logging import charts, pictures
from fedminimax.utils.digest import digest
from tests.support import CHECKOUT, NO_GPU

pytest_plugins = ["tests.shifted_seeds"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
# Pytest's workers inherit these too. A library's spare threads would spin on the core that another test needs.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT / "tests/startup"), os.getenv("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def own_folder_and_no_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDMINIMAX_MIRROR", (tmp_path / "no-mirror").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:  # The tests may themselves be a job.
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference. Programs that a test starts still sync their files."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True, scope="session")
def feature_classifiers_fitted_once():
    """The fit is seeded, and takes longer than most tests of a GAN do. A test of its cache can undo this."""
    from fedminimax.metrics import feature_classifier

    fit, fitted = feature_classifier._fit, {}

    @functools.wraps(fit)
    def fit_once(network, train):
        key = digest(train.values, train.labels, str(network), *network.parameters()), feature_classifier.MOST_STEPS
        if key not in fitted:
            fit(network, train)
            fitted[key] = copy.deepcopy(network.state_dict())
        network.load_state_dict(fitted[key])

    with mock.patch.object(feature_classifier, "_fit", fit_once):
        yield


@pytest.fixture
def with_exact_statistics(monkeypatch):
    """Lets a run begin with exact statistics, as under an earlier release, so that it can stand for a stored one."""
    monkeypatch.setattr("fedminimax.runs.storage.resume._without_exact_statistics", lambda config: {})


@pytest.fixture
def shared_cache(own_folder_and_no_network, tmp_path_factory, monkeypatch):
    """Tests that score images, and are not about the cache, train each feature classifier only once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "shared-cache"))


@pytest.fixture(autouse=True)
def charts_only_on_request(request, monkeypatch):
    """Matplotlib takes longer than a short run does."""
    if not request.node.get_closest_marker("charts"):
        dot = pictures.grid_picture(torch.zeros(1, 1, 1, 1, dtype=torch.uint8), 1)
        for name in ("partition_picture", "roc_picture", "class_histogram"):
            monkeypatch.setattr(charts, name, lambda *_: dot)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end.

    Those of several ranks lead. They wait the most, and the other workers then still have much to compute.
    """
    for item in items:
        if any(NO_GPU in mark.kwargs["reason"] for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path.parent.name != "distributed"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FULLY_EQUIPPED") and NO_GPU not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"As root and with ../shared, .ci/run may skip only for want of a GPU: {report.longrepr}"
    return report
