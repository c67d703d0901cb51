import gzip
import os
import sys
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from fedminimax import Config, InputError
from fedminimax.config.data_kinds import kind_of
from fedminimax.data.specs import Reading
from fedminimax.data.tabular import limits
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.parsing import date_readings
from tests.data.tabular.support import customers, decoded, encoded, kinds, read, same, seconds, write
from tests.support import CHECKOUT, execute

FRAMES = "1478198377.2,043f,2,00,40,R\n1478198377.3,0000,1,ff,T\n"


def edited(change):
    """The clean file's dataset, after the file's lines have been changed."""
    clean = read(write(customers()))
    lines = Path("table.csv").read_text(encoding="utf-8").splitlines()
    Path("table.csv").write_text("\n".join(change(lines)), encoding="utf-8")
    return clean


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"a.txt": "1,2024-01-01 12:30\n0,2024-01-02 13:30\n"}, "table"),
        ({"a.txt": "# comment\n+1 qid:3 1:0.5 7:1e-3\n-1\n-1 2:1\n"}, "libsvm"),
        ({"a.svm.bz2": "damaged"}, "libsvm"),
        ({"a.csv": FRAMES}, "can"),
        ({"a.csv.gz": FRAMES}, "can"),
        ({"a.csv": "1.5,12,3,40,R\n"}, "table"),
        ({"d/a.csv": FRAMES, "d/README.txt": "logs"}, "can"),
        ({"d/a.csv": "", "d/b.data": "", "d/plot.png": ""}, "table"),
        ({"d/labels.csv": "", "d/1.png": "", "d/2.png": ""}, "images"),
        ({"d/labels.csv": "", "d/train/cat/1.JPG": ""}, "images"),
        ({"d/README.txt": ""}, "images"),
    ],
)
def test_kinds_of_data(files, kind):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert kind_of(Path(next(iter(files))).parts[0]) == kind


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda lines: ["Export", "Made on,2024-05-01", "", *lines], "lines above line 4"),
        (lambda lines: ["About,,,,", "Who,,Where,,", *lines], "passed over line 1, 2"),
        (lambda lines: [lines[0], "years,EUR,,,", *lines[1:]], "passed over line 2"),
        (lambda lines: [*lines, "Total,5,,,"], "starts with 'Total'"),
        (lambda lines: [*lines, "Source: made up"], "from line 62 on"),
        (lambda lines: [*lines[:30], lines[0], *lines[30:]], ""),
        (lambda lines: [lines[0], *(line + "," for line in lines[1:])], ""),
        (lambda lines: [lines[0] + ",", *lines[1:]], ""),
        (lambda lines: [lines[0], *(f"r{place},{line}" for place, line in enumerate(lines[1:]))], ""),
        (lambda lines: [line.replace("New York", '"New\nYork" ') for line in lines], ""),
        (lambda lines: [line.replace(",", "   ").replace("New York", '"New York"') for line in lines], ""),
        (lambda lines: ["0,1,2,3,4", *lines[1:]], ""),
        (lambda lines: ["x,x,,x,y", *lines[1:]], ""),
    ],
)
def test_what_surrounds_the_rows_changes_nothing(change, warning):
    clean = edited(change)
    dataset = read("table.csv")
    assert same(dataset, clean)
    assert warning in "".join(dataset.warnings) if warning else not dataset.warnings


@pytest.mark.parametrize(
    ("change", "message", "fix"),
    [
        (lambda lines: ["a,b,c,d,e", *lines], "lines 1 and 2 both .* --header 2", {"header": 2}),
        (lambda lines: ["2019,2021,place,2024,y", *lines[1:]], "line 1, column 3.*--header yes", {"header": "yes"}),
        (lambda lines: [*lines[:9], "1,2,3", *lines[9:]], "line 10: expected 5 fields .* found 3", None),
        (lambda lines: [*lines[:9], lines[9] + ",more", *lines[10:]], "line 10: expected 5 fields", None),
        (lambda lines: [*lines[:9], '"' + lines[9], *lines[10:]], "line 10: a quote", None),
        (lambda lines: [lines[0], '1,2,"a,,no', '1,2,"b",,no', *lines[1:]], "line 2: a quote", None),
        (lambda lines: lines[:1], "no rows", None),
        (lambda lines: [], "no rows", None),
    ],
)
def test_doubtful_and_broken_lines_are_named(change, message, fix):
    clean = edited(change)
    with pytest.raises(InputError, match=message):
        read("table.csv")
    assert not fix or same(read("table.csv", **fix), clean)


