"""--time-column tests on the latest rows, however their times are written. The tables are synthetic."""

import re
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
DECADES = [datetime(1950, 1, 3) + timedelta(days=80 * step) for step in range(ROWS)]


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


def advised(path, **settings):
    """Return the patterns that the refusal offers."""
    with pytest.raises(InputError, match=r"line \d+, column 'when'") as refusal:
        held_out(path, **settings)
    return re.findall(r"--time-format (%\S*\w)", str(refusal.value))


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m", "%Y%j", "%G%V", "%Y.%m", "%Y%m%d%H", "%Y%m%d%H%M%S"])
def test_dates_that_begin_with_a_whole_year_need_no_flag(form):
    assert held_out(path := table(times := spelt(form))) == latest(times)
    assert DATE in read(path, time_column="when").test.fields


@pytest.mark.parametrize(
    ("form", "days"),
    [(form, DAYS) for form in ("%d%m%Y", "%m%d%Y", "%m%Y", "%m.%Y", "%V%G", "%d%m%y%H%M", "%d%m%Y%H", "%m%d%Y%H%M%S")]
    + [(form, DECADES) for form in ("%d%m%y", "%m%d%y", "%y%m%d", "%m%y", "%y%m", "%y%j")],
)
def test_other_digits_are_refused_with_a_pattern_that_gives_the_latest_rows(form, days):
    path = table(times := [each.lstrip("0") for each in spelt(form, days)])
    assert form in advised(path)
    assert held_out(path, time_format=form) == latest(times)


def test_months_after_a_point_are_no_fractions():
    path = table(times := [f"{day.year}.{day.month}" for day in DAYS])
    assert advised(path) == ["%Y.%m"]
    assert held_out(path, time_format="%Y.%m") == latest(times)
    with pytest.raises(InputError, match=r"'202\d.1' is no date"):  # October has lost its zero.
        held_out(table([each.rstrip("0") for each in times]), time_format="%Y.%m")


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d.%m.%y %H:%M", "%d-%b-%y"])
def test_years_of_two_digits_end_where_the_unused_years_begin(form):
    times = spelt(form, DECADES)
    assert held_out(table(times)) == latest(times)
    times[:50] = spelt(form.replace("%y", "%Y"), DECADES[:50])
    assert held_out(table(times)) == latest(times)


def test_a_whole_century_of_two_digit_years_is_refused():
    days = [datetime(1920, 1, 13) + timedelta(days=122 * step) for step in range(ROWS)]
    with pytest.raises(InputError, match="do not show its century"):
        held_out(table(spelt("%m/%d/%y", days)))
    assert held_out(table(times := spelt("%Y-%m-%d", days))) == latest(times)


@pytest.mark.parametrize("form", ["%y/%m/%d", "%Y%m%dT%H%M%S"])
def test_a_pattern_reads_text_too(form):
    path = table(times := spelt(form))
    assert advised(path) == [form]
    assert held_out(path, time_format=form, drop_columns="when") == latest(times)


@pytest.mark.parametrize("time_format", ["%d%m%y", "number"])
def test_a_format_that_the_cells_do_not_have_is_refused(time_format):
    with pytest.raises(InputError, match="or --time-format auto"):
        held_out(table(spelt("%Y-%m-%d")), time_format=time_format)


@pytest.mark.parametrize("time_format", ["ddmmyy", "%d%m", "%Y%Q", "%Y%Y", "%Y%"])
def test_a_pattern_must_be_valid_and_have_a_year(time_format):
    with pytest.raises(InputError, match="strptime pattern with a year"):
        Config(time_format=time_format)


@pytest.mark.parametrize(
    ("start", "step"),
    [(0, 1), (1, 0.5), (-50, 1), (1800, 1), (1990, 0.25), (10_100, 1), (10_180, 1), (19_000, 7), (40_100, 1)]
    + [(45_000, 2), (45_001, 5), (110_100, 4)]
    + [(1_701_000_000 * unit, seconds * unit) for unit in (1, 1000) for seconds in (1, 3600, 86_400)],
)
def test_running_numbers_and_unix_times_are_sorted_as_numbers(start, step):
    times = [start + step * row for row in range(ROWS)]
    dataset = read(table(times), time_column="when")
    assert sorted(dataset.test.fields[TIME].tolist()) == times[240:]


@pytest.mark.parametrize(
    ("times", "stray"),
    [
        (spelt("%d%m%Y"), "31022023"),
        (spelt("%d%m%Y"), "00000000"),
        (spelt("%Y%m%d"), "99999999"),
        (spelt("%Y-%m-%d"), "9999-12-31"),
        (range(ROWS), "99999"),
    ],
)
def test_a_cell_that_is_no_time_is_named(times, stray):
    with pytest.raises(InputError, match=f"'{stray}' is (no date|far later)"):
        held_out(table([stray if row % 7 == 0 else time for row, time in enumerate(times)]))


@pytest.mark.parametrize(
    "times",
    [
        [f"{day.day}{day.month}{day.year}" for day in DAYS],
        [f"{day.year}{day.month}{day.day}" for day in DAYS],
        spelt("%d%m%Y")[:150] + spelt("%Y%m%d")[150:],
        spelt("%d%m"),
        spelt("%m%d"),
    ],
)
def test_dates_that_no_pattern_reads_are_refused(times):
    with pytest.raises(InputError, match="Write all the dates as in 2024-01-31"):
        held_out(table(times))


def test_the_start_of_a_run_says_how_the_times_were_read():
    said = read(
        table(spelt("%d%m%y", DECADES)), time_column="when", time_format="%d%m%y", validation_share=0
    ).description
    first, cut, after, last = (f"{DECADES[row]:%Y-%m-%d}" for row in (0, 239, 240, -1))
    assert f"when, read as dates; train {first} to {cut}, test {after} to {last}" in said
    said = read(table(range(ROWS)), time_column="when", validation_share=0).description
    assert "when, read as plain numbers; train 0 to 239, test 240 to 299" in said


@pytest.mark.parametrize("form", ["%d%m%Y", "%m/%d/%y"])
def test_a_stored_run_goes_on_with_the_split_that_it_began_on(form, monkeypatch):
    """It is stored as by a release that has no --time-format, and that sorted all digits as numbers."""
    first = Config(dataset=table(spelt(form, DECADES)), time_column="when", model="linear", clients=2, rounds=2)
    earlier = first.replace(time_format="number", conventions=1)
    train(earlier.replace(out="unbroken"))
    with monkeypatch.context() as patch:
        unused = Components.unused_settings
        patch.setattr(Components, "unused_settings", lambda self: unused(self) | {"time_format": "there is none"})
        folder = train(earlier.replace(rounds=0, out="run")).folder
    assert "time_format" not in (folder / "config.toml").read_text()
    train(first.replace(out="run"))
    assert_same_run("run", "unbroken")
    assert held_out("table.csv", time_format="number", conventions=1) != list(range(240, ROWS))
