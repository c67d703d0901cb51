"""What a run has stored, or was given in vain, does not keep it or a run from it from going on."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax.cli import main
from fedminimax.training import build
from tests.support import metrics

QUICK = "--model linear --local-steps 1 --clients 2 --partition iid --charts false"


@pytest.fixture
def command(capsys):
    """Writes synthetic rows, and runs a command for its exit status and what it says on stderr."""
    rows = [(a, b, int(a + b > 0)) for a, b in np.random.RandomState(0).normal(size=(80, 2)).round(3)]
    Path("rows.csv").write_text("długość,b,y\n" + "".join(f"{a},{b},{y}\n" for a, b, y in rows), encoding="cp1250")
    Path("rows.libsvm").write_text("".join(f"{y} 1:{a} 2:{b}\n" for a, b, y in rows))
    np.savez("rows.npz", x=np.array(rows)[:, :2], y=[y for *_, y in rows])
    return lambda words: (main(f"{QUICK} {words}".split()), capsys.readouterr().err)


def as_earlier(patch, **idle):
    """An earlier release refused no setting that the data has no use for, and stored these."""
    stored = build.Components.stored_settings
    patch.setattr(build, "check_honoured", lambda config: None)
    patch.setattr(build.Components, "stored_settings", lambda self: stored(self) | idle)


@pytest.mark.parametrize("name", ["utf-8", "UTF8", "ascii"])
def test_a_wrong_text_encoding_is_refused(command, name):
    status, said = command(f"--dataset rows.csv --text-encoding {name}")
    assert status == 2
    assert f"rows.csv, line 1: this is not {name}" in said


def test_utf8_that_is_cut_within_a_letter_is_refused(command):
    Path("cut.csv").write_bytes(Path("rows.csv").read_text("cp1250").encode() + "1,2,ż".encode()[:-1])
    status, said = command("--dataset cut.csv")
    assert (status, "cut.csv, line 82: this is not utf-8" in said) == (2, True)


def test_init_brings_its_text_encoding_to_text_alone(command):
    assert command("--dataset rows.csv --text-encoding cp1250 --rounds 1 --out first")[0] == 0
    status, said = command("--dataset rows.csv --init first --rounds 1 --out second")
    assert (status, "code page" in said) == (0, False)
    assert 'text_encoding = "cp1250"' in Path("second/config.toml").read_text()
    pl.read_csv("rows.csv", encoding="cp1250").write_parquet("rows.parquet")
    assert command("--dataset rows.parquet --init first --rounds 1 --out third")[0] == 0
    assert command("--config third/config.toml --dry-run")[0] == 0


def test_a_stored_default_is_not_called_ignored(command, monkeypatch):
    with monkeypatch.context() as patch:
        as_earlier(patch, strict=True)
        assert command("--dataset rows.libsvm --rounds 1 --out run")[0] == 0
    for words in ("--config run/config.toml --dry-run", "--out run --rounds 2"):
        status, said = command(words)
        assert (status, "--strict" in said) == (0, False), said
    assert "--strict is ignored" in command("--dataset rows.libsvm --strict false --dry-run")[1]


@pytest.mark.parametrize(("data", "setting"), [("rows.csv", "--train-rows 50"), ("rows.npz", "--label y")])
def test_a_run_goes_on_under_a_command_with_a_setting_that_it_never_had(command, data, setting):
    assert command(f"--dataset {data} {setting} --rounds 1 --out run")[0] == 2
    assert command(f"--dataset {data} --rounds 1 --out run")[0] == 0
    status, said = command(f"--dataset {data} {setting} --rounds 2 --out run")
    assert (status, metrics("run")[-1]["round"]) == (0, 2)
    assert said.count(f"{setting.split()[0]} is ignored") == 1


def test_a_run_goes_on_whose_encoding_notes_a_sheet_that_its_file_has_not(command, monkeypatch):
    own = "--dataset rows.csv --sheet 1 --out run"
    with monkeypatch.context() as patch:
        as_earlier(patch, sheet="1")
        assert command(f"{own} --rounds 1")[0] == 0
    for words in (f"{own} --dry-run", f"{own} --rounds 2", "--out run --rounds 3"):
        assert command(words)[0] == 0
    assert metrics("run")[-1]["round"] == 3


def test_a_refused_line_is_said_to_be_in_its_file(command):
    assert command("--dataset rows.libsvm --rounds 1 --out run")[0] == 0
    config = Path("run/config.toml").read_text()
    Path("old.toml").write_text('sheet = "1"\n' + config)
    status, said = command("--config old.toml --out new")
    assert (status, "Remove the line that sets sheet from old.toml." in said) == (2, True)
    assert "Leave it out" in command("--config old.toml --sheet 2 --out new")[1]
    assert command("--config old.toml --rounds 2 --out run")[0] == 0
    Path("old.toml").write_text(config)
    assert command("--config old.toml --out new")[0] == 0
