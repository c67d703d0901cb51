import json

import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedminimax.config.data_kinds import kind_of
from tests.data.tabular.support import parts, read
from tests.support import SHARED, needs_shared

pytestmark = needs_shared


@pytest.mark.parametrize(
    ("name", "settings", "rows", "said", "linear_auc"),
    [
        ("tables/bank-full.csv", {"label": "y", "client_column": "job"}, 45_211, "yes: 11.7%", 0.89),
        ("tables/mammography.csv", {}, 11_183, "positive 1: 2.3%", 0.89),
        ("tables/phishing.libsvm", {}, 11_055, "68 features", 0.98),
        ("tables/penguins_raw.csv", {"label": "Sex"}, 333, "11 without a label", 0.95),
        ("heart", {"positive": "1,2,3,4"}, 920, "switzerland 93", 0.87),
    ],
)
def test_downloaded_files_as_they_are(name, settings, rows, said, linear_auc):
    dataset = read(SHARED / name, **settings)
    assert sum(map(len, parts(dataset))) == rows
    assert said in dataset.description
    assert json.loads(json.dumps(dataset.encoding, allow_nan=False)) == dataset.encoding
    model = LogisticRegression().fit(dataset.train.values.numpy(), dataset.train.labels.numpy() > 0)
    assert roc_auc_score(dataset.test.labels > 0, model.decision_function(dataset.test.values.numpy())) > linear_auc


@pytest.mark.parametrize(
    ("name", "column"),
    [("bank.csv", "job"), ("bank.csv", "poutcome"), ("adult-train.csv.gz", "4"), ("adult-train.csv.gz", "14")],
)
def test_the_checks_are_quiet_on_clean_files(name, column):
    warnings = read(SHARED / "tables" / name, client_column=column).warnings
    assert [warning for warning in warnings if "form one client" not in warning] == []


def test_the_checks_find_only_the_cholesterol_of_zero_in_the_hospitals():
    (warning,) = read(SHARED / "heart", positive="1,2,3,4").warnings
    assert warning.startswith("'column 5' is 0 in 53% of the rows at switzerland, va")
    assert not read(SHARED / "heart", positive="1,2,3,4", missing="5=0").warnings


def test_the_can_excerpt_is_no_table():
    assert kind_of(str(SHARED / "tables/can-dos-excerpt.csv")) == "can"
