"""What a few rows hold leaves no trace in a model file, or in what a site tells."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, train
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.histogram import Histogram
from fedminimax.runs.storage import resume
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.rows import OwnRows
from tests.data.tabular.support import read, write

ROWS = 120
# A column's usual cells, and what is planted in its first rows.
COLUMNS = {
    "assay": ([""] * ROWS, [48213.7]),
    "dose": ([0] * ROWS, [137.25, 3, 4.5, 9]),
    "flag": ([0] * ROWS, [1] * 4),
    "grade": ([1] * 100 + [2] * 20, ["", ""]),
    "group": (["a"] * 70 + ["b"] * 50, ["rare"] * 3 + [""]),
    "only": (["a"] * ROWS, ["rare"] * 3),
    "died": ([""] * ROWS, ["2021-03-04", "2022-05-06"]),
}
SETTINGS = {"split_column": "split", "validation_share": 0}


def table(planted, path="table.csv"):
    columns = {name: [*rare, *usual[len(rare) :]] if planted else usual for name, (usual, rare) in COLUMNS.items()}
    columns |= {"age": np.random.default_rng(0).normal(50, 9, ROWS), "split": ["train"] * 110 + ["test"] * 10}
    return write(columns | {"y": [0, 1] * (ROWS // 2)}, path)


@pytest.mark.parametrize("scaling", ["robust", "standard"])
def test_a_site_tells_the_same_with_and_without_them(scaling):
    def told(planted):
        rows = OwnRows(DataSpec.of(Config(dataset=table(planted), scaling=scaling, **SETTINGS)), "east")
        return {column.name: column for column in rows.summary(pb.Survey(layout=rows.layout)).columns}

    with_them, without = told(True), told(False)
    if scaling == "standard":  # The mean is that of the cells that are there.
        assert with_them["grade"].moments[0] == pytest.approx(118 / 108)
        with_them["grade"].moments[:] = without["grade"].moments
    assert with_them == without


@pytest.mark.parametrize("scaling", ["robust", "standard"])
@pytest.mark.parametrize("files", [1, 2])
def test_the_model_file_has_none_of_them(scaling, files):
    paths = [table(True, f"sites/{name}.csv") for name in "ab"[:files]]
    train(Config(dataset=paths[0] if files == 1 else "sites", scaling=scaling, rounds=1, out="run", **SETTINGS))
    facts = read_model_file(Path("run/model.safetensors"))[1]
    kept = [(column["name"], column["flag_missing"], column.get("values")) for column in facts["encoding"]["columns"]]
    assert kept == [("grade", False, None), ("group", False, ["a", "b"]), ("age", False, None)]
    assert facts["class_sizes"] == []


def test_enough_rows_are_told():
    dataset = read(table(True), fewest_rows=4, scaling="standard", **SETTINGS)
    means = {column["name"]: column.get("mean") for column in dataset.encoding["columns"]}
    assert (means["dose"], means["flag"]) == pytest.approx((153.75 / 110, 4 / 110))


def test_only_a_run_that_began_with_exact_statistics_keeps_them_and_says_so(capsys, monkeypatch):
    def first_mean(run):
        return read_model_file(Path(run, "model.safetensors"))[1]["encoding"]["columns"][0]["mean"]

    with monkeypatch.context() as earlier:
        earlier.setattr(resume, "_without_exact_statistics", lambda config: {})
        train(Config(dataset=table(True), scaling="exact", rounds=1, out="run", **SETTINGS))
    capsys.readouterr()
    assert train(Config.from_file("run/config.toml", rounds=2, out="run")).metrics[-1]["round"] == 2
    assert first_mean("run") == 48213.7
    assert "this run began with exact statistics" in capsys.readouterr().err

    assert train(Config.from_file("run/config.toml", out="new")).config.scaling == "standard"
    assert first_mean("new") != 48213.7
    assert "a new run takes --scaling standard" in capsys.readouterr().err


def test_the_rows_of_a_bins_commonest_value_hide_no_other():
    assert Histogram.of(np.array([130.0] * 4 + [137.25]), 5).bins() == []


@pytest.mark.parametrize("settings", [{}, {"scaling": "standard"}, {"standardise": False}], ids=str)
def test_a_libsvm_feature_of_few_rows_is_dropped(settings):
    Path("a.libsvm").write_text("\n".join(f"{row % 2} 1:{row % 7} 2:{137.25 * (row < 4)}" for row in range(100)))
    assert read("a.libsvm", train_rows=90, **settings).encoding["indices"] == [1]
