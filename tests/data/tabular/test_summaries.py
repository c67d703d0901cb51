"""The files of a folder tell no more of their rows than real sites would."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config
from fedminimax.training.build import read_data


def columns_of(files, **settings):
    """The encoding of a folder whose files each have 20 training rows."""
    Path("sites").mkdir(exist_ok=True)
    for name, columns in files.items():
        table = pl.DataFrame({key: [*cells, *cells[:2]] for key, cells in columns.items()})
        table = table.with_columns(split=pl.Series(["train"] * 20 + ["test"] * 2), y=pl.Series([0, 1] * 11))
        table.write_csv(f"sites/{name}.csv")
    dataset = read_data(Config(dataset="sites", split_column="split", validation_share=0, **settings))
    return {column["name"]: column for column in dataset.encoding["columns"]}


def test_a_category_needs_enough_rows_at_one_site():
    files = {"north": {"ward": [*"a" * 11, *"b" * 5, *"c" * 4]}, "south": {"ward": [*"a" * 16, *"c" * 4]}}
    assert columns_of(files)["ward"]["values"] == ["a", "b"]
    assert columns_of(files, fewest_rows=4)["ward"]["values"] == ["a", "b", "c"]


def test_scaling_is_that_of_the_pooled_rows_without_a_site_that_has_two_values():
    north, south = np.random.default_rng(0).normal([[1e6], [1e6 + 3]], 1, (2, 20))
    files = {"north": {"x": north}, "south": {"x": south}, "west": {"x": [5.0, 6.0, *[None] * 18]}}
    column, pooled = columns_of(files)["x"], np.concatenate([north, south])
    assert column["mean"] == pytest.approx(pooled.mean(), abs=1e-8)
    assert column["scale"] == pytest.approx(pooled.std(), abs=1e-8)
    assert column["flag_missing"]


def test_a_column_that_differs_only_between_sites_is_kept_and_identifiers_are_not():
    files = {
        name: {"region": [name] * 20, "same": ["x"] * 20, "person": [f"{name}-{row}" for row in range(20)]}
        for name in ("north", "south")
    }
    assert list(columns_of(files)) == ["region"]
