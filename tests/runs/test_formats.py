"""What earlier releases stored. The files under format-N/ never change: a new format gets a new folder."""

import csv
import shutil
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from tests.support import TO_ROUNDING, gap, metrics, weights


@pytest.fixture(params=["format-1", "format-2"])
def stored(request, own_folder_and_no_network):
    folder = Path(__file__).with_name(request.param)
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return folder


@pytest.mark.usefixtures("with_exact_statistics")
def test_a_run_goes_on_from_its_checkpoint_as_if_it_had_never_stopped(stored):
    longer = {"dataset": "synthetic.csv", "rounds": 12}
    train(Config.from_file("run/config.toml", **longer, cell_rules=1, out="unbroken"))
    train(Config(**longer, out="run"))
    assert gap(weights("run"), weights("unbroken")) < TO_ROUNDING
    assert metrics("run")[:2] == metrics(stored / "run")


def test_a_private_run_goes_on_with_its_noise_and_its_account(stored):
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
