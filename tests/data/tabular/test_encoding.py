import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedminimax import InputError
from fedminimax.data.summaries.columns import ColumnSummary
from tests.data.tabular.support import customers, decoded, encoded, encoded_by, kinds, read, seconds, write


@pytest.mark.parametrize("scaling", ["standard", "exact"])
def test_inputs_are_scikit_learns_fitted_on_the_training_rows_alone(scaling):
    columns = customers() | {"part": ["train"] * 40 + ["Val"] * 5 + ["TEST "] * 15}
    columns["age"][3:8], columns["balance"][50], columns["city"][55] = [None] * 5, 1e5, "Oslo"
    dataset = read(write(columns), split_column="part", scaling=scaling)

    numbers = np.array([columns["age"], columns["balance"], list(map(seconds, columns["joined"]))], float).T
    scores = np.nan_to_num(StandardScaler().fit(numbers[:40]).transform(numbers))
    cities = np.array(columns["city"])[:, None]
    hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(cities[:40]).transform(cities)
    expected = np.column_stack([scores[:, 0], np.isnan(numbers[:, 0]), scores[:, 1], hot, scores[:, 2]])
    found = torch.cat([dataset.train.values, dataset.validation.values, dataset.test.values])
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    assert (len(dataset.validation), dataset.own_test) == (5, True)


def test_the_statistics_of_sites_add_up_even_around_a_large_mean():
    values = 1e15 + np.array([1, 2, np.nan, 3, 4, 5])
    both = ColumnSummary.added([ColumnSummary.of(values[:3]), ColumnSummary.of(values[3:])])
    assert both == ColumnSummary(5, 1, moments=(1e15 + 3, 2**0.5))
    both = ColumnSummary.added([ColumnSummary.of(pl.Series(cells)) for cells in (["a", None], ["a", "b"])])
    assert both == ColumnSummary(3, 1, categories={"a": 2, "b": 1})


def test_columns_that_teach_nothing_are_dropped_with_the_reason():
    rows = range(300)
    columns = {
        "row": rows,
        "code": [f"c{row}" for row in rows],
        "PatientID": [row // 3 * 17 for row in rows],
        "remark": [f"seen on day {row} again" for row in rows],
        "weight": [f"<{row} kg" for row in rows],
        "unit": [0.1] * 300,
        "nothing": ["NA"] * 300,
        "site_id": ["a", "b", "c"] * 100,
        "children": ["1", "2", "3+"] * 100,
        "ticked": ["x", ""] * 150,
    }
    dataset = read(write(columns | customers(300)), drop_columns="12,AGE", strict=False)
    assert list(kinds(dataset)) == ["site_id", "children", "ticked", "city", "joined"]
    text = " ".join(dataset.description.split())
    for reason in ("row, code, PatientID (identifier)", "remark (free text)", "unit (constant)", "nothing (empty)"):
        assert reason in text
    assert "weight (numbers mixed with text)" in text
    assert "balance, age (--drop-columns)" in text
    assert "PatientID" in kinds(read("table.csv", numeric="PatientID", strict=False))


def test_only_the_commonest_categories_get_an_input():
    towns = [f"town {row % 100}" for row in range(2000)] + [f"village {row % 50}" for row in range(200)]
    dataset = read(write({"place": towns, "y": ["a", "b"] * 1100}))
    assert dataset.encoding["columns"][0]["values"] == sorted(set(towns[:100]))


@pytest.mark.parametrize(
    ("cells", "classes", "unlabelled"),
    [
        (["Yes", "Yes", "yes ", "No", "No", "NO."], ("No", "Yes"), 0),
        (["'-1'", "10", "1.0", "+1", "2", "?"], ("-1", "1", "2", "10"), 10),
        (["none", "mild", "-", "", "NA", "mild"], ("-", "mild", "none"), 20),
    ],
)
def test_labels(cells, classes, unlabelled):
    dataset = read(write({"y": cells * 10, "x": customers()["age"]}), label=1, missing="-1")
    assert dataset.classes == classes
    assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == 60 - unlabelled
    assert (f"{unlabelled} without a label" in dataset.description) == bool(unlabelled)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "balance"}, "60 different values.*--label"),
        ({"label": "chrun"}, "Did you mean churn"),
        ({"label": "6"}, "from 1 to 5"),
        ({"label": "churn", "drop_columns": "churn"}, "cannot be the label"),
        ({"drop_columns": "1,2,3,4"}, "take two columns"),
        ({"split_column": "city"}, "line 2, column 'city'.*names no split"),
        ({"test_data": "table.csv"}, "training data itself"),
    ],
)
def test_wrong_columns_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        read(write(customers()), **settings)


