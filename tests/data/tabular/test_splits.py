from pathlib import Path

import numpy as np
import pytest

from fedminimax import InputError
from tests.data.tabular.support import customers, decoded, kinds, parts, read, same, write


def balances(dataset, part):
    return {round(value, 2) for value in decoded(part.values, dataset.encoding)["balance"]}


def visits():
    return customers(150) | {"patient": [f"P{row // 3}" for row in range(150)]}


@pytest.mark.parametrize("folds", [{}, {"folds": 3, "fold": 2}])
def test_a_groups_rows_stay_in_one_split(folds):
    columns = visits()
    dataset = read(write(columns), group_column="patient", **folds)
    patient_of = dict(zip(columns["balance"], columns["patient"], strict=True))
    patients = [{patient_of[balance] for balance in balances(dataset, part)} for part in parts(dataset)]
    assert sum(map(len, patients)) == 50
    assert [len(set(part.groups)) for part in parts(dataset)] == list(map(len, patients))
    assert (dataset.warnings, dataset.own_test) == ((), False)


def test_leaks_are_warned_of():
    path = write(visits() | {"part": ["train"] * 100 + ["test"] * 50})
    assert "--group-column patient" in read(path, label="churn", strict=False).warnings[0]
    straddling, spanning = read(path, group_column="patient", split_column="part", client_column="city").warnings
    assert "parts the rows of 1 group" in straddling
    assert "several clients" in spanning


def test_folds_leave_the_own_test_rows_out_and_test_every_other_row_once():
    columns = customers() | {"part": ["train"] * 45 + ["test"] * 15}
    folds = [read(write(columns), split_column="part", folds=3, fold=fold) for fold in (1, 2, 3)]
    tested = [balance for dataset in folds for balance in balances(dataset, dataset.test)]
    assert sorted(tested) == sorted(columns["balance"][:45])
    assert all(sum(map(len, parts(dataset))) == 45 for dataset in folds)


def test_a_test_file_is_the_same_as_a_split_column():
    columns = customers()
    by_column = read(write(columns | {"part": ["train"] * 45 + ["test"] * 15}), split_column="part")
    write({name: cells[:45] for name, cells in columns.items()})
    write({name: cells[45:] for name, cells in reversed(columns.items())}, "test.tsv", delimiter="\t")
    assert same(read("table.csv", test_data="test.tsv"), by_column)


def test_a_client_column_names_the_clients_of_every_part():
    columns = customers(120)
    columns["city"][0] = f" {columns['city'][0].upper()}"
    dataset = read(write(columns), client_column="city", positive="NO")
    assert all(set(part.owners) == {"Lyon", "New York", "Zürich"} for part in parts(dataset))
    lyon = dataset.train.labels[dataset.train.owners == "Lyon"].numpy()
    assert f"Lyon {np.mean(lyon == dataset.classes.index('no')):.1%} of {len(lyon)}" in dataset.description
    assert "city (names the clients)" in dataset.description


def write_sites():
    sites = {name: customers(30, seed) for seed, name in enumerate(("east", "north", "west"))}
    for name, columns in sites.items():
        write(columns, f"sites/clinic_{name}_2024.csv")
    return sites


def test_sites_may_each_save_their_table_in_their_own_way():
    east = write_sites()["east"]
    clean = read("sites")
    other = {name.upper(): [str(cell).replace(".", ",") for cell in cells] for name, cells in reversed(east.items())}
    write(other, "sites/clinic_east_2024.csv", delimiter=";")
    Path("sites/README.txt").write_text("Three synthetic clinics, a file each.")
    dataset = read("sites")
    assert same(dataset, clean)
    assert all(set(part.owners) == {"east", "north", "west"} for part in parts(dataset))
    assert dataset.warnings == ("sites: ignored what is not a table: README.txt.",)


def test_a_site_with_other_columns_is_named():
    west = write_sites()["west"]
    write({"ward": [1, 2] * 15} | west, "sites/clinic_west_2024.csv")
    with pytest.raises(InputError, match=r"clinic_west_2024\.csv has the column 'ward'.*--drop-columns ward"):
        read("sites")
    assert list(kinds(read("sites", drop_columns="ward"))) == ["age", "balance", "city", "joined"]
    west["years"] = west.pop("age")
    write(west, "sites/clinic_west_2024.csv")
    with pytest.raises(InputError, match=r"clinic_west_2024\.csv has no column 'age'"):
        read("sites")


def test_test_files_belong_to_the_sites_of_their_names():
    write_sites()
    write(customers(9), "held/clinic_west_2024.csv")
    assert set(read("sites", test_data="held").test.owners) == {"west"}
    assert read("sites", test_data=write(customers(9))).test.owners is None


def test_train_and_test_files_are_not_two_clients():
    for name in ("train", "test"):
        write(customers(), f"contest/{name}.csv")
    with pytest.raises(InputError, match="--test-data"):
        read("contest")
