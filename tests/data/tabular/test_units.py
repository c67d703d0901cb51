"""Numbers with units, durations and times of day. The tables are synthetic."""

import json
import math
import re
import shlex
from datetime import date, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from fedminimax import Config, InputError, train
from fedminimax.data.tabular.amounts import amount_of
from fedminimax.data.tabular.units import name_of
from fedminimax.training.build import Components, read_data
from tests.data.tabular.support import encoded, encoded_by, kinds, parts, read, same, write
from tests.support import assert_same_run

ROWS = 120
COUNTS = np.random.default_rng(0).integers(20, 400, ROWS).tolist()
MINUTES = np.random.default_rng(1).integers(24 * 60, size=ROWS).tolist()
LABELS = [0, 1] * (ROWS // 2)


def table(cells, path="table.csv", **dialect):
    other = np.arange(len(cells)) % 7
    return write({"x": cells, "other": other, "y": np.arange(len(cells)) % 2}, path, **dialect)


def unit_of(dataset):
    return dataset.encoding["columns"][0].get("unit")


def inputs_for(cells, dataset):
    _, inputs, warnings = encoded(table(cells, "new.csv"), dataset)
    return inputs[:, :-1].numpy(), " ".join(warnings)


@pytest.mark.parametrize(
    ("forms", "unit"),
    [
        (["{} bhp", "{}bhp", "{} BHP"], "bhp"),
        (["{} kg", "{} Kgs.", "{}.0 kilograms", "kg {}"], "kg"),
        (["{} sq. ft.", "{} sqft", "{} ft²"], "ft2"),
        (["{}°C", "{} ℃"], "°c"),
        (["{} µg/L", "{} μg/l"], "μg/l"),
        (["Rs. {}", "₹{}", "{} INR"], "₹"),
        (["{} review", "{} Reviews"], "review"),
        (["{}g"], "g"),
        (["{} s", "{} seconds", "PT{}S"], "seconds"),
    ],
)
def test_a_number_with_one_unit_gives_the_plain_numbers_inputs(forms, unit):
    dataset = read(table([forms[row % len(forms)].format(count) for row, count in enumerate(COUNTS)]))
    assert same(dataset, read(table(COUNTS)))
    assert (unit_of(dataset), dataset.encoding["format"], dataset.warnings) == (unit, 3, ())
    assert f"x ({unit}" in dataset.description


@pytest.mark.parametrize("form", ["{}'{}\"", "{}' {}''", "{} ft {} in", "{} feet, {} inches"])
def test_feet_and_inches_are_inches(form):
    inches = [54 + count % 24 for count in COUNTS]
    dataset = read(table(["6'" if each == 72 else form.format(*divmod(each, 12)) for each in inches]))
    assert same(dataset, read(table(inches)))
    assert unit_of(dataset) == "in"


@pytest.mark.parametrize("form", ["1.{}.3 kg", "{}0s"])
def test_cells_that_only_look_like_amounts_stay_categories(form):
    assert kinds(read(table([form.format(180 + count % 20) for count in COUNTS])))["x"] == "category"


def test_a_unit_goes_with_the_files_decimal_mark():
    cells = [f"{count / 10} kg".replace(".", ",") for count in COUNTS]
    assert same(read(table(cells, delimiter=";")), read(table([count / 10 for count in COUNTS])))


def test_a_doubtful_decimal_mark_leaves_the_column_until_the_flag_settles_it():
    path = table([f"1.{count:03} cc" for count in COUNTS], delimiter=";")
    assert "x" not in kinds(dataset := read(path))
    assert "--decimal comma" in dataset.warnings[0]
    assert same(read(path, decimal="comma"), read(table([1000 + count for count in COUNTS])))


@pytest.mark.parametrize(
    ("seconds", "texts"),
    [
        (
            10_200,
            ["2h 50m", "2h50m", "2 hours and 50 minutes", "2 hr, 50 min", "170 min", "2:50:00", "2h50", "PT2H50M"],
        ),
        (93_784, ["1 day, 2:03:04", "1 days 02:03:04", "26:03:04", "1d 2h 3m 4s", "P1DT2H3M4S"]),
        (-3600, ["-1 days +23:00:00", "-1:00:00", "-1 h"]),
        (83.5, ["1:23.5", "1m 23.5s", "83500 ms"]),
        (80_400, ["22:20", "22:20:00", "10:20 PM", "10.20pm", "10:20 p.m.", "22:20:00+01:00"]),
        (1200, ["12:20 AM", "00:20"]),
        (43_200, ["12 PM"]),
        (1.5 * 365.2425 * 86_400, ["18 months", "1 year 6 months", "1yr 6m", "1.5 years old", "P1Y6M"]),
    ],
)
def test_the_ways_to_write_a_time(seconds, texts):
    for text in texts:
        amount = amount_of(text)
        assert float(amount.number or 1) * amount.factor == pytest.approx(seconds), text


def test_units_that_end_like_plurals_stay_apart():
    assert [name_of(word) for word in ("ms", "m/s", "ps", "inches", "boxes", "glasses")] == (
        ["ms", "m/s", "ps", "in", "box", "glass"]
    )


def test_durations_are_alike_in_text_and_in_the_types_of_frames():
    plain = read(table([60 * count for count in COUNTS]))
    short = [f"{count // 60}h {count % 60}m" if count >= 60 else f"{count}m" for count in COUNTS]
    typed = pl.read_csv("table.csv").with_columns(x=pl.duration(seconds="x"))
    typed.write_parquet("typed.parquet")
    frame = pd.read_csv("table.csv").assign(x=lambda rows: pd.to_timedelta(rows["x"], unit="s"))
    frame.to_csv("pandas.csv", index=False)
    for dataset in (*map(read, (table(short), "typed.parquet", "pandas.csv")), read_data(Config(dataset=frame))):
        assert same(dataset, plain)
        assert unit_of(dataset) == "seconds"


def test_minutes_and_seconds_beside_hours_are_remembered():
    seconds = [12 * count for count in COUNTS]
    cells = [str(timedelta(seconds=each)).removeprefix("0:") for each in seconds]
    dataset, plain = read(table(cells)), read(table(seconds))
    assert same(dataset, plain)
    assert inputs_for(["12:30"], dataset)[0] == inputs_for([750], plain)[0]


def test_a_time_of_day_wraps_at_midnight_however_it_is_stored():
    times = [time(each // 60, each % 60) for each in MINUTES]
    dataset = read(table([f"{each:%H:%M}" for each in times]))
    assert "x (time of day)" in dataset.description
    minute = 2 * math.pi / 1440
    expected = [[-minute, 1], [minute, 1], [1, 0]]
    np.testing.assert_allclose(inputs_for(["23:59", "12:01 AM", "6 am"], dataset)[0], expected, atol=1e-4)
    assert "'x' holds durations" in inputs_for(["2h 50m"], dataset)[1]

    frame = pl.read_csv("table.csv").with_columns(x=pl.Series(times))
    frame.write_parquet("typed.parquet")
    with xlsxwriter.Workbook("book.xlsx") as book:
        frame.write_excel(book)
    for path in ("typed.parquet", "book.xlsx"):
        np.testing.assert_allclose(read(path).train.values, dataset.train.values, atol=1e-4)


def test_times_that_never_come_near_midnight_keep_their_order():
    seconds = [7200 + 30 * count for count in COUNTS]
    assert same(read(table([str(timedelta(seconds=each)) for each in seconds])), read(table(seconds)))


@pytest.mark.parametrize(
    "values",
    [
        [f"P{n}" for n in range(20)],
        [f"{n}B" for n in range(20)],
        [f"{n}{seat}" for n in range(5) for seat in "ACDF"],
        [f"{n}th" for n in range(4, 20)],
        [f"Ward {n}" for n in range(20)],
        [f"rs{1000 + n}" for n in range(20)],
        [f"E11.{n}" for n in range(20)],
        [f"{1000 + n} {letters}" for n in range(5) for letters in ("KG", "LB", "AB", "XZ", "CM", "PE", "TR")],
        [
            f"{n} {street}"
            for n in range(5)
            for street in ("Broadway", "Bowery", "Strand", "Mall", "Kingsway", "Poultry")
        ],
        [f"{n}{sex}" for n in range(30, 40) for sex in "MF"],
        [*(f"{n}-{n + 4} years" for n in range(0, 65, 5)), "65+ years"],
        [f"{n}:00-{n + 1}:00" for n in range(20)],
        [f"{half}H{year}" for half in (1, 2) for year in range(15, 25)],
        ["< 1 year", *(f"{n} years" for n in range(1, 10)), "10+ years"],
        ["3G", "4G", "5G"],
        ["1 star", "2 stars", "3 stars"],
        ["1:10", "1:20", "1:40"],
        ["256 GB", "512 GB", "1 TB"],
        ["250 mg", "500 mg", "5 ml", "10 ml"],
    ],
    ids=lambda values: values[-1],
)
def test_codes_labels_and_ranges_stay_categories(values):
    dataset = read(table(values * 12))
    assert (kinds(dataset)["x"], dataset.encoding["format"]) == ("category", 2)


@pytest.mark.parametrize(
    ("usual", "other", "names"),
    [("{} kg", "{} lbs", "'kg', 'lb'"), ("{} mg/dL", "{} mmol/L", "'mg/dl', 'mmol/l'"), ("${}", "€{}", "'$', '€'")],
)
@pytest.mark.parametrize("numeric", [(), "x"])
def test_mixed_units_are_refused_by_name_and_the_advice_works(usual, other, names, numeric):
    path = table([(other if row == 7 else usual).format(count) for row, count in enumerate(COUNTS)])
    with pytest.raises(InputError, match=f"line 9, column 'x'.* mixes the units {re.escape(names)}") as refusal:
        read(path, numeric=numeric)
    flag, value = shlex.split(re.fullmatch(r".* or give (\S+ \w+)\..*", str(refusal.value))[1])
    assert flag == "--drop-columns"
    assert list(kinds(read(path, numeric=numeric, drop_columns=value))) == ["other"]


@pytest.mark.parametrize("every", [2, 3, 8, 30])
@pytest.mark.parametrize(
    ("usual", "other", "names"),
    [
        ("{} Lakh", "{} Cr", "'lakh', 'cr'"),
        ("Rs. {}.5 Lakh", "Rs. {} Cr", "'₹ lakh', '₹ cr'"),
        ("₹{} Lac", "₹{} Crore", "'₹ lac', '₹ crore'"),
        ("{} sq. ft.", "{} Marla", "'ft2', 'marla'"),
        ("{} tablets", "{} capsules", "'tablet', 'capsule'"),
        ("{} mg", "{} ml", "'mg', 'ml'"),
        ("{}.5M", "{}K", "'m', 'k'"),
    ],
)
def test_two_units_are_refused_whatever_their_words_and_shares(usual, other, names, every):
    path = table([(other if row // 2 % every == 0 else usual).format(row % 13) for row in range(ROWS)])
    with pytest.raises(InputError, match=r"column 'x'.* mixes the units .* --categorical x") as refusal:
        read(path)
    assert all(name in str(refusal.value) for name in names.split(", "))
    assert kinds(read(path, categorical="x"))["x"] == "category"


@pytest.mark.parametrize(("usual", "other"), [("million", "billion"), ("kg", "quintal")])
def test_a_second_word_is_a_second_unit_unless_a_single_cell_has_it(usual, other):
    def with_odd(rows):
        return table([f"{count} {other if row in rows else usual}" for row, count in enumerate(COUNTS)])

    with pytest.raises(InputError, match=f"mixes the units '{usual}', '{other}'"):
        read(with_odd({7, 8}))
    assert "counts as missing" in read(with_odd({7})).warnings[0]


def test_the_files_of_a_folder_must_have_one_unit():
    table([f"{count} kg" for count in COUNTS], "sites/east.csv")
    table([f"{count} lb" for count in COUNTS], "sites/west.csv")
    with pytest.raises(InputError, match=r"west\.csv, line 2, column 'x'.*'kg', 'lb'"):
        read("sites")


def test_a_few_words_among_amounts_are_missing_and_zero_needs_no_unit():
    dataset = read(table(["0", *["null bhp"] * 9, *(f"{count} bhp" for count in COUNTS[10:])]))
    assert same(dataset, read(table([0, *[""] * 9, *COUNTS[10:]])))
    assert "line 3, column 'x': 'null bhp' (one of 9 such cells) is no number in bhp" in dataset.warnings[0]


def test_numeric_reads_what_is_too_doubtful_by_default():
    cells = [("ask", count, f"{count}B", f"{count}B")[row % 4] for row, count in enumerate(COUNTS)]
    dataset = read(table(cells), numeric="x")
    assert same(dataset, read(table([count if row % 4 else "" for row, count in enumerate(COUNTS)])))
    assert unit_of(dataset) == "b"


def test_no_unit_is_saved_that_few_rows_have():
    with pytest.raises(InputError, match="'5 mg' is not a number"):
        read(table(["5 mg", *["0"] * 99]))


@pytest.mark.parametrize(
    ("form", "new"),
    [
        ("{} kg", ["70 kg", "80 kg", "150 lb"]),
        ("{} kg", ["3 sacks"]),
        ("{} min", ["45"]),
        ("{} min", ["45 km"]),
        ("${}", ["€5"]),
    ],
)
def test_new_rows_in_another_unit_are_refused(form, new):
    dataset = read(table([form.format(count) for count in COUNTS]))
    with pytest.raises(InputError, match=f"'{new[-1]}' does not have the unit of the model"):
        inputs_for(new, dataset)


@pytest.mark.parametrize("odd", [("678", "3%"), ("678", "1.234"), ("678", "01/02/2003")])
def test_a_few_titles_that_look_like_numbers_leave_their_column_text(odd):
    titles = [*odd, *(f"The {first}{second} story" for first in "abcdefghijkl" for second in "abcdefghij")]
    assert list(kinds(read(table(titles, delimiter=";")))) == ["other"]


def test_a_placeholder_does_not_hide_mixed_units():
    cells = [
        ("Varies with device", f"{count}.5M", f"{count}M", f"{count}k")[row % 4] for row, count in enumerate(COUNTS)
    ]
    with pytest.raises(InputError, match="mixes the units 'm', 'k'"):
        read(table(cells))


def test_numeric_says_if_it_finds_no_number():
    (warning,) = read(table([f"{count} mAh Battery" for count in COUNTS]), numeric="x").warnings
    assert "--numeric leaves it empty" in warning


def test_a_column_named_as_a_code_is_no_quantity():
    path = write({"PostCode": [f"{10_115 + row % 15} Berlin" for row in range(ROWS)], "y": LABELS})
    assert kinds(read(path)) == {"PostCode": "category"}


def test_new_rows_without_the_unit_or_with_one_too_many_are_named():
    dataset = read(table([f"{count} kg" for count in COUNTS]))
    inputs, warnings = inputs_for(["70", "70 KG"], dataset)
    assert inputs[0] == inputs[1]
    assert "'70' has no unit, and is taken to be in kg" in warnings
    assert "'70 lb' counts as missing" in inputs_for(["70 lb"], read(table(COUNTS), numeric="x"))[1]


def test_the_exported_encoding_names_its_units():
    import onnxruntime

    from fedminimax.inference.onnx.table_graph import table_graph

    columns = {"power": [f"{count} bhp" for count in COUNTS], "leaves": [f"{m // 60}:{m % 60:02}" for m in MINUTES]}
    path = write(columns | {"y": LABELS})
    dataset = read(path, missing=f"power={COUNTS[0]} bhp")
    graph = table_graph(dataset.encoding)
    assert [each.doc_string for each in graph.graph.input] == ["bhp", "seconds"]
    feed = {"power": np.array(COUNTS, float), "leaves": 60.0 * np.array(MINUTES)}
    (inputs,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(inputs, encoded(path, dataset)[1], atol=1e-5)


def test_an_encoding_of_format_3_keeps_its_meaning():
    saved = """{"kind": "table", "format": 3, "names": ["w", "d", "t", "y"], "header": true, "label": "y",
    "reading": {"missing": [], "delimiter": "comma", "decimal": "", "date_order": "", "text_encoding": "", "sheet": ""},
    "columns": [
        {"name": "w", "kind": "number", "flag_missing": true, "mean": 70, "scale": 10, "words_are_missing": false,
            "unit": "kg"},
        {"name": "d", "kind": "number", "flag_missing": false, "mean": 0, "scale": 60, "words_are_missing": false,
            "unit": "seconds (m:ss)"},
        {"name": "t", "kind": "number", "flag_missing": false, "mean": 0, "scale": 1, "limit": 6, "knee": 0,
            "level": false, "cycles": [86400], "spikes": [], "words_are_missing": false, "unit": "seconds"}]}"""
    path = write({"w": ["90 kilos", "?"], "d": ["2:30", "1h 5m"], "t": ["06:00", "12 PM"]})
    expected = [[2, 0, 2.5, 1, 0], [0, 1, 65, 0, -1]]
    np.testing.assert_allclose(encoded_by(json.loads(saved), path)[1], expected, atol=1e-6)


DAYS = [date(2024, 3, 1) + timedelta(day) for day in range(ROWS)]


def test_a_date_has_a_level_that_later_dates_do_not_carry_far():
    dataset = read(table(DAYS))
    inputs, warnings = inputs_for([DAYS[0], DAYS[-1], date(2031, 1, 1)], dataset)
    # Evenly spread values end at √3 deviations.
    assert inputs[:, 0] == pytest.approx([-(3**0.5), 3**0.5, 2], abs=0.2)
    assert not warnings


def test_a_date_has_no_level_where_the_split_is_by_time():
    later, mixed = (table(days, name) for days, name in (([date(2025, 1, 1)] * 9, "a.csv"), (DAYS[::9], "b.csv")))
    for settings, level in (({"time_column": "x"}, False), ({"test_data": later}, False), ({"test_data": mixed}, True)):
        assert read(table(DAYS), **settings).encoding["columns"][0]["level"] == level


def test_a_starting_model_keeps_its_way_of_reading_a_column():
    quick = {"rounds": 0, "charts": False, "baselines": False}
    path = table([f"{count % 12} {'kg' if count % 5 else 'lb'}" for count in COUNTS * 3])
    train(Config(dataset=path, categorical="x", out="words", **quick))
    assert kinds(read(path, init="words"))["x"] == "category"
    train(Config(dataset=table([f"{count} kg" for count in COUNTS], "kg.csv"), out="kg", **quick))
    assert sum(map(len, parts(read(table([f"{count} Kgs" for count in COUNTS[::-1]]), init="kg")))) == ROWS
    with pytest.raises(InputError, match="takes numbers in kg"):
        read(table([f"{count} lb" for count in COUNTS]), init="kg")


def test_a_run_that_began_without_units_goes_on_so(monkeypatch, tmp_path):
    path = write({"x": [f"{count % 12} kg" for count in COUNTS], "day": DAYS, "y": LABELS})
    quick = {"dataset": path, "clients": 2, "local_steps": 1, "eval_every": 1, "charts": False, "baselines": False}
    stored = Components.stored_settings
    with monkeypatch.context() as patch:
        patch.setattr(
            Components,
            "stored_settings",
            lambda self: {name: value for name, value in stored(self).items() if name != "cell_rules"},
        )
        train(Config(**quick, cell_rules=1, rounds=1, out=tmp_path / "stored"))
    train(Config(**quick, rounds=2, out=tmp_path / "stored"))
    train(Config(**quick, cell_rules=1, rounds=2, out=tmp_path / "unbroken"))
    assert_same_run(tmp_path / "stored", tmp_path / "unbroken")
    words, day = read(path, cell_rules=1).encoding["columns"]
    assert (words["kind"], day["level"]) == ("category", False)
