"""What earlier releases stored. The files under format-N/ never change: a new format gets a new folder."""

import csv
import shutil
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.federation.server import Server
from tests.support import TO_ROUNDING, gap, metrics, weights

# The automatic rates that the release of format 2 took in these runs, by round, as powers of 2 in sixteenths.
EARLIER_RATES = (-159, -134, -109, -83, -58, -50, -42, -35, -27, -19, -11, -4)
EARLIER_PRIVATE_RATES = (-81, -56, -48, -40, -32, -25)


def take_rates(monkeypatch, powers):
    def rates(server):
        return server.rates_at(2 ** (powers[min(server.round, len(powers) - 1)] / 16))

    monkeypatch.setattr(Server, "rates", property(rates))


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def stored(request, own_folder_and_no_network):
    folder = Path(__file__).with_name(request.param)
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return folder


@pytest.mark.usefixtures("with_exact_statistics")
def test_a_run_goes_on_from_its_checkpoint_as_if_it_had_never_stopped(stored, monkeypatch):
    if stored.name == "format-2":
        take_rates(monkeypatch, EARLIER_RATES)
    longer = {"dataset": "synthetic.csv", "rounds": 12}
    as_it_began = {} if stored.name == "format-3" else {"cell_rules": 1}
    train(Config.from_file("run/config.toml", **longer, **as_it_began, out="unbroken"))
    train(Config(**longer, out="run"))
    assert gap(weights("run"), weights("unbroken")) < TO_ROUNDING
    assert metrics("run")[:2] == metrics(stored / "run")


@pytest.mark.parametrize("stored", ["format-2"], indirect=True)
def test_a_rate_of_the_earlier_rule_goes_on_from_where_it_stood_and_the_run_says_so_once(stored, capsys):
    train(Config(dataset="synthetic.csv", rounds=9, out="run"))
    assert metrics("run")[-1]["primal_lr"] == pytest.approx(2 ** (EARLIER_RATES[8] / 16))
    assert "under a new rule" in capsys.readouterr().err
    train(Config(dataset="synthetic.csv", rounds=10, out="run"))
    assert "under a new rule" not in capsys.readouterr().err


def test_a_private_run_goes_on_with_its_noise_and_its_account(stored, monkeypatch):
    if stored.name == "format-2":
        take_rates(monkeypatch, EARLIER_PRIVATE_RATES)
    Path("private-run").rename("begun")
    shutil.copytree("begun", "finished")
    assert main(["--out", "finished", "--dataset", "synthetic.csv", "--time-limit", "0"]) == 0
    assert gap(weights("finished"), weights("private-end")) < TO_ROUNDING
    assert metrics("finished")[-1]["epsilon"] <= metrics("private-end")[-1]["epsilon"] + 1e-9
    anew = train(Config.from_file("begun/config.toml", dataset="synthetic.csv", time_limit=0, out="anew"))
    assert anew.config.statistics_epsilon > 0


def test_its_model_gives_the_scores_that_it_gave(stored):
    assert main(["predict", "run", "synthetic.csv", "--out", "now.csv"]) == 0
    now, then = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("now.csv", "scores.csv"))
    for column in ("score", "probability"):
        assert [float(row[column]) for row in now] == pytest.approx([float(row[column]) for row in then], abs=1e-5)
