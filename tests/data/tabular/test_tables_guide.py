"""What the guide to tables promises, where no other test holds it. The tables are synthetic."""

import bz2
import lzma
from pathlib import Path

import numpy as np
import pytest
import torch

from fedminimax import InputError
from tests.data.tabular.support import customers, kinds, parts, read, write


@pytest.mark.parametrize(("suffix", "packer"), [("bz2", bz2), ("xz", lzma)])
def test_a_packed_table_gives_the_plain_ones_rows(suffix, packer):
    Path(f"table.csv.{suffix}").write_bytes(packer.compress(Path(write(customers())).read_bytes()))
    assert torch.equal(read(f"table.csv.{suffix}").train.values, read("table.csv").train.values)


def test_unnamed_and_repeated_columns_get_names():
    rows = "".join(f"{row % 5},{row % 7},{row % 3},{row % 4},{row % 2}\n" for row in range(60))
    Path("a.csv").write_text("x,x,Body_Mass,,y\n" + rows)
    assert list(kinds(read("a.csv", drop_columns="body mass"))) == ["x", "x (2)", "column 4"]


@pytest.mark.parametrize("word", ["", "?", "NA", "N/A", "NaN", "null", r"\N", "#DIV/0!", "-", ".", "none", "unknown"])
def test_words_for_no_value_are_missing_among_numbers(word):
    (column,) = read(write({"x": [word, 1, 2] * 20, "y": [0, 1] * 30})).encoding["columns"]
    assert (column["kind"], column["flag_missing"]) == ("number", True)


def test_an_infinite_number_stops_the_run_at_its_line():
    with pytest.raises(InputError, match="line 3, column 'x': 'inf'"):
        read(write({"x": [0, "inf", *range(58)], "y": [0, 1] * 30}))


@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_between_commas_a_point_is_the_decimal_mark(cell):
    (column,) = read(write({"x": [cell, 0] * 30, "y": [0, 0, 1] * 20}), scaling="exact").encoding["columns"]
    assert column["mean"] == pytest.approx(float(cell.replace(",", "")) / 2, rel=0.4)


def test_more_than_a_thousand_classes_are_refused():
    with pytest.raises(InputError, match="1,001 different values"):
        read(write({"x": np.arange(5005) % 7, "y": [f"c{row % 1001}" for row in range(5005)]}), task="classify")


@pytest.mark.parametrize("setting", ["client_column", "group_column", "split_column", "drop_columns", "time_column"])
def test_a_last_column_with_another_purpose_is_not_the_label(setting):
    cells = {"split_column": ["train", "train", "test"] * 20}.get(setting, np.arange(60) // 6)
    dataset = read(write(customers() | {"last": cells}), **{setting: "last"})
    assert dataset.encoding["label"] == "churn"
    assert setting == "time_column" or "last" not in kinds(dataset)


def test_a_fifth_of_each_clients_classes_tests_whatever_the_seed():
    path = write({"site": ["a"] * 100 + ["b"] * 50, "x": np.arange(150) % 11 / 3, "y": [0, 0, 0, 0, 1] * 30})
    first, second = (read(path, client_column="site", seed=seed) for seed in (0, 1))
    assert [first.test.labels[first.test.owners == site].bincount().tolist() for site in "ab"] == [[16, 4], [8, 2]]
    assert all(torch.equal(one.values, other.values) for one, other in zip(parts(first), parts(second), strict=True))
    assert len(first.validation) == pytest.approx(0.1 * 120, abs=2)


def test_validation_rows_test_where_the_column_marks_no_test_row():
    dataset = read(write({"part": ["train"] * 43 + ["validation"] * 17} | customers()), split_column="part")
    assert len(dataset.test) == 17
