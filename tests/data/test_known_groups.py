"""A patient whom a model has learnt from is not tested on, and another hospital's patient of that number is.

The visits are synthetic. A run's split is read from the places that its rows have in their file.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.data.tabular.group_names import name_digests
from tests.support import CHECKOUT, build

QUICK = {"rounds": 1, "local_steps": 1, "clients": 2, "model": "linear", "device": "cpu", "charts": False}
RUN = QUICK | {"dataset": "rows.csv", "label": "ill", "group_column": "person"}
PEOPLE = 150
EARLY, LATER = pl.col("visit") < 3, pl.col("visit") >= 3


def visits(hospital=0):
    """Four visits of each person. The inputs have few values, so most rows repeat."""
    random, person = np.random.RandomState(hospital), np.repeat(np.arange(PEOPLE), 4)
    traits = {name: random.randint(kinds, size=PEOPLE)[person] for name, kinds in (("sex", 2), ("born", 4))}
    ill = random.choice(["yes", "no"], len(person))
    return pl.DataFrame({"person": person + 1, **traits, "visit": np.tile([1, 2, 3, 4], PEOPLE), "ill": ill})


def with_doses(decimals):
    return visits().with_columns(dose=np.random.RandomState(9).normal(size=4 * PEOPLE).round(decimals))


def without_traits():
    """Nothing but the name tells whose visit a row is."""
    return with_doses(6).drop("sex", "born")


def shuffled(table):
    return table[np.random.RandomState(1).permutation(len(table))]


def split_of(table, **settings):
    """Return the test rows and the warnings."""
    table.write_csv("rows.csv")
    dataset = build(**RUN | settings).task.dataset
    return table[dataset.test.places], " ".join(dataset.warnings)


def people(table):
    return set(table["person"].cast(pl.Float64).cast(int))


def first_run(table, **settings):
    """Return the people whom it tested on."""
    tested, _ = split_of(table, **settings)
    train(Config(**RUN | settings, out="first"))
    return people(tested)


def evaluated(table, *flags):
    """Return the count of rows that were judged, and the warnings."""
    table.write_csv("new.csv")
    assert main(["evaluate", "first", "new.csv", "--resamples", "100", *flags]) == 0
    evaluation = json.loads(Path("evaluation/evaluation.json").read_text())
    return evaluation["figures"][0]["rows"], " ".join(evaluation["warnings"])


def test_patients_keep_their_split_however_their_equal_rows_are_ordered_added_to_or_spelt():
    tested = first_run(early := visits().filter(EARLY))
    name = pl.col("person").cast(pl.String)
    for table in (
        early.sort("visit", maintain_order=True),
        shuffled(early),
        shuffled(visits()),
        shuffled(visits().filter(LATER)),
        shuffled(visits()).with_columns(name.str.zfill(5)),
        shuffled(visits()).with_columns(name + ".0"),
    ):
        assert people(split_of(table, init="first")[0]) == tested


def test_the_groups_are_followed_in_a_column_that_was_renamed_or_is_not_given_again():
    tested = first_run(visits().filter(EARLY))
    later = shuffled(visits().filter(LATER))
    rows, said = split_of(later.rename({"person": "case"}), init="first", group_column="case")
    assert set(rows["case"]) == tested
    assert "known groups keep their earlier split" in said
    assert people(split_of(later, init="first", group_column="", drop_columns="person")[0]) == tested


def test_new_patients_with_the_rows_of_known_ones_are_split_as_usual():
    tested = first_run(visits())
    table = shuffled(pl.concat([visits(), visits().with_columns(pl.col("person") + PEOPLE)]))
    usual = {person for person in people(split_of(table)[0]) if person > PEOPLE}
    assert people(split_of(table, init="first")[0]) == tested | usual


def test_evaluate_leaves_out_later_visits_of_learnt_patients_though_an_input_was_rounded():
    ages = np.random.RandomState(2).uniform(20, 80, PEOPLE).repeat(4)
    table = visits().drop("sex", "born").with_columns(age=ages)
    tested = first_run(table.filter(EARLY))
    learnt = 4 * (PEOPLE - len(tested))
    for grown in (table, table.with_columns(pl.col("age").round(1))):
        rows, said = evaluated(grown)
        assert rows == 4 * len(tested)
        assert said.endswith(f"has learnt from the groups of {learnt} of these 600 rows, so those are left out.")
    assert evaluated(table, "--rows", "all")[0] == 600


@pytest.mark.parametrize("chosen", [EARLY, pl.col("visit") == 1], ids=["two visits", "one visit"])
def test_patients_of_another_hospital_with_the_same_numbers_are_new(chosen):
    first_run(visits().filter(chosen))
    others = visits(hospital=1).filter(chosen)
    rows, said = evaluated(others)
    assert rows == len(others)
    assert "they count as other groups" in said
    assert split_of(others, init="first")[0].equals(split_of(others)[0])
    split_of(others, init="first", folds=2)


def test_a_date_that_rises_with_the_numbers_does_not_make_two_hospitals_one():
    first_run(visits().with_columns(enrolled=pl.col("person") // 10))
    assert evaluated(visits(hospital=1).with_columns(enrolled=pl.col("person") // 10))[0] == 600


def test_each_client_may_number_its_patients_from_1():
    hospitals = [visits(number).with_columns(site=pl.lit(name)) for number, name in enumerate("abc")]
    tested = first_run(pl.concat(hospitals[:2]).filter(EARLY), client_column="site")
    assert evaluated(hospitals[1].filter(LATER))[0] == 2 * len(tested)
    assert evaluated(hospitals[2].filter(LATER))[0] == 2 * PEOPLE


def test_names_are_believed_where_the_inputs_tell_nothing_and_a_prefix_tells_them_apart():
    table = without_traits()
    tested = first_run(table.filter(EARLY))
    rows, said = evaluated(table.filter(LATER))
    assert rows == 2 * len(tested)
    assert "put a prefix before each" in said
    assert evaluated(table.filter(LATER).with_columns(person=pl.format("b{}", "person")))[0] == 2 * PEOPLE


def test_patients_with_new_numbers_are_known_by_their_rows():
    tested = first_run(table := visits())
    numbers = np.random.RandomState(3).permutation(PEOPLE) + 1
    rows, _ = split_of(shuffled(table.with_columns(person=numbers.repeat(4))), init="first")
    # People with equal visits cannot be told apart, and give the same figures.
    expected = table.filter(pl.col("person").is_in(tested))
    assert sorted(rows.drop("person").rows()) == sorted(expected.drop("person").rows())


def test_a_guess_at_the_groups_is_said_and_the_earlier_order_ends_it():
    tested = first_run((table := with_doses(1)).filter(EARLY))
    renamed = pl.concat([table.filter(EARLY), table.filter(LATER)]).with_columns(pl.col("person") + 1000)
    assert "in their earlier order" in split_of(shuffled(renamed), init="first")[1]
    rows, said = split_of(renamed, init="first")
    assert people(rows) == {person + 1000 for person in tested}
    assert "in their earlier order" not in said


@pytest.mark.parametrize("decimals", [4, 2], ids=["a few rows repeat", "many do"])
def test_no_visit_of_a_learnt_patient_is_tested_on_though_all_were_renamed_reordered_and_added_to(decimals):
    table = with_doses(decimals)
    table = table.with_columns(table[name].scatter(0, table[name][4]) for name in ("sex", "born", "dose"))
    tested = {person + 1000 for person in first_run(table.filter(EARLY))}
    renamed = shuffled(table.with_columns(pl.col("person") + 1000))
    rows, said = evaluated(renamed)
    assert 0 < rows <= 4 * len(tested)
    assert ("The groups are guessed" in said) == (decimals == 2)
    own_split = renamed.with_columns(
        split=pl.when(pl.col("person") % 2 == 0).then(pl.lit("test")).otherwise(pl.lit("train"))
    )
    own_split.write_csv("rows.csv")
    names = build(**RUN, init="first", split_column="split").task.dataset.test.group_names
    assert set(names) <= set(name_digests(pl.Series(sorted(tested)).cast(pl.String)))


def test_rows_without_a_name_are_not_one_group():
    table = without_traits().with_columns(pl.when(pl.col("person") > 20).then("person"))
    tested = first_run(table.filter(EARLY)) - {None}
    assert evaluated(table.filter(LATER))[0] == 2 * (len(tested) + 20)


def test_your_own_test_rows_lose_the_later_visits_of_learnt_patients():
    tested = first_run(visits().filter(EARLY))
    visits().filter(LATER).write_csv("test.csv")
    visits(hospital=1).with_columns(pl.col("person") + PEOPLE).write_csv("rows.csv")
    assert len(build(**RUN, init="first", test_data="test.csv").task.dataset.test) == 2 * len(tested)


def test_a_split_by_time_keeps_later_visits_and_counts_them():
    first_run((table := with_doses(6)).filter(EARLY), time_column="visit")
    rows, said = evaluated(table)
    assert rows == 3 * PEOPLE
    assert "other rows of the groups of 450 of these 600 rows. They stay" in said
    for groups in ({}, {"group_column": "", "drop_columns": "person"}):
        rows, said = split_of(table, init="first", time_column="visit", **groups)
        assert rows.equals(table.filter(pl.col("visit") == 4))
        assert "other rows of the groups of 150 of the 150 test rows. They stay" in said


@pytest.mark.parametrize("settings", [{"folds": 2}, {"dp": "example", "epsilon": 8}])
def test_later_visits_are_refused_where_the_split_cannot_be_kept(settings):
    first_run(visits().filter(EARLY))
    shuffled(visits().filter(LATER)).write_csv("later.csv")
    with pytest.raises(InputError, match="has learnt from the groups of"):
        build(**RUN | settings | {"dataset": "later.csv", "init": "first"})


def test_a_run_without_a_record_knows_its_groups_from_its_table():
    tested = first_run(visits().filter(EARLY))
    shutil.rmtree("first/private", ignore_errors=True)
    assert evaluated(visits().filter(LATER))[0] == 2 * len(tested)


def test_a_shared_folder_confirms_no_guessed_name():
    first_run(visits().with_columns(person=pl.format("{}0000001", "person")))
    shared = b"".join(path.read_bytes() for path in Path("first").rglob("*") if path.is_file())
    assert b"10000001" not in shared
    assert hashlib.sha256(b"10000001").digest()[:8] not in shared
    assert list(safetensors.numpy.load_file("first/private/rows.safetensors")) == ["sealed"]


def test_a_stored_record_still_finds_its_groups():
    shutil.copytree(CHECKOUT / "tests/runs/rows-2", ".", dirs_exist_ok=True)
    tested = json.loads(Path("first/report.json").read_text())["test"]["groups"]
    rows, said = evaluated(visits().filter(LATER))
    assert rows == 2 * tested
    assert "names alone" not in said
    assert evaluated(visits(hospital=1))[0] == 600


def test_a_run_without_the_groups_of_its_start_says_that_its_intervals_ignore_them():
    first_run(table := with_doses(6))
    assert "same --group-column" in split_of(table, init="first", group_column="", drop_columns="person")[1]
    assert "same --group-column" not in split_of(table, init="first")[1]


@pytest.mark.parametrize("loss", ["first", "first/private"], ids=["folder", "record"])
@pytest.mark.parametrize("keeps_split", [True, False])
def test_where_a_start_is_lost_only_a_split_that_was_kept_apart_from_it_is_above_doubt(loss, keeps_split):
    first_run(table := with_doses(6))
    # In another order, the usual split tests on other people.
    (some := shuffled(table.filter(pl.col("person") <= 100))).write_csv("rows.csv")
    train(Config(**RUN, init="first", keep_split=keeps_split, out="second"))
    assert main(["card", "second", "--out", "card.html"]) == 0
    assert ("may flatter it" in Path("card.html").read_text()) != keeps_split
    shutil.rmtree(loss)
    assert ("flatters the model" in split_of(some, init="second")[1]) != keeps_split
    assert "flatters the model" in split_of(table, init="second")[1]


def test_a_model_file_without_its_folder_may_flatter():
    first_run(table := with_doses(6))
    shutil.copy("first/model.safetensors", "alone.safetensors")
    assert "flatters the model" in split_of(table, init="alone.safetensors")[1]
    assert "flatters the model" not in split_of(table, init="first")[1]
