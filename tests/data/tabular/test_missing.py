"""--missing COLUMN=VALUE."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.inference.onnx.table_graph import table_graph
from tests.data.tabular.support import encoded, onnx_feed, parts, patients, read, same, write

CODES = {"chol": 0, "weight": "refused", "ward": "x", "born": "1900-01-01", "ill": 9}
TYPED = "Chol=0,3=refused,ward=X,born=1900-01-01,ill=9"


def table(path, coded):
    """Every column has its code, or an empty cell, in rows of its own. Elsewhere, 0 and x are real values."""
    rows = patients()
    rows |= {
        "ward": [*"ab"] * 100,
        "wing": [*"xxyy"] * 50,
        "born": np.datetime64("1950-01-01") + 99 * np.arange(200),
    }
    for place, (name, code) in enumerate(CODES.items()):
        rows[name] = [(code if coded else "") if row % 9 == place else cell for row, cell in enumerate(rows[name])]
    return write(rows, path)


def test_a_value_is_missing_in_its_column_alone_and_the_model_remembers_it():
    coded, blank = read(table("a.csv", True), label="ill", missing=TYPED), read(table("b.csv", False), label="ill")
    assert same(coded, blank)
    expected = encoded("b.csv", blank)[1]
    cells, inputs, _ = encoded("a.csv", coded)
    assert inputs.equal(expected)
    assert cells["weight"][1] == "refused"
    assert encoded("a.csv", blank, missing=TYPED)[1].equal(expected)

    Path("c.csv").write_text(Path("a.csv").read_text().replace("refused", ""))
    session = onnxruntime.InferenceSession(table_graph(coded.encoding).SerializeToString())
    np.testing.assert_allclose(session.run(None, onnx_feed("c.csv", coded.encoding))[0], expected, atol=1e-5)


def test_evaluate_leaves_out_the_rows_whose_label_is_missing():
    train(Config(dataset=table("a.csv", True), label="ill", missing=TYPED, rounds=2, out="run"))
    assert main(["evaluate", "run", "a.csv", "--resamples", "100"]) == 0
    assert "left out 22 rows without a label." in json.loads(Path("evaluation/evaluation.json").read_text())["warnings"]


def test_a_mistyped_column_is_refused_and_a_value_may_hold_an_equals_sign():
    rows = patients()
    path = write(rows | {"age": ["<=17", "n=0", *rows["age"][2:]]})
    with pytest.raises(InputError, match=r"--missing chl is not a column.*chol"):
        read(path, missing="chl=0")
    dataset = read(path, missing="<=17,n=0")
    assert dataset.encoding["columns"][0]["kind"] == "number"
    assert sum(map(len, parts(dataset))) == 200


@pytest.mark.parametrize("stray", ["no answer", "-x", "---?", "asked, refused", "[withheld]"])
def test_the_flag_that_is_advised_for_a_stray_cell_can_be_typed_as_it_stands(stray, capsys):
    cells = "".join(f'"{stray if row == 3 else row / 7}",{row % 2}\n' for row in range(100))
    Path("rows.csv").write_text(f"dose,ill\n{cells}")
    command = ["--dataset", "rows.csv", "--dry-run"]
    assert main(command) == 2
    advised = re.search("give (--missing .*), --numeric", capsys.readouterr().err)[1]
    assert main([*command, *shlex.split(advised)]) == 0
