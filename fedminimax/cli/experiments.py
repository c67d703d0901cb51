"""The commands over many runs: `sweep` and `report`."""

import shlex
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedminimax.cli import launch
from fedminimax.cli.flags import Parser, path
from fedminimax.config import values
from fedminimax.config.catalog import normalised
from fedminimax.distributed import slurm
from fedminimax.distributed.signals import Interrupted
from fedminimax.errors import InputError
from fedminimax.experiments import entry
from fedminimax.experiments.reports.look import COSTS
from fedminimax.experiments.sweeps.trials import Trial, short, write_manifest
from fedminimax.runs.storage.resume import status_of
from fedminimax.utils.text import counted

if TYPE_CHECKING:
    from fedminimax.experiments.sweeps.plan import Plan

SWEEP = """\
Train every run of a grid, pick settings by validation, and report on the test set.
The same command resumes. As a SLURM array, each task trains its share:
sbatch --array=0-9 launch.sh sweep FILE.toml

  dataset = "digits"        # any setting, for all runs
  seeds = [0, 1, 2]

  [compare]                 # each combination is a line of the report
  algorithm = ["CODASCA", "CDMA_ONE"]

  [tune]                    # validation picks one combination for each line
  primal_lr = [0.03, 0.1, 0.3]"""
REPORT = """\
Compare runs: curves against rounds, bytes, gradients and seconds, tables, heat maps and
samples, as PNG, PDF, Markdown, CSV, LaTeX and one HTML page. Runs that differ only in their
seed make one line with a band. Each task and dataset gets pictures and a table of its own."""


def sweep(words: list[str]) -> None:
    flags = Parser("sweep FILE.toml [--out DIR] [--jobs N]", SWEEP)
    flags.add("file", "FILE.toml", "the grid", path)
    flags.add("--out", "DIR", "the sweep's folder [runs/ and the file's name]")
    flags.add("--jobs", "N", "runs at a time [one for each GPU, or else each core]", values.whole(1, 4096))
    flags.add("--only", "NAME=VALUE", "train only these now, as in seed=0,1", list, [], nargs="+")
    flags.add_switch("--dry-run", "check the file, and list the runs that are left")
    flags.add_argument("--seeds", metavar="N,N", help="instead of the file's")
    flags.add_argument("--rounds", metavar="N", help="instead of the file's; more extend finished runs")
    flags.add_argument("--data-dir", metavar="DIR", help="instead of the file's")
    flags.add_argument("--device", metavar="NAME", help="instead of the file's: auto, cpu or cuda")
    own, overrides = flags.read(words)
    index, count = slurm.array_share()
    plan = entry.planned(own.file, overrides, own.out)
    folder = plan.folder

    from fedminimax.experiments.sweeps import running

    chosen = list({trial.folder: trial for trial in _matching(plan.trials, own.only)}.values())[index::count]
    left = running.left_to_do(plan, chosen)
    share = f" (share {index + 1} of {count})" if count > 1 else ""
    print(f"{counted(len(chosen), 'run')} in {folder}{share}, {len(chosen) - len(left):,} of them done.", flush=True)
    if strays := running.strays(plan):
        print(f"The report leaves out {counted(len(strays), 'run')} there that this sweep does not ask for.")
    if own.dry_run:
        for trial in left:
            print(plan.label(trial))
        return
    write_manifest(folder, plan.trials)
    before = _progress(plan, left)
    try:
        troubles = running.run(plan, left, own.jobs)
    except Interrupted as interruption:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        if interruption.args[0] == signal.SIGUSR1 and slurm.in_allocation():
            launch.requeue(progressed=_progress(plan, left) != before)
        raise
    _conclude(plan, left=len(running.left_to_do(plan, plan.trials)), troubled=len(troubles))
    running.raise_for(troubles)


def _conclude(plan: "Plan", left: int, troubled: int) -> None:
    folder = shlex.quote(str(plan.folder))
    if left > troubled or left == len(plan.settings):
        print(f"{left:,} of the sweep's runs are left. To see it so far: fedminimax report {folder}")
        return
    entry.report(plan.folder, out=plan.folder / "report")
    print(f"To see the runs: tensorboard --logdir {folder}")


def _matching(trials: Sequence[Trial], conditions: list[str]) -> Sequence[Trial]:
    def known(trial: Trial) -> dict[str, Any]:
        parts = {"name": trial.name, "task": trial.task, "dataset": trial.dataset, "algorithm": trial.algorithm}
        return parts | trial.compared | trial.tuned | {"seed": trial.seed}

    for condition in conditions:
        name, _, wanted = map(normalised, condition.partition("="))
        present = {short(known(trial)[name]): None for trial in trials if name in known(trial)}
        if not present or not set(wanted.split(",")) <= set(map(normalised, present)):
            has = f"{name} may be: {', '.join(present)}" if present else "Name the task, dataset, seed or a grid's key"
            raise InputError(f"--only {condition} is not among the sweep's runs. {has}.")
        trials = [trial for trial in trials if normalised(short(known(trial).get(name, ""))) in wanted.split(",")]
    return trials


def _progress(plan: "Plan", trials: Sequence[Trial]) -> list[tuple[Any, bool]]:
    statuses = (status_of(plan.folder / trial.folder) for trial in trials)
    return [
        (each.get("checkpoint_round") or 0, each.get("state") in ("finished", "collapsed", "diverged"))
        for each in statuses
    ]


def report(words: list[str]) -> None:
    flags = Parser("report RUN... [--out DIR]", REPORT)
    flags.add("runs", "RUN", "the folder of a run or a sweep, or one that holds some", list, nargs="+")
    flags.add("--out", "DIR", "for the report's files", path, "report")
    flags.add("--metric", "NAME", "to show, and to tune by [the task's first]", str.strip, "")
    flags.add("--direction", "min|max", "which is better, for a metric that does not declare it", str.strip, "")
    flags.add("--target", "VALUE", "for the rounds and bytes to reach it [the median result]", values.number(-1e30))
    flags.add("--x", "COST,…", f"to draw against: {', '.join(COSTS)} [all but downlink]")
    flags.add("--x-scale", "SCALE", "linear, log or auto [auto]")
    flags.add("--y-scale", "SCALE", "likewise")
    flags.add("--labels", "OLD=NEW", "new labels for the lines", list, nargs="+")
    flags.add("--order", "LABEL", "the lines that come first", list, nargs="+")
    flags.add("--size", "W,H", "of each picture, in inches")
    own = vars(flags.read(words)[0])
    entry.report(*own.pop("runs"), **own)