def test_a_table_of_words_has_a_header_only_if_its_first_row_is_unlike_the_rest():
    columns = {name: customers()[name] for name in ("city", "churn")}
    assert same(read(write(columns)), read(write(columns, "bare.csv", header=False)))


def test_a_word_that_recurs_among_numbers_makes_no_header():
    dataset = read(write({"x": ["3+", 1, 2] * 6, "y": [0, 1] * 9}, header=False))
    assert dataset.encoding["names"] == ["column 1", "column 2"]


def with_column(cells, **dialect):
    return write({"x": cells * 6, "y": ["a", "b"] * 3 * len(cells)}, **dialect)


def values_of(path, **settings):
    dataset = read(path, scaling="exact", **settings)  # Its inputs can be worked back.
    return decoded(encoded(path, dataset)[1], dataset.encoding)["x"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12%", "0", "7,5 %"], [0.12, 0, 0.075]),
        (["(1,200.50)", "−3", "4-", "USD 5", "1e3"], [-1200.5, -3, -4, 5, 1000]),
        (["1,23,456", "124,456"], [123_456, 124_456]),
        (["1.234", "0.5"], [1.234, 0.5]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["2024-03-01T10:00:00+05:30", "Mar 1, 2024 1:05 PM"], ["2024-03-01T04:30", "2024-03-01T13:05"]),
        (["29-Feb-24", "1.3.2024", "2024-04"], ["2024-02-29", "2024-03-01", "2024-04-01"]),
    ],
)
def test_notations(cells, expected):
    numbers = [seconds(value) if isinstance(value, str) else value for value in expected]
    assert values_of(with_column(cells, delimiter=";"))[: len(cells)] == pytest.approx(numbers, rel=1e-8, abs=1e-4)


@pytest.mark.parametrize(
    ("cells", "delimiter", "flag", "readings"),
    [
        (["7", "1.234"], ";", "decimal", {"point": 1.234, "comma": 1234}),
        (["7", "1,234"], "\t", "decimal", {"point": 1234, "comma": 1.234}),
        (["1/1/2024", "01/02/2024"], ",", "date_order", {"dmy": seconds("2024-02-01"), "mdy": seconds("2024-01-02")}),
    ],
)
def test_a_value_with_two_readings_needs_a_flag_once(cells, delimiter, flag, readings):
    path = with_column(cells, delimiter=delimiter)
    with pytest.raises(InputError, match=f"line 3, column 'x': '{cells[1]}'.*--{flag.replace('_', '-')}"):
        read(path)
    for choice, expected in readings.items():
        assert values_of(path, **{flag: choice})[1] == pytest.approx(expected, rel=1e-5)


def test_another_column_settles_the_decimal_mark():
    path = write({"x": ["1.234", "7"] * 9, "z": ["0,5", "1"] * 9, "y": ["a", "b", "b"] * 6}, delimiter=";")
    assert values_of(path)[:2] == pytest.approx([1234, 7], rel=1e-5)


@pytest.mark.parametrize(("stray", "message"), [("refused", "--missing refused"), ("5%", "no percent sign")])
def test_a_stray_cell_among_numbers_is_named(stray, message):
    with pytest.raises(InputError, match=f"column 'x'.*{message}"):
        read(with_column([stray, *range(1, 12)]))


