from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.datasets import dump_svmlight_file

from fedminimax.inference.onnx.table_graph import table_graph
from tests.data.tabular.support import customers, encoded, onnx_feed, read, write
from tests.support import SHARED, needs_shared


def assert_same_inputs(path, dataset, feed):
    model = table_graph(dataset.encoding)
    onnx.checker.check_model(model, full_check=True)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["encoded"], feed)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, encoded(path, dataset)[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("scaling", ["robust", "standard"])
def test_raw_columns_give_the_readers_inputs(scaling):
    plain = ["1", "a (b)*", "5 µm", "İzmir", "", "x"]
    columns = {"serial": (1e12 + np.arange(60) / 4).tolist(), "mark": plain * 10} | customers()
    columns["age"][:20] = ["?", -999] * 10
    dataset = read(write(columns), missing="-999,refused", scaling=scaling)
    columns["mark"][:10] = ["1.0", " A  (B)*", "5 μm", "İZMİR", "N/A", "Refused", "'X'", "x.", "new", "xx"]
    columns["city"][:5] = ["ZÜRICH", "Zu\u0308rich", "new\u00a0york ", "Ｌyon", ""]
    columns["balance"][:2] = ["", 1e40]
    path = write(columns, "new.csv")
    assert_same_inputs(path, dataset, onnx_feed(path, dataset.encoding))


def test_libsvm_takes_one_dense_input():
    Path("a.libsvm").write_text("1 1:1 2:7 4:4\n0 1:3 2:7\n" * 10)
    features = np.array([[1.0, 7, 0, 4], [3, 7, 0, 0]] * 10)
    assert_same_inputs("a.libsvm", read("a.libsvm"), {"features": features})


def odd_numbers(rng):
    """Synthetic: a heavy tail with a spike, a heavy tail on both sides with two sentinels, and a plain column."""
    tail, both, plain = rng.lognormal(3, 2, 400), rng.normal(size=400) * rng.lognormal(0, 2, 400), rng.random(400)
    tail[::2], both[::10], both[1::10] = 0, 999_999, -999_999
    return np.column_stack([tail, both, plain])


def test_logarithms_spikes_and_cycles_give_the_readers_inputs():
    rng = np.random.default_rng(0)
    columns = dict(zip(("tail", "both", "plain"), odd_numbers(rng).T.tolist(), strict=True))
    for name in ("time", "born"):
        columns[name] = np.datetime_as_string(rng.integers(-1e8, 1e8, 400).astype("datetime64[s]")).tolist()
    columns["time"][:40] = ["9999-12-31", ""] * 20
    dataset = read(write(columns | {"y": [0, 1] * 200}))
    for treatment in ("tail (log; 0 flagged)", "both (log; -999999 and 999999 flagged)", "season; 9999-12-31 flagged"):
        assert treatment in dataset.description
    columns["tail"][:3], columns["both"][:2] = ["", 1e99, -1e99], [-1e-9, ""]
    path = write(columns, "new.csv")
    assert_same_inputs(path, dataset, onnx_feed(path, dataset.encoding))


def test_libsvm_logarithms_and_spikes_give_the_readers_inputs():
    features = odd_numbers(np.random.default_rng(0))
    dump_svmlight_file(features, np.arange(400) % 2, "a.libsvm", zero_based=False)
    dataset = read("a.libsvm")
    assert dataset.encoding["spikes"] == [[0], [-999_999, 999_999], []]
    assert_same_inputs("a.libsvm", dataset, {"features": features})


@needs_shared
@pytest.mark.parametrize(
    ("name", "label", "delimiter"),
    [("tables/penguins_raw.csv", "Sex", ","), ("tables/bank.csv", "y", ";"), ("heart/processed.va.data", "", ",")],
)
def test_real_files(name, label, delimiter):
    dataset = read(SHARED / name, label=label)
    assert_same_inputs(SHARED / name, dataset, onnx_feed(SHARED / name, dataset.encoding, delimiter))