def test_the_description_is_short_and_harmless():
    rng = np.random.default_rng(0)
    columns = {f"\x1b[31m^gene {place}$": rng.normal(size=100) for place in range(300)}
    dataset = read(write(columns | {"*": np.arange(100) // 2, "y": ["a", "b"] * 50}), client_column="*")
    lines = dataset.description.splitlines()
    assert len(lines) < 20
    assert all(line.isprintable() and len(line) <= 120 for line in lines)
    assert "260 more" in dataset.description


@pytest.mark.parametrize("trained_with_header", [True, False])
@pytest.mark.parametrize(
    ("names", "header", "rows"),
    [
        ("age balance city joined churn", True, 60),
        ("age balance city joined", True, 1),
        ("age balance city joined churn", False, 1),
        ("age balance city joined", False, 2),
    ],
)
def test_new_rows_get_the_inputs_of_the_same_training_rows(trained_with_header, names, header, rows):
    columns = customers()
    path = write(columns, header=trained_with_header)
    dataset = read(path, test_data=write(customers(seed=1), "test.csv"), validation_share=0)
    new = {name: [str(cell).replace(".", ",") for cell in columns[name][:rows]] for name in names.split()}
    cells, inputs, _ = encoded(write(new, "new.csv", header, delimiter=";"), dataset)
    assert inputs.equal(dataset.train.values[:rows])
    assert cells.rows() == list(zip(*new.values(), strict=True))


def test_names_that_are_numbers_are_known_again():
    path = write(dict(zip(("400", "410", "420"), ([1, 5, 9] * 6, [2.5, 7] * 9, [0, 1] * 9), strict=True)))
    assert len(encoded(path, read(path, header="yes"))[1]) == 18


def test_new_rows_may_differ_in_their_columns_and_categories():
    dataset = read(write(customers()))
    write({"note": ["=1+1"], "JOINED": ["2024-02-01"], "city": ["Oslo"], "Balance ": [3.5], "age": ["?"]}, "new/a.csv")
    write(customers(3), "new/b.csv")
    cells, inputs, warnings = encoded("new", dataset)
    found = decoded(inputs, dataset.encoding)
    assert found["city"] == ["(other)", *(city.lower() for city in customers(3)["city"])]
    assert found["balance"] == pytest.approx([3.5, *customers(3)["balance"]], abs=1e-3)
    assert cells["note"].to_list() == ["=1+1", None, None, None]
    assert len(warnings) == 2
    assert "'age' is missing in 1 row" in warnings[0]
    assert "'oslo'" in warnings[1]


def test_new_rows_that_cannot_be_encoded_are_refused():
    dataset, columns = read(write(customers())), customers(3)
    with pytest.raises(InputError, match=r"no column 'balance'.*Did you mean balanse"):
        encoded(write({name.replace("nce", "nse"): cells for name, cells in columns.items()}), dataset)
    with pytest.raises(InputError, match="line 3, column 'age': 'old'"):
        encoded(write(columns | {"age": [1, "old", 3]}), dataset)
    with pytest.raises(InputError, match="2 columns where 5 are expected"):
        encoded(write({"age": [1, 2], "balance": [3, 5]}, header=False), dataset)
    assert "units" in encoded(write(columns | {"age": [7000] * 3}), dataset)[2][0]


def test_an_encoding_of_format_1_keeps_its_meaning():
    saved = """{"kind": "table", "format": 1, "names": ["n", "d", "c", "y"], "header": true, "label": "y",
    "reading": {"missing": ["-9"], "delimiter": "comma", "decimal": "", "date_order": "dmy", "text_encoding": "",
        "sheet": ""},
    "columns": [
        {"name": "n", "kind": "number", "flag_missing": true, "mean": 1, "scale": 2, "words_are_missing": false},
        {"name": "d", "kind": "date", "flag_missing": false, "mean": 0, "scale": 86400, "words_are_missing": false},
        {"name": "c", "kind": "category", "flag_missing": true, "values": ["a b", "7"]}]}"""
    Path("new.csv").write_text("n,d,c\n5,03/01/1970,A  B.\n-9,,?\n1e30,1970-01-01,7.0\n")
    inputs = encoded_by(json.loads(saved), "new.csv")[1]
    assert inputs.tolist() == [[2, 0, 2, 1, 0, 0], [0, 1, 0, 0, 0, 1], [1e5, 0, 0, 0, 1, 0]]
    with pytest.raises(InputError, match="Upgrade"):
        encoded_by(json.loads(saved) | {"format": 5}, "new.csv")
