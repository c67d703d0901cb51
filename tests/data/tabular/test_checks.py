"""Data that reads well and still misleads, in training, in `check` and in new rows."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from tests.data.tabular.support import encoded, patients, read, write

SIZES = {"east": 200, "north": 120, "south": 150, "west": 160}


def hospitals(change=lambda rows: {}, at=("north",), sizes=SIZES):
    for seed, (name, size) in enumerate(sizes.items()):
        rows = patients(size, seed)
        write(rows | (change(rows) if name in at else {}), f"sites/{name}.csv")
    return "sites"


def every_fifth(values, code):
    return np.where(np.arange(len(values)) % 5, values, code)


def reversed_label(rows):
    return {"ill": 1 - rows["ill"]}


@pytest.mark.parametrize(("column", "factor"), [("chol", 1 / 38.67), ("weight", 2.2), ("cost", 100)])
def test_a_site_in_other_units_is_named(column, factor):
    (warning,) = read(hospitals(lambda rows: {column: rows[column] * factor})).warnings
    assert warning.startswith(f"'{column}' is typically")
    assert " at north, and " in warning


@pytest.mark.parametrize(("column", "code"), [("chol", 0), ("chol", -999), ("age", 999), ("visits", 9), ("cost", -1)])
@pytest.mark.parametrize("at", [["north"], ["east", "north", "south"]], ids=len)
def test_a_number_for_no_value_is_named_with_a_fix_that_works(column, code, at):
    folder = hospitals(lambda rows: {column: every_fifth(rows[column], code)}, at)
    (warning,) = read(folder).warnings
    assert warning.startswith(f"'{column}' is {code} in 20% of the rows at {', '.join(at)}, apart")
    assert warning.endswith(f"--missing {column}={code}.")
    assert not read(folder, missing=f"{column}={code}").warnings


@pytest.mark.parametrize("size", [120, 900])
def test_a_reversed_label_is_named_even_at_the_largest_site(size):
    (warning,) = read(hospitals(reversed_label, sizes=SIZES | {"north": size})).warnings
    assert warning.startswith("the label 'ill' seems reversed at north:")


@pytest.mark.parametrize(
    ("change", "at"),
    [
        (lambda rows: {"age": rows["age"] + 18, "cost": 3 * rows["cost"]}, ["north"]),
        (lambda rows: {"ill": 0 * rows["ill"]}, ["north"]),
        (lambda rows: {"ill": rows["ill"][::-1]}, ["north"]),
        (lambda rows: {"visits": 0 * rows["visits"]}, ["north"]),
        (lambda rows: {"chol": every_fifth(rows["chol"], -999)}, SIZES),
    ],
    ids=["older and dearer", "all healthy", "no signal", "one grade", "the same sentinel everywhere"],
)
def test_sites_may_differ_in_other_ways(change, at):
    assert not read(hospitals(change, at)).warnings


def test_among_thousands_of_unlike_clients_only_the_odd_one_is_named():
    rng, client = np.random.default_rng(0), np.arange(40_000) // 20
    rows = patients(len(client)) | {"client": client}
    rows["weight"] *= rng.lognormal(0, 0.4, 2000)[client]
    rows["age"][rng.random(len(client)) < 0.1] = -999
    rows["chol"][client == 1234] /= 38.67
    (warning,) = read(write(rows), label="ill", client_column="client").warnings
    assert warning.startswith("'chol' is typically")
    assert " at 1234, and " in warning


@pytest.mark.parametrize(
    "leak",
    [
        lambda ill, rng: 5 * ill + rng.random(len(ill)),
        lambda ill, rng: np.where(ill, rng.random(len(ill)).astype(str), ""),
        lambda ill, rng: np.where(ill, rng.choice(["stent", "bypass"], len(ill)), "home"),
        lambda ill, rng: 2 * rng.integers(5, size=len(ill)) + ill,
        lambda ill, rng: ill ^ (np.arange(len(ill)) == 3),
    ],
    ids=["number", "filled in", "category", "codes", "all but one row"],
)
def test_a_column_that_gives_the_label_away_is_named(leak):
    rows = patients()
    path = write({"after": leak(rows["ill"], np.random.default_rng(0))} | rows)
    (warning,) = read(path).warnings
    assert warning.startswith("'after' alone gives the label 'ill' away")
    assert not read(path, drop_columns="after").warnings


def test_libsvm_features_are_checked_too():
    def lines(factor):
        return "\n".join(
            f"{ill} 1:{chol * factor} 2:{ill}" for ill, chol in zip(rows["ill"], rows["chol"], strict=True)
        )

    rows = patients()
    Path("a.libsvm").write_text(lines(1))
    Path("b.libsvm").write_text(lines(10))
    (warning,) = (dataset := read("a.libsvm")).warnings
    assert warning.startswith("feature 2 alone gives the label away")
    assert [each[:18] for name in "ab" for each in encoded(f"{name}.libsvm", dataset)[2]] == ["feature 1 lies far"]


def test_check_says_what_training_says_and_writes_nothing(capsys):
    assert main(["check", hospitals()]) == 0
    assert "Found nothing odd." in capsys.readouterr().out
    assert main(["check", hospitals(reversed_label), "--label", "ill"]) == 0
    said = capsys.readouterr().out
    assert "630 rows" in said
    assert "seems reversed at north" in said
    assert [path.name for path in Path().iterdir()] == ["sites"]
    folder = train(Config(dataset="sites", rounds=1, out="run")).folder
    assert "seems reversed at north" in capsys.readouterr().err
    shared = [*folder.glob("*.safetensors"), *folder.glob("events.*")]
    assert shared
    assert not any(b"reversed" in path.read_bytes() for path in shared)


@pytest.mark.parametrize("scaling", ["robust", "standard"])
@pytest.mark.parametrize(("column", "factor"), [("chol", 1 / 38.67), ("weight", 2.2), ("weight", 1000), ("age", 0)])
def test_new_rows_in_other_units_are_named(column, factor, scaling):
    dataset, new = read(write(patients(500)), scaling=scaling), patients(30, seed=1)
    (warning,) = encoded(write(new | {column: new[column] * factor}, "new.csv"), dataset)[2]
    assert warning.startswith(f"'{column}' lies far from its values in training")


def test_of_many_new_rows_like_the_training_rows_only_a_wild_cell_is_named():
    dataset, new = read(write(patients(500))), patients(5000, seed=1)
    new["chol"][40] = 99_999
    (warning,) = encoded(write(new, "new.csv"), dataset)[2]
    assert warning.startswith("new.csv, line 42, column 'chol': '99999.0' lies far")


def test_predict_and_evaluate_pass_it_on(capsys):
    train(Config(dataset=write(rows := patients(600)), rounds=5, out="run"))
    write(rows | {"chol": rows["chol"] / 38.67}, "new.csv")
    capsys.readouterr()
    assert main(["predict", "run", "new.csv"]) == 0
    said = capsys.readouterr()
    assert "'chol' lies far" in said.err
    assert "`score` and `probability` are for 'ill' being '1'." in said.out
    assert main(["evaluate", "run", "new.csv", "--resamples", "100"]) == 0
    assert "'chol' lies far" in capsys.readouterr().err
