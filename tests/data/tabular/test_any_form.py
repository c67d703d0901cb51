"""Synthetic tables, written as people save them, are read back with the same values."""

import csv
import gzip
import io
from datetime import date
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.tabular.support import CITIES, NAMES, customers, decoded, encoded, read, seconds

ROWS = 16
FORMS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "decimal": st.sampled_from(".,"),
        "thousands": st.sampled_from(["", "the other mark", "'", "\u00a0"]),
        "money": st.sampled_from(["{}", "${}", "{} £"]),
        "dates": st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%Y-%m-%d 00:00:00"]),
        "missing": st.sampled_from(["", "?", "NA", "n/a", "#N/A"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "latin-1", "cp1252"]),
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "top": st.sampled_from(["header", "no header", "title", "padded title", "sep", "index"]),
        "order": st.permutations(NAMES[:-1]),
        **dict.fromkeys(("blank_rows", "spaces", "shouting", "trailing", "gzip"), st.booleans()),
    }
)


def column_of(values):
    return st.lists(st.one_of(values, values, values, st.none()), min_size=ROWS, max_size=ROWS)


VALUES = st.fixed_dictionaries(
    {
        "age": column_of(st.integers(-999, 999)),
        "balance": column_of(st.integers(-(10**7), 10**7).map(lambda cents: cents / 100)),
        "city": column_of(st.sampled_from(CITIES)),
        "joined": column_of(st.dates(date(1950, 1, 1), date(2060, 1, 1))),
    }
)


def spelled(value, row, form):
    if value is None:
        return form["missing"]
    if isinstance(value, float):
        thousands = form["thousands"].replace("the other mark", "." if form["decimal"] == "," else ",")
        return form["money"].format(f"{value:,.2f}".translate({ord(","): thousands, ord("."): form["decimal"]}))
    text = value.strftime(form["dates"]) if isinstance(value, date) else str(value)
    return text.upper() if form["shouting"] and row % 4 == 0 else text


def saved(columns, form):
    names = [*form["order"], "churn"]
    rows = [[spelled(columns[name][row], row, form) for name in names] for row in range(len(columns["churn"]))]
    if form["top"] == "index":
        names, rows = ["", *names], [[str(place), *row] for place, row in enumerate(rows)]
    rows = [names] * (form["top"] != "no header") + rows
    rows = [[f" {cell}  " if form["spaces"] else cell for cell in row] + [""] * form["trailing"] for row in rows]
    if form["blank_rows"]:
        rows[3:3] = [[], [""] * len(rows[0])]
    titles = {"title": [["Customers, by city"], []], "padded title": [["Customers"] + [""] * (len(rows[0]) - 1)]}
    text = io.StringIO()
    text.write(f"sep={form['delimiter']}{form['line_end']}" * (form["top"] == "sep"))
    writer = csv.writer(text, delimiter=form["delimiter"], quoting=form["quoting"], lineterminator=form["line_end"])
    writer.writerows(titles.get(form["top"], []) + rows)
    data, path = text.getvalue().encode(form["encoding"]), Path("table.csv" + ".gz" * form["gzip"])
    path.write_bytes(gzip.compress(data) if form["gzip"] else data)
    return path


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(VALUES, FORMS)
def test_a_table_in_any_form_gives_back_its_values(drawn, form):
    # Rows of plain customers keep every column in use, and with a test file all the rows train.
    columns = {name: drawn.get(name, ["yes", "no"] * (ROWS // 2)) + plain for name, plain in customers(18).items()}
    path = saved(columns, form)
    Path("test.csv").write_bytes(path.read_bytes())
    dataset = read(path, test_data="test.csv", validation_share=0, scaling="exact")

    assert [dataset.classes[label].lower() for label in dataset.train.labels] == columns["churn"]
    found = dict(zip(form["order"], decoded(dataset.train.values, dataset.encoding).values(), strict=True))
    assert found["age"] == pytest.approx(columns["age"], abs=1e-3)
    assert found["balance"] == pytest.approx(columns["balance"], abs=0.009)
    assert found["city"] == [city and city.lower() for city in columns["city"]]
    assert found["joined"] == pytest.approx([day and seconds(day) for day in columns["joined"]], abs=600)
    assert encoded(path, dataset)[1].equal(dataset.train.values)
