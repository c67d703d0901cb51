"""How the statistics' ε is shared out. The privacy package is told what is fitted, and not on what data."""

import re
from pathlib import Path

import pytest

from fedminimax import Config
from fedminimax.config.catalog import TASKS
from fedminimax.privacy.mechanism import PrivacySpec
from tests.support import CHECKOUT


@pytest.mark.parametrize(
    ("settings", "share"),
    [({"dataset": "rows.csv"}, 0.1), ({"dataset": "rows.csv", "image_column": "path"}, 1), ({"dataset": "x.npz"}, 1)],
)
def test_the_labels_leave_most_of_the_precision_to_an_encoding_that_is_fitted(settings, share):
    Path(settings["dataset"]).touch()
    spec = PrivacySpec.of(Config(dp="example", epsilon=3, **settings))
    assert (spec.statistics_multiplier / spec.for_labels().deviation) ** 2 == pytest.approx(share)


def test_the_package_names_no_task_and_no_kind_of_data():
    words = [*TASKS.names, "dataset", "table", "tabular", "column", "image", "libsvm", "npz"]
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})s?(?![a-z])", re.IGNORECASE)
    found = {path.name: pattern.findall(path.read_text()) for path in (CHECKOUT / "fedminimax/privacy").glob("*.py")}
    assert "mechanism.py" in found
    assert not any(found.values()), found
