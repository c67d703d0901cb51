"""Generators of model format 4, trained on synthetic rows, go on drawing what they drew when they were stored."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, load
from fedminimax.cli import main
from fedminimax.data.specs import DataSpec
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.sites.agreement import read_agreement, schema_of
from tests.generators.tables import as_text

STORED = Path(__file__).with_name("format-4")


def test_a_tables_generator_draws_the_same_rows():
    assert main(["sample", str(STORED / "table/model.safetensors"), "--count", "40", "--out", "rows.csv"]) == 0
    rows, expected = as_text("rows.csv"), as_text(STORED / "rows.csv")
    assert rows.columns == expected.columns
    # Another processor's rounding may tip a draw, and with it the rest of its row.
    assert sum(ours == theirs for ours, theirs in zip(rows.rows(), expected.rows(), strict=True)) >= 38


def test_its_studys_agreement_gives_its_codes():
    spec = DataSpec.of(Config(task="gan", dataset="table-at-sites"))
    encoding = schema_of(read_agreement(STORED / "table"), spec).encoding
    assert encoding["columns"] == read_model_file(STORED / "table/model.safetensors")[1]["encoding"]["columns"]


def test_a_generator_of_points_draws_the_same_points():
    expected = np.loadtxt(STORED / "points.csv", delimiter=",")
    assert load(STORED / "points/model.safetensors").sample(10) == pytest.approx(expected, abs=1e-2)
