"""`predict` and `evaluate` refuse a flag for another form of table, as training does. The table is synthetic."""

import numpy as np
import polars as pl

from fedminimax import Config, train
from fedminimax.cli import main


def test_a_flag_for_another_form_of_table_is_refused(capsys):
    rows = pl.DataFrame({"x": np.arange(100) % 7, "y": np.arange(100) % 2})
    rows.write_csv("rows.csv")
    rows.write_parquet("rows.parquet")
    train(Config(dataset="rows.csv", model="linear", clients=2, rounds=1, charts=False, out="run"))
    for command in ("predict", "evaluate"):
        for file, flag, value in (
            ("rows.csv", "--sheet", "2"),
            ("rows.parquet", "--header", "none"),
            ("rows.parquet", "--delimiter", "tab"),
            ("rows.parquet", "--text-encoding", "cp1252"),
        ):
            assert main([command, "run", file, flag, value]) == 2
            assert f"{flag} needs" in capsys.readouterr().err
    assert not main(["predict", "run", "rows.parquet", "--header", "auto"])
    assert not main(["predict", "run", "rows.csv", "--delimiter", "comma", "--out", "other.csv"])
