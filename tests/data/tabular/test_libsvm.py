import bz2
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import StandardScaler

from fedminimax import InputError
from fedminimax.data.tabular import limits
from tests.data.tabular.support import encoded, read


@pytest.mark.parametrize("zero_based", [True, False])
def test_a_file_written_by_scikit_learn(zero_based):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 6)) * (rng.random((50, 6)) < 0.4), np.arange(50) % 2 * 2 - 1
    x[7], x[:40, 2] = 0, 0
    for name, rows in (("train", slice(40)), ("test", slice(40, None))):
        dump_svmlight_file(x[rows], y[rows], name, zero_based=zero_based, comment="synthetic", query_id=y[rows] + 1)
    Path("train.bz2").write_bytes(bz2.compress(Path("train").read_bytes()))
    dataset = read("train.bz2", test_data="test", validation_share=0, scaling="standard")

    expected = np.delete(StandardScaler().fit(x[:40]).transform(x), 2, axis=1)
    np.testing.assert_allclose(np.concatenate([dataset.train.values, dataset.test.values]), expected, atol=1e-6)
    assert [int(dataset.classes[label]) for label in dataset.train.labels] == y[:40].tolist()
    assert encoded("train", dataset)[1].equal(dataset.train.values)


def write_rows(*more):
    Path("a.libsvm").write_text("\n".join(["+1 1:1 2:4", "-1 1:3"] * 10 + list(more)))
    return "a.libsvm"


def test_new_rows_need_no_label_and_count_features_as_in_training():
    dataset = read(write_rows(), validation_share=0)
    Path("new").write_text("1:3 2:4 9:1\n")
    _, inputs, warnings = encoded("new", dataset)
    assert inputs.tolist() == [[1, 1]]
    assert "feature 9" in warnings[0]
    with pytest.raises(InputError, match="from 0"):
        encoded(write_rows("1 0:1"), dataset)


@pytest.mark.parametrize(
    ("line", "message"), [("1 1:x", "'1:x' is not"), ("1 2", "'2' is not"), ("1 2:1 2:3", "twice"), ("1,2 1:1", "one")]
)
def test_a_wrong_line_is_named(line, message):
    with pytest.raises(InputError, match=f"line 22: .*{message}"):
        read(write_rows("", line))


def test_what_a_libsvm_file_cannot_do(monkeypatch):
    with pytest.raises(InputError, match="--client-column needs a table"):
        read(write_rows(), client_column=1)
    monkeypatch.setattr(limits, "MOST_VALUES", 39)
    with pytest.raises(InputError, match="as a dense table"):
        read(write_rows())
