"""Every setting of the data against every source: it has an effect, or it is refused."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

from fedminimax import Config, InputError, sweep, train
from fedminimax.cli import main
from fedminimax.config import settings as declared
from fedminimax.config.catalog import SOURCES
from fedminimax.config.data_kinds import kind_of
from fedminimax.sites.site import consent
from fedminimax.training import build
from tests.support import assert_same_run

TABLES = "csv parquet xlsx frame listed"
# Each setting, with a value other than its default and the sources that honour it.
HONOURED = {
    "label": ("y", f"{TABLES} celeba"),
    "test_data": ("rows.parquet", f"{TABLES} libsvm"),
    **dict.fromkeys(("client_column", "group_column", "split_column", "time_column"), ("x", TABLES)),
    **dict.fromkeys(("image_column", "drop_columns", "protected", "missing"), ("x", TABLES)),
    **dict.fromkeys(("categorical", "numeric"), ("x", "csv parquet xlsx frame")),
    "recode": ("x:1=2", TABLES),
    "decimal": ("comma", TABLES),
    "date_order": ("dmy", TABLES),
    "centuries": ("posix", TABLES),
    "cell_rules": (1, TABLES),
    "time_format": ("number", ""),
    "header": ("none", "csv xlsx listed"),
    "delimiter": ("tab", "csv listed"),
    "text_encoding": ("cp1250", "csv listed libsvm"),
    "sheet": ("2", "xlsx"),
    "fewest_rows": (9, f"{TABLES} libsvm images npz code arrays"),
    "scaling": ("standard", f"{TABLES} libsvm images npz code arrays"),
    "train_rows": (9, "libsvm"),
    "standardise": (False, "libsvm"),
    "window": (8, "can"),
    "image_root": (".", "listed"),
    "pixel_range": ((0, 9), "listed images"),
    # Whether arrays are images shows only once they are read.
    "image_size": (8, "listed images npz code arrays digits celeba"),
}
# These go by the rows once they are read, or say where the data is and how strictly it is checked.
FOR_ANY_SOURCE = {"dataset", "augment", "positive", "imratio", "data_dir", "cache_dir", "strict", "whole_files"}


def write_libsvm():
    Path("rows.libsvm").write_text("".join(f"{row % 2} 1:{row % 7} 2:{row % 5}\n" for row in range(60)))
    return "rows.libsvm"


@pytest.fixture
def sources():
    """Their files need only show what kind they are."""
    frame = pl.DataFrame({"x": [1, 2], "y": [0, 1]})
    frame.write_csv("rows.csv")
    frame.write_parquet("rows.parquet")
    for archive in ("rows.npz", "rows.xlsx"):
        Path(archive).write_bytes(b"PK\3\4")
    Path("rows.log").write_text("1.5,0316,1,05,R\n")
    Path("rows.py").write_text("def rows(): ...")
    Path("images/a").mkdir(parents=True)
    Image.new("L", (2, 2)).save("images/a/0.png")
    datasets = {name: f"rows.{name}" for name in ("csv", "parquet", "xlsx", "npz")}
    datasets |= {"libsvm": write_libsvm(), "can": "rows.log", "images": "images", "code": "rows.py:rows"}
    datasets |= {"frame": frame, "arrays": (np.eye(2), np.arange(2)), "digits": "digits", "celeba": "celeba"}
    listed = {"dataset": "rows.csv", "image_column": "x"}
    return {name: {"dataset": dataset} for name, dataset in datasets.items()} | {"listed": listed}


def test_the_matrix_has_every_setting_and_every_source(sources):
    groups = (declared.data.title, declared.table.title)
    of_the_data = {name for name, setting in declared.SETTINGS.items() if setting.group in groups}
    assert of_the_data | {"protected"} == HONOURED.keys() | FOR_ANY_SOURCE
    assert {kind_of(Config(**each).dataset) for each in sources.values()} == set(SOURCES.names)


def test_a_setting_is_refused_by_just_the_sources_that_cannot_honour_it(sources, monkeypatch):
    monkeypatch.setattr("fedminimax.tasks.two_classes.read_dataset", lambda spec: None)
    monkeypatch.setattr(build, "with_input_scaling", lambda dataset, spec: dataset)
    accepted = {name: set() for name in HONOURED}
    for source, settings in sources.items():
        for name, (value, _) in HONOURED.items():
            try:
                build.read_data(Config(**settings | {name: value}))
                accepted[name].add(source)
            except InputError as error:
                assert str(error).startswith(f"--{name.replace('_', '-')} needs ")  # noqa: PT017
    assert accepted == {name: set(names.split()) for name, (_, names) in HONOURED.items()}


def test_a_test_file_may_be_the_one_that_a_setting_is_for(sources):
    declared.check_honoured(Config(dataset="rows.csv", test_data="rows.xlsx", sheet="2"))


@pytest.mark.parametrize("command", [["--rounds", "1", "--dataset"], ["check"], ["partition", "--dataset"]])
def test_a_time_column_is_refused_for_libsvm(command, capsys):
    assert main([*command, write_libsvm(), "--time-column", "day"]) == 2
    assert "--time-column needs a table, and the data is rows.libsvm. Leave it out." in capsys.readouterr().err


def test_a_sweep_is_refused_before_it_trains():
    with pytest.raises(InputError, match="--group-column needs a table"):
        sweep({"rounds": 0, "group_column": "patient", "dataset": "digits"}, out="sweep", jobs=1)
    assert not Path("sweep").exists()


def test_a_site_refuses_what_its_data_cannot_honour(sources):
    study, own = Config(dataset="npz-at-sites", fewest_rows=9), Config(dataset="rows.npz", fewest_rows=9)
    consent.check_data(study, own)
    with pytest.raises(consent.RefusalError, match="--group-column needs a table"):
        consent.check_data(study.replace(group_column="patient"), own)
    with pytest.raises(InputError, match="--drop-columns needs a table"):
        consent.check_data(study, own.replace(drop_columns="name"))


def test_a_stored_run_that_holds_such_settings_resumes_and_is_repeated(monkeypatch, capsys):
    first = Config(dataset=write_libsvm(), model="linear", clients=2, rounds=2, eval_every=1)
    train(first.replace(out="unbroken"))
    with monkeypatch.context() as patch:
        stored = build.Components.stored_settings
        idle = {"header": "auto", "categorical": [], "time_column": "day"}
        patch.setattr(build.Components, "stored_settings", lambda self: stored(self) | idle)
        train(first.replace(rounds=0, out="run"))
    assert Config.from_file("run/config.toml").time_column == "day"
    train(Config.from_file("run/config.toml", time_column="", rounds=2, out="repeated"))
    train(first.replace(time_column="day", rounds=1, out="run"))
    train(Config(rounds=2, out="run"))
    assert_same_run("run", "unbroken")
    assert_same_run("repeated", "unbroken")
    assert "is ignored" not in capsys.readouterr().err
