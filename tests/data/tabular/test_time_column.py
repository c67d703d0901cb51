"""--time-column tests on the latest rows, however their times are written. The tables are synthetic."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from fedminimax import Config, InputError, train
from fedminimax.data.dataset import DATE, TIME
from fedminimax.training.build import Components
from tests.data.tabular.support import read, write
from tests.support import assert_same_run

ROWS = 300
ORDER = np.random.default_rng(0).permutation(ROWS)
DAYS = [datetime(2022, 11, 3, 7, 5) + timedelta(days=2 * step, minutes=step) for step in range(ROWS)]


def table(times, path="table.csv"):
    """The rows are shuffled, and `rank` says where each belongs."""
    columns = {"when": [times[row] for row in ORDER], "rank": [f"r{row:03}" for row in ORDER]}
    return write(columns | {"x": ORDER % 7, "y": ORDER % 2}, path)


def held_out(path, **settings):
    test = read(path, time_column="when", client_column="rank", **settings).test
    return sorted(int(name[1:]) for name in test.owners)


def latest(times):
    """The rows after the time at which four fifths of them have passed."""
    return [row for row in range(len(times)) if row > times.index(cut := times[239]) and times[row] != cut]


def spelt(form, days=DAYS):
    return [f"{day:{form}}" for day in days]


@pytest.mark.parametrize("keeps_zeros", [True, False])
@pytest.mark.parametrize("form", ["%d%m%Y", "%m%d%Y", "%Y%m%d", "%m%Y", "%Y%m", "%m.%Y", "%d%m%Y%H%M", "%m%d%Y%H%M%S"])
def test_dates_with_a_whole_year_give_the_latest_rows(form, keeps_zeros):
    times = [each if keeps_zeros else each.lstrip("0") for each in spelt(form)]
    assert held_out(table(times)) == latest(times)


@pytest.mark.parametrize(
    ("form", "name", "days"),
    [
        ("%d%m%y", "ddmmyy", DAYS),
        ("%m%d%y", "mmddyy", DAYS),
        ("%y%m%d", "yymmdd", DAYS),
        ("%y%m%d", "yymmdd", [day - timedelta(days=23 * 365) for day in DAYS]),
        ("%m%y", "mmyy", DAYS),
        ("%d%m%Y", "ddmmyyyy", sorted(day.replace(day=day.day % 12 + 1, hour=0, minute=0) for day in DAYS)),
    ],
)
def test_a_doubt_is_refused_with_a_flag_that_settles_it(form, name, days):
    path = table(times := [each.lstrip("0") for each in spelt(form, days)])
    with pytest.raises(InputError, match=f"line \\d+, column 'when'.* may .*--time-format {name}"):
        held_out(path)
    assert held_out(path, time_format=name) == latest(times)


def test_the_order_of_other_dates_settles_it_too():
    assert held_out(table(times := spelt("%d%m%y")), date_order="dmy") == latest(times)


@pytest.mark.parametrize(
    ("start", "step"),
    [(0, 1), (1, 0.5), (-50, 1), (1800, 1), (10_100, 1), (10_180, 1), (40_100, 1), (45_000, 2), (110_100, 4)]
    + [(1_701_000_000 * unit, seconds * unit) for unit in (1, 1000) for seconds in (1, 3600, 86_400)],
)
def test_running_numbers_and_unix_times_are_sorted_as_numbers(start, step):
    times = [start + step * row for row in range(ROWS)]
    assert held_out(path := table(times)) == latest(times)
    assert TIME in read(path, time_column="when").test.fields


def test_a_mistyped_date_is_named():
    with pytest.raises(InputError, match="'31022023' is no date of the form ddmmyyyy"):
        held_out(table(["31022023", *spelt("%d%m%Y")[1:]]))


def test_dates_that_fit_no_one_format_are_refused():
    with pytest.raises(InputError, match="seems to end in a year"):
        held_out(table([f"{day.day}{day.month}{day.year}" for day in DAYS]))
    table(spelt("%d%m%Y"), "sites/a.csv")
    table(spelt("%Y%m%d"), "sites/b.csv")
    with pytest.raises(InputError, match=r"a\.csv.* seems to end in a year"):
        held_out("sites")


def test_a_stored_run_goes_on_with_the_split_that_it_began_on(monkeypatch):
    """It is stored as by a release that has no --time-format, and that sorted all digits as numbers."""
    first = Config(dataset=table(spelt("%d%m%Y")), time_column="when", model="linear", clients=2, rounds=2)
    train(first.replace(time_format="number", out="unbroken"))
    with monkeypatch.context() as patch:
        unused = Components.unused_settings
        patch.setattr(Components, "unused_settings", lambda self: unused(self) | {"time_format": "there is none"})
        folder = train(first.replace(time_format="number", rounds=0, out="run")).folder
    assert "time_format" not in (folder / "config.toml").read_text()
    train(first.replace(out="run"))
    assert_same_run("run", "unbroken")
    assert DATE in read("table.csv", time_column="when").test.fields
