"""`status` on the folders that hold more than one plain run."""

import csv
import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from fedminimax.cli import main
from fedminimax.experiments.sweeps.trials import Trial, write_manifest

QUICK = "--dataset rows.npz --model linear --rounds 2 --local-steps 1 --clients 2 --partition iid --charts false"


@pytest.fixture
def status(capsys):
    """Writes synthetic rows, and gives the lines that `status` prints by their titles."""
    random = np.random.RandomState(0)
    np.savez("rows.npz", x=random.normal(size=(120, 3)), y=random.randint(2, size=120))

    def lines(folder):
        capsys.readouterr()
        assert main(["status", folder]) == 0
        return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())

    return lines


def test_folds_show_the_latest_one_and_their_mean(status):
    assert main(f"{QUICK} --folds 2 --out run".split()) == 0
    lines = status("run")
    assert (lines["state"], lines["part"], lines["round"]) == ("finished", "fold-2", "2 of 2")
    folds = list(csv.DictReader(Path("run/folds.csv").read_text().splitlines()))[:2]
    assert f"auc {statistics.fmean(float(fold['auc']) for fold in folds):.4g}" in lines["figures"]

    for folder in ("run", "run/fold-1"):
        file = Path(folder, "status.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"state": "running"}))
    assert status("run")["part"] == "fold-1"


def test_a_private_run_says_where_its_figures_are(status):
    assert main(f"{QUICK} --dp example --epsilon 4 --out run".split()) == 0
    lines = status("run")
    assert "nan" not in lines["figures"]
    assert "epsilon" in lines["figures"]
    assert "auc" in status(lines["privacy"].rpartition("are in ")[2])["figures"]


def test_a_sweep_counts_its_runs(status):
    assert main(f"{QUICK} --out sweep/a".split()) == 0
    trials = [Trial(name, 0, "", "auc", "rows.npz", "CDMA_ONE", {}, {}, 0, 2, "auc", None) for name in "aabc"]
    write_manifest(Path("sweep"), trials)
    assert status("sweep") == {"sweep": "3 runs", "state": "2 not begun, 1 finished"}
