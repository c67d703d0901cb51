"""A resumed run takes a column's name in any spelling that finds the column."""

from pathlib import Path

import pytest

from fedminimax import Config, InputError, train
from fedminimax.config.settings import SETTINGS
from fedminimax.config.spellings import respelt


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in SETTINGS if name.endswith(("_column", "_columns"))),
        *("label", "protected", "fair_groups", "categorical", "numeric"),
    ],
)
def test_every_setting_that_names_a_column_takes_other_spellings(name):
    read = SETTINGS[name].reader
    assert respelt(name, read("Visit Day"), read("visit_day"))
    assert not respelt(name, read("Visit Day"), read("visit"))


def test_a_run_resumes_with_its_columns_in_other_spellings():
    Path("rows.csv").write_text("Day,Body Mass,Sick\n" + "".join(f"{row},{row % 7},{row % 2}\n" for row in range(60)))
    first = Config(dataset="rows.csv", time_column="Day", label="Sick", missing="Body Mass=0", clients=2, out="run")
    train(first.replace(rounds=1))
    resumed = train(first.replace(time_column="day", label="sick", missing="body_mass=0", rounds=2))
    assert (resumed.config.time_column, resumed.metrics[-1]["round"]) == ("Day", 2)
    with pytest.raises(InputError, match="--time-column Day, not Body Mass"):
        train(first.replace(time_column="Body Mass"))
