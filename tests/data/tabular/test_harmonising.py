"""Sites that spell a category otherwise, or lack a column. All the rows are synthetic."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.config.recodings import as_flag, parts_of, recodings
from fedminimax.data.tabular.checks.spellings import are_alike
from fedminimax.errors import InputError
from fedminimax.inference.onnx.table_graph import table_graph
from tests.data.tabular.support import encoded, kinds, read, same, write

SITES = ("east", "north", "south", "west")
QUICK = {"rounds": 2, "charts": False, "baselines": False}


def patients(seed, words=("Male", "Female"), rows=150):
    rng = np.random.default_rng(seed)
    sex, age, bmi = rng.integers(2, size=rows), rng.integers(30, 90, rows), rng.normal(27, 4, rows).round(1)
    ill = age / 20 + sex + rng.normal(size=rows) > 4
    return {"age": age, "sex": np.array(words)[sex], "bmi": bmi, "ill": ill.astype(int)}


def sites(folder="sites", names=SITES, **changes):
    for seed, name in enumerate(names):
        write(changes.get(name, patients)(seed), f"{folder}/{name}.csv")
    return folder


def spelt(*words):
    return lambda seed: patients(seed, words)


def without(column):
    return lambda seed: {name: cells for name, cells in patients(seed).items() if name != column}


def blank(column):
    return lambda seed: patients(seed) | {column: [""] * 150}


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (("Male", "Female"), ("M", "F")),
        (("Yes", "No"), ("TRUE", "FALSE")),
        (("never smoked", "ex-smoker"), ("never_smoked", "ex smoker")),
        (("haemorrhagic", "ischaemic"), ("hemorrhagic", "ischemic")),
        (("intensive care unit", "ward, general"), ("ICU", "ward, gen")),
        (("Zürich", "Genève"), ("Zurich", "Geneve")),
    ],
)
@pytest.mark.parametrize("odd", [["north"], ["north", "west"]])
def test_unlike_spellings_are_named_and_the_printed_flag_joins_them(usual, other, odd):
    (warning,) = read(sites(**{name: spelt(*(other if name in odd else usual)) for name in SITES})).warnings
    others = [name for name in SITES if name not in odd]
    assert f"at {', '.join(odd)}, and" in warning or (len(odd) == 2 and f"at {', '.join(others)}, and" in warning)
    flag, value = shlex.split(re.fullmatch(r".* give (.*)\.", warning)[1])
    joined = read("sites", recode=value)
    assert (flag, joined.warnings, len(joined.encoding["columns"][1]["values"])) == ("--recode", (), 2)
    if len(odd) == 1:
        assert same(joined, read(sites("clean", **dict.fromkeys(SITES, spelt(*usual)))))


@pytest.mark.parametrize(
    "pair",
    [
        ("ward 1", "ward 12"),
        ("a+", "a-"),
        ("<5", ">5"),
        ("north wing", "south wing"),
        ("employed", "unemployed"),
        ("symptomatic", "asymptomatic"),
        ("yes", "no"),
        ("male", "female"),
    ],
)
def test_different_words_are_not_alike(pair):
    assert not are_alike(*pair)


def test_words_that_cannot_be_paired_are_named_without_a_guess():
    (warning,) = read(sites(west=spelt("homme", "dame"))).warnings
    assert "'dame', 'homme' at west, and 'female', 'male' elsewhere" in warning
    assert "--recode sex:OLD=NEW" in warning


def test_sites_with_their_own_wards_are_not_odd():
    wards = {name: spelt(f"{name} wing", f"{name} tower") for name in SITES}
    assert read(sites(**wards)).warnings == ()


def test_one_file_that_is_written_in_two_ways_is_named():
    old, new = patients(0, ("M", "F")), patients(1)
    (warning,) = read(write({name: [*old[name], *new[name]] for name in old})).warnings
    assert "--recode sex:f=female,m=male" in warning


def test_a_wholly_blank_column_is_named():
    (warning,) = read(sites(south=blank("bmi"))).warnings
    assert "'bmi' is blank in every row at south" in warning


@pytest.mark.parametrize("column", ["bmi", "sex"])
@pytest.mark.parametrize("names", [SITES, SITES[:2]])
def test_a_column_that_a_site_lacks_is_missing_there(column, names):
    dataset = read(sites(names=names, east=without(column)))
    assert same(dataset, read(sites("blank", names, east=blank(column))))
    assert dataset.warnings == (f"east.csv has no column '{column}', so that counts as missing in all its rows.",)
    assert encoded("sites/east.csv", dataset)[1].equal(encoded("blank/east.csv", dataset)[1])


def test_a_file_that_lacks_most_columns_or_the_label_is_refused():
    with pytest.raises(InputError, match=r"west\.csv has no column 'ill'"):
        read(sites(west=without("ill")))
    with pytest.raises(InputError, match=r"west\.csv has no column 'age', 'sex'"):
        read(sites(west=lambda seed: {name: patients(seed)[name] for name in ("bmi", "ill")}))


def test_values_trade_places_and_the_label_and_numbers_are_recoded_too():
    rows = patients(0)
    odd = rows | {"ill": 1 - rows["ill"], "age": np.where(rows["age"] == 89, ">88", rows["age"].astype(str))}
    assert same(read(write(odd, "odd.csv"), recode="ill:0=1,1=0,age:>88=89"), read(write(rows)))


def test_a_model_remembers_its_recoding_also_when_it_is_exported():
    rows = patients(0, ("M", "F"))
    dataset = read(path := write(rows), recode="sex:M=Male,F=Female,age:30=")
    assert (kinds(dataset)["sex"], dataset.encoding["columns"][1]["values"]) == ("category", ["female", "male"])
    inputs = encoded(path, dataset)[1]
    assert inputs.equal(encoded(write(patients(0), "spelt-out.csv"), dataset)[1])
    feed = {"age": rows["age"].astype(float), "sex": rows["sex"].astype(object), "bmi": rows["bmi"]}
    (exported,) = onnxruntime.InferenceSession(table_graph(dataset.encoding).SerializeToString()).run(None, feed)
    np.testing.assert_allclose(exported, inputs, atol=1e-5)


def test_predict_and_evaluate_take_the_flag_that_they_print(capsys):
    train(Config(dataset=write(patients(0)), out="run", **QUICK))
    path, clean = write(patients(1, ("M", "F")), "odd.csv"), write(patients(1), "clean.csv")
    assert main(["predict", "run", path]) == 0
    assert "give --recode sex:f=female,m=male." in capsys.readouterr().err
    recode = ["--recode", "sex:f=female,m=male"]
    assert main(["predict", "run", path, *recode]) == 0
    written = pl.read_csv("scores.csv")
    assert set(written["sex"]) == {"M", "F"}
    np.testing.assert_allclose(written["score"], load("run").predict(clean)["score"])
    for name, words in (("odd", [path, *recode]), ("clean", [clean])):
        assert main(["evaluate", "run", *words, "--resamples", "100", "--out", name]) == 0
    assert Path("odd/evaluation.csv").read_text() == Path("clean/evaluation.csv").read_text()


@pytest.mark.parametrize("changes", [{"a,b": "c"}, {"10:30": "late"}, {"<=5": "low", "x": "<=5"}, {"-1": ""}])
def test_the_printed_flag_reads_back(changes):
    typed = shlex.split(as_flag("my column", changes))[1]
    assert list(map(parts_of, recodings(typed))) == [("my column", *pair) for pair in changes.items()]


def test_flags_that_are_printed_for_one_column_each_add_up():
    path = write(patients(0, ("M", "F")) | {"smokes": ["Y", "N"] * 75})
    words = ["--recode", "sex:M=Male", "--recode", "smokes:Y=yes", "--drop-columns", "age", "--drop-columns", "bmi"]
    assert main(["--dataset", path, "--label", "ill", "--rounds", "0", "--charts", "no", "--out", "run", *words]) == 0
    settings = load("run").settings
    assert [*settings["recode"], *settings["drop_columns"]] == ["sex:M=Male", "smokes:Y=yes", "age", "bmi"]


def test_mistakes_in_the_flag_are_named():
    path = write(patients(0))
    for typed, message in (("M=Male", "COLUMN:OLD=NEW"), ("sx:M=Male", "not a column"), ("sex:M=a,m=b", "two ways")):
        with pytest.raises(InputError, match=message):
            read(path, recode=typed)
    assert "'mal', which no cell of 'sex' holds" in read(path, recode="sex:Mal=M").warnings[0]
