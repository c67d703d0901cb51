"""Lines and sheets that are no rows, in training and in new data alike."""

from pathlib import Path

import pytest
import xlsxwriter

from fedminimax import InputError
from tests.data.tabular.support import customers, encoded, read, same, write
from tests.inference.runs import predicted, trained

ASIDES = {
    "dashes under the header": (1, "-,-,-,-,-"),
    "dashes among the rows": (30, "-----,-----,-----,-----,-----"),
    "a double rule at the end": (61, "===,===,===,===,==="),
    "a database's rule": (1, "-----+-----+-----+-----+-----"),
    "one unit": (1, ",-,$,,"),
    "a section": (30, "Ward B,,,,"),
    "a subtotal": (30, "Subtotal,1200,5000.5,,"),
    "totals and a source": (61, "Total,2400,9000.5,,\nMean,40,150.0,,\nSource: made up,,,,"),
    "a joined file's header": (30, "\ufeffCITY,AGE,BALANCE,JOINED,CHURN"),
}


def with_city_first():
    """A word in a first column of words is no stray cell, so nothing else would notice it."""
    return {"city": customers()["city"]} | customers()


@pytest.mark.parametrize(("line", "text"), ASIDES.values(), ids=ASIDES)
def test_what_is_no_row_in_training_is_none_in_new_data(line, text):
    clean = read(write(with_city_first()))
    lines = Path("table.csv").read_text(encoding="utf-8").splitlines()
    Path("saved.csv").write_text("\n".join([*lines[:line], text, *lines[line:]]), encoding="utf-8")
    assert same(read("saved.csv"), clean)
    assert encoded("saved.csv", clean)[1].equal(encoded("table.csv", clean)[1])


def test_predict_writes_no_score_for_a_row_of_dashes():
    trained(dataset=write(customers()), rounds=1)
    dashed = write({name: ["-", *cells] for name, cells in customers().items()}, "dashed.csv")
    assert predicted(dashed) == predicted("table.csv")


def test_dashes_and_words_that_are_data_stay():
    signs = {"a": list("+--+-") * 12, "b": list("-+-") * 20, "y": list("--+-") * 15}
    dataset = read(write(signs))
    assert len(encoded("table.csv", dataset)[0]) == 60
    assert len(encoded(write({"a": ["-"], "b": ["-"]}, "one.csv"), dataset)[0]) == 1
    ratings = {"rating": ["total", "good", "average"] * 20, "x": ["", *range(59)], "y": ["a", "b"] * 30}
    dataset = read(write(ratings))
    assert len(encoded("table.csv", dataset)[0]) == 60
    few = {"rating": ["good", "good", "good", "average"], "x": [1, 2, 3, 4]}
    assert len(encoded(write(few, "few.csv"), dataset)[0]) == 4


def test_a_workbook_of_several_tables_is_refused_by_name():
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, count in (("North", 30), ("South", 20)):
            sheet = book.add_worksheet(name)
            sheet.write_column(0, 0, ["x", *range(count)])
            sheet.write_column(0, 1, ["y", *"ab" * (count // 2)])
    with pytest.raises(InputError, match=r"book\.xlsx has a table on each of the sheets 'North', 'South'"):
        read("book.xlsx")
    dataset = read("book.xlsx", sheet="south")
    assert len(encoded("book.xlsx", dataset)[0]) == 20
    assert same(read("book.xlsx", whole_files=False), read("book.xlsx", sheet="north"))


@pytest.mark.parametrize("title", ["Exported", "-----"])
def test_a_libsvm_title_is_no_row_of_zeros(title):
    Path("rows.libsvm").write_text(f"{title}\n" + "+1 1:0.5\n-1\n-1 1:2\n" * 20)
    with pytest.raises(InputError, match=f"line 1: '{title}' has no feature"):
        read("rows.libsvm")