def test_stray_words_and_sentinels_can_be_missing():
    path = with_column(["refused", "-999.0", "-", *range(12), "NA"])
    assert values_of(path, missing="Refused,-999")[:4] == [None, None, None, pytest.approx(0, abs=1e-5)]
    assert values_of(path, numeric="x")[:2] == pytest.approx([None, -999])
    assert kinds(read(path, categorical="x")) == {"x": "category"}


def test_other_scripts_need_their_encoding():
    Path("a.csv").write_bytes(("x,y\n" + "1,болен\n2,здоров\n" * 9).encode("cp1251"))
    assert "--text-encoding" in read("a.csv").warnings[0]
    assert read("a.csv", text_encoding="cp1251").classes == ("болен", "здоров")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        *((name, ("12 €", "zürich")) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        ("utf-8", ("± 5", "≥5 °c")),
        ("utf-16-le", ("болен", "здоров")),
    ],
)
def test_the_only_accents_may_come_at_the_end_of_a_long_file(encoding, labels):
    text = "x,note\n" + "1,plain\n" * 30_000 + "".join(f"2,{label}\n" for label in labels)
    Path("a.csv").write_bytes(text.encode(encoding))
    (table,) = read_tables(Path("a.csv"), Reading.of(Config()))
    assert tuple(table.columns["note"][-2:]) == labels
    assert len(table.warnings) == (encoding == "cp1252")


def test_text_in_no_assumed_encoding_is_named():
    Path("a.csv").write_bytes(("x,y\n" + "1,Zurich\n2,Bern\n" * 9 + "3,Zürich\n").encode("cp850"))
    assert "give --text-encoding" in read("a.csv").warnings[0]
    with pytest.raises(InputError, match=r"line 20: this is not cp1252.*--text-encoding"):
        read("a.csv", text_encoding="cp1252")
    Path("b.csv").write_bytes(("x,y\n" + "1,Zürich\n" * 9).encode() + "2,Genève\n".encode("cp1252") * 9)
    assert "read as cp1252" in read("b.csv").warnings[0]


def test_dates_at_the_edges_of_the_calendar_and_the_clock():
    known = {
        "31.12.68": "2068-12-31",
        "01.01.69": "1969-01-01",
        "29 Feb 2024 24:00": "2024-03-01",
        "Sept. 3rd, 2021 12:30 am": "2021-09-03T00:30",
        "2024-03-01T01:00:00.25+05:30": "2024-02-29T19:30:00.25",
    }
    *found, no_such_day = date_readings(pl.Series([*known, "2023-02-29"]))["dmy"]
    assert found == [datetime.fromisoformat(each).replace(tzinfo=UTC).timestamp() for each in known.values()]
    assert np.isnan(no_such_day)


def test_parquet_numbers_serve_as_values_labels_and_categories():
    frame = pl.DataFrame({"x": [0.1, -9.0, 1.234] * 9, "ward": [1, 2, 7] * 9, "y": [0.0, 1.0, 1.0] * 9})
    frame = frame.with_columns(single=pl.col("x").cast(pl.Float32))
    frame.write_csv("table.csv")
    frame.write_parquet("table.parquet")
    flags = {"label": "y", "categorical": "ward", "missing": "x=-9,ward=7,0.1"}
    assert same(read("table.parquet", **flags), read("table.csv", **flags))
    frame.with_columns(x=pl.col("x").replace(-9, np.inf)).write_parquet("table.parquet")
    assert kinds(read("table.parquet", label="y"))["x"] == "category"


def write_workbook(columns):
    with xlsxwriter.Workbook("book.xlsx", {"default_date_format": "dd/mm/yyyy"}) as book:
        book.add_worksheet("About").write_column(0, 0, ["Synthetic", "customers"])
        sheet = book.add_worksheet("Data")
        sheet.write(0, 1, "A title")
        for place, (name, cells) in enumerate(columns.items()):
            sheet.write_column(2, place + 1, [name, *cells])
    return "book.xlsx"


