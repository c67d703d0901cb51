from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from fedminimax.serving.table_graph import table_graph
from tests.data.tables.support import customers, encoded, onnx_feed, read, write
from tests.support import SHARED, needs_shared


def assert_same_inputs(path, dataset, feed):
    model = table_graph(dataset.encoding, 20)
    onnx.checker.check_model(model, full_check=True)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["encoded"], feed)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, encoded(path, dataset)[1], atol=1e-5, rtol=0)


def test_raw_columns_give_the_readers_inputs():
    plain = ["1", "a (b)*", "5 µm", "İzmir", "", "x"]
    columns = {"serial": (1e12 + np.arange(60) / 4).tolist(), "mark": plain * 10} | customers()
    columns["age"][:20] = ["?", -999] * 10
    dataset = read(write(columns), missing="-999,refused")
    columns["mark"][:10] = ["1.0", " A  (B)*", "5 μm", "İZMİR", "N/A", "Refused", "'X'", "x.", "new", "xx"]
    columns["city"][:5] = ["ZÜRICH", "Zu\u0308rich", "new\u00a0york ", "Ｌyon", ""]
    columns["balance"][:2] = ["", 1e40]
    path = write(columns, "new.csv")
    assert_same_inputs(path, dataset, onnx_feed(path, dataset.encoding))


def test_libsvm_takes_one_dense_input():
    Path("a.libsvm").write_text("1 1:1 2:7 4:4\n0 1:3 2:7\n" * 10)
    features = np.array([[1.0, 7, 0, 4], [3, 7, 0, 0]] * 10)
    assert_same_inputs("a.libsvm", read("a.libsvm"), {"features": features})


@needs_shared
@pytest.mark.parametrize(
    ("name", "label", "delimiter"),
    [("tables/penguins_raw.csv", "Sex", ","), ("tables/bank.csv", "y", ";"), ("heart/processed.va.data", "", ",")],
)
def test_real_files(name, label, delimiter):
    dataset = read(SHARED / name, label=label)
    assert_same_inputs(SHARED / name, dataset, onnx_feed(SHARED / name, dataset.encoding, delimiter))
