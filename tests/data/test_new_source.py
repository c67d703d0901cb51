"""A kind of file that the package does not know, added as one new file and one entry would add it."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.config.catalog import SOURCES, Entry
from fedminimax.data.source import ArraySource, Inputs
from fedminimax.data.sources.arrays import as_inputs, from_arrays
from tests.support import gap, weights


class JsonLines(ArraySource):
    @classmethod
    def read(cls, spec):
        arrays = arrays_in(Path(spec.dataset))
        return from_arrays(spec.dataset, arrays, arrays.__getitem__, spec)

    @classmethod
    def new_rows(cls, new):
        x = arrays_in(new.path)["x"]
        return Inputs(*new.among({"row": np.arange(len(x))}, as_inputs("x", x)), [])


def arrays_in(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.fixture
def jsonl(monkeypatch):
    monkeypatch.setattr(SOURCES, "names", [*SOURCES.names, "jsonl"])
    monkeypatch.setitem(SOURCES._by_key, "jsonl", Entry("jsonl", f"{__name__}:JsonLines", ""))


@pytest.mark.usefixtures("jsonl")
def test_a_new_source_trains_and_predicts_as_the_same_rows_in_an_archive_do():
    x = np.random.default_rng(0).normal(size=(90, 3))
    rows = [{"x": row, "y": int(row[0] > 0), "client": f"c{number % 3}"} for number, row in enumerate(x.tolist())]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.savez("rows.npz", **arrays_in(Path("rows.jsonl")))
    for kind in ("jsonl", "npz"):
        train(Config(dataset=f"rows.{kind}", model="linear", rounds=2, baselines=False, charts=False, out=kind))
        assert main(["predict", kind, f"rows.{kind}", "--out", f"{kind}.csv"]) == 0
    assert gap(weights("jsonl"), weights("npz")) == 0
    scores = pl.read_csv("jsonl.csv")
    assert scores.equals(pl.read_csv("npz.csv"))
    assert scores["score"].n_unique() == len(x)