def test_parquet_and_workbooks_give_the_text_files_result():
    columns = {"tiny": (np.arange(60) / 7e11).tolist(), "rate": [1.234, 2.0, None] * 20, **customers()}
    clean = read(write(columns))
    pl.DataFrame({"tags": [[1]] * 60, **columns}).write_parquet("table.parquet")
    assert same(read("table.parquet"), clean)
    workbook = read(write_workbook(columns))
    assert workbook.train.values.allclose(clean.train.values, atol=1e-6)
    assert "'Data'" in workbook.warnings[0]
    with pytest.raises(InputError, match="--sheet one of: About, Data"):
        read("book.xlsx", sheet="3")


def test_numbers_typed_into_a_workbook_do_not_change_its_stored_ones():
    path = write_workbook({"x": [1.234, 2.345] * 9, "z": ["1.234", "0,5"] * 9, "y": ["a", "b", "b"] * 6})
    dataset = read(path)
    found = decoded(encoded(path, dataset)[1], dataset.encoding)
    assert (found["x"][0], found["z"][0]) == pytest.approx((1.234, 1234))


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_workbooks_dates_are_dates_however_they_are_shown(date_1904):
    moments = [datetime(2021, 3, 1, 10, 30) + timedelta(days=day) for day in range(12)]
    formats = [14, 22, "dd/mm/yy", "mm/dd/yy", "mmm-yy", "yyyymmdd", "[$-F800]dddd, mmmm dd, yyyy"]
    with xlsxwriter.Workbook("book.xlsx", {"date_1904": date_1904}) as book:
        sheet = book.add_worksheet()
        for place, form in enumerate(formats):
            sheet.write_column(0, place, [f"seen {place}", *moments], book.add_format({"num_format": form}))
        sheet.write_column(0, len(formats), ["y", *["a", "b"] * 6])
    dataset = read("book.xlsx", scaling="exact")
    assert list(kinds(dataset).values()) == ["date"] * len(formats)
    for found in decoded(encoded("book.xlsx", dataset)[1], dataset.encoding).values():
        assert found == pytest.approx(list(map(seconds, moments)), abs=1)


def test_a_workbook_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastexcel", None)
    with pytest.raises(InputError, match=r'pip install "\.\[xlsx\]"'):
        read(write_workbook(customers()))


def test_other_and_damaged_files_get_one_message():
    np.save("a.npy", np.zeros(3))
    Path("b.bin").write_bytes(bytes(range(256)))
    Path("c.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 99)[:-9])
    Path("d.parquet").write_bytes(b"PAR1\0\0\0")
    with zipfile.ZipFile("e.docx", "w") as archive:
        archive.writestr("word/document.xml", "")
    messages = {"a.npy": "savez", "b.bin": "not a table", "c.csv.gz": "cannot read", "d.parquet": "damaged"}
    for name, message in (messages | {"e.docx": "not a table"}).items():
        with pytest.raises(InputError, match=message):
            read(name)


@pytest.mark.parametrize(("limit", "size"), [("MOST_BYTES", 1500), ("MOST_COLUMNS", 4), ("MOST_VALUES", 300)])
def test_limits(limit, size, monkeypatch):
    Path("table.csv.gz").write_bytes(gzip.compress(Path(write(customers())).read_bytes()))
    monkeypatch.setattr(limits, limit, size)
    with pytest.raises(InputError, match=f"limit (is|of) {size:,}"):
        read("table.csv.gz")


@pytest.mark.slow
def test_the_bits_do_not_depend_on_threads_or_the_process():
    dataset = read(write(customers(20_000)), client_column="city")
    program = (
        "import numpy, fedminimax.data; config = fedminimax.Config(dataset='table.csv', client_column='city');"
        "numpy.save('inputs', fedminimax.data.read_dataset(fedminimax.data.specs.DataSpec.of(config)).train.values)"
    )
    result = execute(
        sys.executable, "-c", program, env=os.environ | {"POLARS_MAX_THREADS": "7", "PYTHONPATH": CHECKOUT}
    )
    assert result.returncode == 0, result.stderr
    assert np.load("inputs.npy").tobytes() == dataset.train.values.numpy().tobytes()
