"""Years of two digits give what the years in full give, or a refusal. The tables are synthetic."""

import json
from datetime import date, timedelta

import numpy as np
import pytest

from fedminimax import Config, InputError, train
from fedminimax.config.starting import facts_of
from fedminimax.data.dataset import DATE
from fedminimax.training.build import Components
from tests.data.tabular.support import encoded, encoded_by, read, same, seconds, write
from tests.support import assert_same_run

ROWS = 300
PRIVATE = {"dp": "example", "epsilon": 1000, "privacy_seed": "fixed"}


def days(first, last):
    start, span = date(first, 1, 13), (date(last, 12, 31) - date(first, 1, 13)).days
    return [start + timedelta(int(each)) for each in np.random.default_rng(0).permutation(np.linspace(0, span, ROWS))]


def table(dates, form, name="dob", path="table.csv"):
    rows = np.arange(len(dates))
    return write({name: [f"{day:{form}}" for day in dates], "x": rows % 7, "y": rows % 2}, path)


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d.%m.%y 00:00", "%d-%b-%y"])
@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("dob", 1935, 2005), ("dob", 1920, 1950), ("dob", 2010, 2024), ("né", 1950, 1967), ("due", 2020, 2040)],
)
def test_short_years_give_the_inputs_of_full_ones(name, first, last, form):
    clean = read(table(days(first, last), "%F", name))
    assert same(read(table(days(first, last), form, name)), clean)


@pytest.mark.parametrize("settings", [{"scaling": "standard"}, PRIVATE])
def test_so_they_do_under_other_fits(settings):
    clean, short = (read(table(days(1935, 2005), form), **settings) for form in ("%F", "%m/%d/%y"))
    assert clean.encoding["columns"][0]["kind"] == "date"
    assert same(short, clean)


@pytest.mark.parametrize(("name", "first", "last"), [("dob", 1935, 2005), ("dob", 1910, 1950), ("seen", 1960, 1972)])
def test_a_single_new_row_gets_the_century_of_the_training_rows(name, first, last):
    dataset = read(table(days(first, last), "%F", name))
    for day in (date(first, 3, 14), date(last, 3, 14)):
        full, short = (encoded(table([day], form, name, "new.csv"), dataset)[1] for form in ("%F", "%m/%d/%y"))
        assert short.equal(full)


def test_a_new_row_that_may_be_of_either_century_is_refused():
    dataset = read(table(days(1935, 2005), "%F"))
    with pytest.raises(InputError, match=r"line 2, column 'dob': '03/14/20' has a year of two digits"):
        encoded(table([date(2020, 3, 14)], "%m/%d/%y", path="new.csv"), dataset)


def test_a_few_short_years_follow_the_full_ones():
    dates = days(1890, 1930)
    clean = read(table(dates, "%F"))
    cells = [f"{day:%m/%d/%y}" if day.year > 1925 else f"{day:%m/%d/%Y}" for day in dates]
    assert same(read(table(cells, "")), clean)


@pytest.mark.parametrize(
    ("name", "dates", "form", "cause"),
    [
        ("dob", days(1922, 2020), "%m/%d/%y", "do not show its century"),
        ("dob", days(1925, 1929), "%m/%d/%y", "do not show its century"),
        ("due", days(2030, 2055), "%m/%d/%y", "do not show its century"),
        ("seen", days(2021, 2024), "%y/%m/%d", "may have the year first"),
    ],
)
def test_a_doubtful_column_is_refused_with_advice_that_works(name, dates, form, cause):
    path = table(dates, form, name)
    with pytest.raises(InputError, match=f"column '{name}'.*{cause}.*2024-01-31, or give --drop-columns {name}"):
        read(path)
    read(path, drop_columns=name)
    read(table(dates, "%F", name))


@pytest.mark.parametrize(("form", "time_format"), [("%m/%d/%y", "auto"), ("%d%m%y", "%d%m%y")])
def test_a_time_column_has_the_same_centuries(form, time_format):
    dates = days(1955, 1965)
    test = read(table(dates, form, "when"), time_column="when", time_format=time_format).test
    assert test.fields[DATE].max() == seconds(max(dates))


def test_a_stored_run_goes_on_and_its_model_predicts_as_it_did(monkeypatch, tmp_path):
    dates = days(1935, 2005)
    quick = {"dataset": table(dates, "%m/%d/%y"), "clients": 2, "local_steps": 1, "eval_every": 1}
    stored = Components.stored_settings
    with monkeypatch.context() as patch:
        patch.setattr(Components, "stored_settings", lambda self: _without_centuries(stored(self)))
        train(Config(**quick, centuries="posix", rounds=1, out=tmp_path / "stored"))
    train(Config(**quick, rounds=2, out=tmp_path / "stored"))
    train(Config(**quick, centuries="posix", rounds=2, out=tmp_path / "unbroken"))
    assert_same_run(tmp_path / "stored", tmp_path / "unbroken")

    encoding = facts_of(tmp_path / "stored/model.safetensors")["encoding"]
    assert "centuries" not in json.dumps(encoding)
    short, full = (encoded_by(encoding, table([date(2064, 3, 14)], form))[1] for form in ("%m/%d/%y", "%F"))
    assert short.equal(full)


def _without_centuries(settings):
    return {name: value for name, value in settings.items() if name != "centuries"}
