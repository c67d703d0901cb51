"""The ranks of a node share all that the reader has found of each row."""

import numpy as np
import polars as pl

from fedminimax import Config
from fedminimax.training.build import read_data
from tests.distributed.test_patience import on_three_ranks  # noqa: F401 - a fixture


def test_every_rank_knows_each_rows_place_and_group(on_three_ranks):  # noqa: F811
    """A run records those, so that later ones do not test on the patients that it has trained on."""
    rng = np.random.default_rng(0)
    columns = {"patient": [f"p{row // 3}" for row in range(300)], "x": rng.normal(size=300)}
    pl.DataFrame(columns | {"y": rng.integers(2, size=300)}).write_csv("table.csv")
    dataset = read_data(Config(dataset="table.csv", label="y", group_column="patient"))
    assert dataset.train.columns().keys() >= {"places", "group_names"}
    for rank in on_three_ranks(lambda: dataset):
        for part in ("train", "validation", "test"):
            shared, read = (getattr(each, part).columns() for each in (rank.result(), dataset))
            assert shared.keys() == read.keys()
            assert all(np.array_equal(shared[name], read[name]) for name in read)
