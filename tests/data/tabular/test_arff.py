"""ARFF files, as Weka and KEEL write them. The rows are synthetic."""

import gzip
from pathlib import Path

import pytest

from fedminimax import Config, InputError
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.files import read_tables
from tests.data.tabular.support import customers, kinds, read, same, write

HEADER = """% Synthetic customers
@RELATION 'some customers'

@ATTRIBUTE\tage\tINTEGER
@attribute 'balance' numeric % in francs
@attribute city {Zürich, 'New York', "Lyon"}
@attribute joined date "dd/MM/yyyy"
@attribute churn {no,yes}
@DATA
"""


def cells_of(text, name="rows.arff"):
    Path(name).write_text(text)
    (table,) = read_tables(Path(name), Reading.of(Config()))
    return {column: table.text(column).to_list() for column in table.columns}


def as_arff(columns):
    rows = zip(*columns.values(), strict=True)
    return HEADER + "".join(f"{a}, {b} ,'{c}',{d:%d/%m/%Y},{e}\n% a comment\n" for a, b, c, d, e in rows)


def test_a_file_gives_the_rows_of_its_csv_packed_or_in_a_folder():
    Path("rows.arff.gz").write_bytes(gzip.compress(as_arff(customers()).encode()))
    assert same(read("rows.arff.gz"), read(write(customers())))
    write(customers(seed=1), "sites/east.csv")
    Path("sites/west.arff").write_text(as_arff(customers()))
    assert set(read("sites").train.owners) == {"east", "west"}


def test_quotes_escapes_and_missing_values():
    header = "@relation r\n@attribute 'it\\'s a, b' string\n@attribute n integer\n@data\n"
    cells = cells_of(header + "'5 % of \\'x\\' , y',1.5 % a remark\n?,?\n")
    assert cells == {"it's a, b": ["5 % of 'x' , y", None], "n": ["1.5", None]}


def test_a_sparse_row_leaves_out_zeros_and_first_values():
    header = "@relation r\n@attribute a real\n@attribute b {low,high}\n@attribute c real\n@data\n"
    cells = cells_of(header + "{0 2, 1 high}\n{}\n{2 ?}\n")
    assert cells == {"a": ["2", "0", "0"], "b": ["high", "low", "low"], "c": ["0", "0", None]}


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("", "2024-02-01T09:30:00", "2024-02-01T09:30:00"),
        ("\"yyyy-MM-dd'T'HH:mmZ\"", "2024-02-01T09:30+0100", "2024-02-01 08:30:00"),
        ("MM/dd/yy", "02/01/55", "01 Feb 55 00:00:00"),
        ("'hh:mm a'", "'09:30 PM'", "21:30:00"),
    ],
)
def test_a_date_is_read_by_its_pattern(pattern, cell, expected):
    assert cells_of(f"@relation r\n@attribute d date {pattern}\n@data\n{cell}\n") == {"d": [expected]}


def test_keels_dialect_and_nominal_numbers():
    header = "@relation r\n@attribute a real[0.0,9.0]\n@attribute b{1, 2, 3}\n@attribute y {p, n}\n@outputs y\n@data\n"
    rows = "".join(f"{row % 9 or '<null>'}, {row % 3 + 1}, {'pn'[row % 2]}\n" for row in range(90))
    Path("keel.dat").write_text(header + rows)
    assert kinds(read("keel.dat", missing="b=3")) == {"a": "number", "b": "category"}
    assert kinds(read("keel.dat", numeric="b"))["b"] == "number"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (",yes\n", ",maybe\n", "line 10: a value is not among those of its @attribute"),
        (",yes\n", "\n", "line 10: this row does not have 5 values"),
        (",yes\n", ",'yes\n", "line 10: this is not ARFF"),
        ("dd/MM/yyyy", "yyyy-MM-dd", "line 10, column 'joined': .* is no date of the form 'yyyy-MM-dd'"),
        ("INTEGER", "relational", "line 4: 'age' is not numeric, nominal, string or date"),
        ("'balance'", "age", "line 5: a second attribute is named 'age'"),
        ("@DATA\n", "@DATA\nold", "line 10, column 'age': 'old.*' is not a number"),
    ],
)
def test_a_fault_is_named_with_its_line(right, wrong, message):
    Path("rows.arff").write_text(as_arff(customers()).replace(right, wrong, 1))
    with pytest.raises(InputError, match=message):
        read("rows.arff")
