"""Sweeps with real worker processes."""

import csv
import os
import signal
import sys
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.experiments.sweeps.trials import read_manifest
from fedminimax.runs.storage.resume import status_of
from tests.distributed.test_slurm import needs_slurm, on_cluster
from tests.support import CHECKOUT, assert_same_run, metrics, ranks_of, reached, started, wait_until

# Notes each run's process, waits while its seed's gate is shut, and fails as its `fault` says.
WATCHED = """
import os, time
from dataclasses import dataclass
from pathlib import Path
from fedminimax.algorithms.local_sgda import LocalSgda

@dataclass(frozen=True)
class Watched(LocalSgda):
    seed: int
    fault: str = ""

    def round(self, state, server):
        with open("rounds", "a") as file:
            print(os.getpid(), self.seed, server.round, file=file)
        if server.round >= 3 and Path(f"slow-{self.seed}").exists():
            time.sleep(0.5)
        if self.fault == "killed":
            os.kill(os.getpid(), 9)
        assert self.fault != "bug", "a slip"
        return super().round(state, server)
"""


def write_watched(text):
    Path("watched.py").write_text(WATCHED)
    Path("s.toml").write_text(f"task = 'saddle'\nalgorithm = 'watched.py:Watched'\neval_every = 1\n{text}")


def folders():
    return [Path("runs/s", trial.folder) for trial in read_manifest(Path("runs/s"))]


def rounds_played():
    return [tuple(map(int, line.split())) for line in Path("rounds").read_text().splitlines()]


@pytest.mark.slow
def test_a_sweep_picks_by_validation_and_reports_an_own_algorithm_beside_the_built_in(capfd):
    Path("s.toml").write_text(f"""
        rounds = 6
        seeds = [0, 1]
        compare.algorithm = ["CODASCA", "{CHECKOUT}/examples/algorithm.py:ServerMomentum"]
        tune.primal_lr = [0.01, 0.3, 1e20]
    """)
    assert main(["sweep", "s.toml", "--jobs", "1"]) == 0

    by_rate = [folders()[start : start + 2] for start in range(0, 12, 2)]
    assert [status_of(first)["state"] for first, _ in by_rate] == ["finished", "finished", "diverged"] * 2
    table = {row["label"]: row for row in csv.DictReader(Path("runs/s/report/tables.csv").read_text().splitlines())}
    for label, seeds in (("CODASCA", by_rate[:2]), ("ServerMomentum", by_rate[3:5])):
        best = max(seeds, key=lambda pair: sum(metrics(run)[-1]["val_auc"] for run in pair))
        assert float(table[label]["final"]) == pytest.approx(sum(metrics(run)[-1]["auc"] for run in best) / 2)
    alone = train(Config(algorithm="CODASCA", rounds=6, primal_lr=0.3, seed=1, validation_share=0.1))
    assert_same_run(by_rate[1][1], alone.folder)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_sweep_that_is_killed_half_way_finishes_without_repeating_a_round(number, capsys, monkeypatch):
    monkeypatch.setattr("fedminimax.experiments.entry.report", lambda *_, **__: None)
    write_watched("rounds = 40\nseeds = [0, 1, 2, 3]")
    Path("slow-2").touch()
    with started(sys.executable, "-m", "fedminimax", "sweep", "s.toml", "--jobs", 1) as sweep:
        wait_until(lambda: Path("runs/s/sweep.json").exists() and reached(folders()[2], 3))
        children = ranks_of(sweep)
        sweep.send_signal(number)
        assert sweep.wait(60) == {signal.SIGKILL: -9, signal.SIGTERM: 143}[number]
    wait_until(lambda: status_of(folders()[2])["state"] == "interrupted")
    wait_until(lambda: not any(map(_is_running, children)))
    assert len({process for process, *_ in rounds_played()}) == 1

    Path("slow-2").unlink()
    assert main(["sweep", "s.toml", "--jobs", "1"]) == 0
    assert "4 runs" in (out := capsys.readouterr().out)
    assert "2 of them done" in out
    assert [played[1:] for played in rounds_played()] == [(seed, round) for seed in range(4) for round in range(40)]
    assert main(["sweep", "s.toml", "--rounds", "30"]) == 2


def _is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_a_crash_costs_one_run_and_is_reported(capsys):
    write_watched("rounds = 2\ncompare.algorithm_args.fault = ['killed', 'bug', 'none']")
    assert main(["sweep", "s.toml", "--jobs", "1"]) == 1
    assert [status_of(folder)["state"] for folder in folders()] == ["running", "failed", "finished"]
    assert "AssertionError: a slip" in (folders()[1] / "log.txt").read_text()
    assert "2 runs could not train" in capsys.readouterr().err
    assert "1 of 1 unfinished" in Path("runs/s/report/tables.md").read_text()


@pytest.mark.slow
def test_a_misspelt_metric_stops_the_sweep_at_its_first_run_and_costs_no_training(capsys, monkeypatch):
    monkeypatch.setattr("fedminimax.experiments.entry.report", lambda *_, **__: None)
    write_watched("rounds = 1\nseeds = [0, 1, 2]\nmetric = 'distnace'")
    assert main(["sweep", "s.toml", "--jobs", "1"]) == 2
    assert [bool(status_of(folder)) for folder in folders()] == [True, False, False]
    assert "its runs have: distance" in capsys.readouterr().err

    write_watched("rounds = 1\nseeds = [0]")
    assert main(["sweep", "s.toml", "--dry-run"]) == 0
    assert capsys.readouterr().out.endswith("1 of them done.\n")
    assert main(["sweep", "s.toml", "--dry-run", "--seeds", "1"]) == 0
    assert "leaves out 1 run there" in capsys.readouterr().out


@pytest.mark.slow
@needs_slurm
def test_the_tasks_of_a_slurm_array_share_the_runs():
    write_watched("rounds = 2\nseeds = [0, 1, 2, 3, 4]")
    on_cluster('sbatch --array=1-2 "$@"', CHECKOUT / "launch.sh", "sweep", "s.toml")
    seeds_by_process = {}
    for process, seed, _ in rounds_played():
        seeds_by_process.setdefault(process, []).append(seed)
    assert sorted(seeds_by_process.values()) == [[0, 0, 2, 2, 4, 4], [1, 1, 3, 3]]
    assert Path("runs/s/report/report.html").exists()


def test_an_array_with_gaps_is_refused(monkeypatch, capsys):
    write_watched("")
    for name, value in {"ID": 5, "MIN": 1, "MAX": 7, "COUNT": 3}.items():
        monkeypatch.setitem(os.environ, f"SLURM_ARRAY_TASK_{name}", str(value))
    assert main(["sweep", "s.toml"]) == 2
    assert "--array=0-9" in capsys.readouterr().err
