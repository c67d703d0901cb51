"""The entries to sweeps and reports, for Python and for the command line."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.errors import InputError
from fedminimax.experiments.directions import DIRECTION, undeclared
from fedminimax.experiments.reports.folder import PAGE, report_folder
from fedminimax.experiments.reports.gathering import WITH_A_FLAG, gather, panels_of
from fedminimax.experiments.reports.look import Look
from fedminimax.experiments.reports.targets import target_of
from fedminimax.experiments.sweeps import grids
from fedminimax.experiments.sweeps.trials import MANIFEST, read_manifest, write_manifest
from fedminimax.runs.storage.resume import status_of
from fedminimax.utils.meter import warn
from fedminimax.utils.outputs import check_apart

if TYPE_CHECKING:
    from fedminimax.experiments.sweeps.plan import Plan

PathLike = str | os.PathLike[str]


def sweep(grid: PathLike | Mapping[str, Any], /, *, out: PathLike | None = None, jobs: int | None = None) -> Path:
    """Train the runs of a grid that are still to do, and return the sweep's folder, which `report` takes.

    Each run is a process of its own, so your own parts and data go by their names, as in `file.py:name`.

    Args:
        grid: A sweep file, or a dictionary with the same keys.
        out: The sweep's folder. By default it is the grid's `out`, or else under `runs/`.
        jobs: How many runs train at a time. By default there is one for each GPU, or else for each core.

    >>> folder = sweep({"rounds": 2, "compare": {"algorithm": ["FedAvg", "CODASCA"]}}, out="runs/two")
    [1/2] ...
    >>> len(list(folder.glob("*/metrics.csv")))
    2
    """
    from fedminimax.experiments.sweeps import running

    plan = planned(grid if isinstance(grid, Mapping) else Path(values.path(grid)), {}, out)
    write_manifest(plan.folder, plan.trials)
    at_a_time = None if jobs is None else read_flag("jobs", values.whole(1, 4096), jobs)
    running.raise_for(running.run(plan, running.left_to_do(plan, plan.trials), at_a_time))
    return plan.folder


def planned(grid: Path | Mapping[str, Any], overrides: Mapping[str, Any], out: PathLike | None) -> "Plan":
    """Checked, with nothing written yet."""
    read, own_out = grids.read(grid, overrides)
    folder = Path(read_flag("out", values.path, out or own_out or Path("runs", getattr(grid, "stem", "sweep"))))
    if status_of(folder) or folder.is_file():
        raise InputError(f"{folder} is {'a file' if folder.is_file() else 'one run'}. Choose another --out.")
    if (folder / MANIFEST).exists():
        read_manifest(folder)  # Someone else's file of that name, or a later release's, must not be replaced.
    report_folder(folder / "report")

    from fedminimax.experiments.sweeps.plan import Plan
    from fedminimax.experiments.sweeps.running import check_directions

    plan = Plan(read, folder)
    check_directions(plan, plan.trials)
    if not (folder / MANIFEST).exists():
        check_apart(folder, {each.get(name) for each in plan.settings.values() for name in ("dataset", "test_data")})
    for warning in plan.warnings:
        warn(warning)
    return plan


def report(
    *runs: PathLike,
    out: PathLike = "report",
    metric: str = "",
    direction: str = "",
    target: float | None = None,
    x: str | Sequence[str] | None = None,
    x_scale: str | None = None,
    y_scale: str | None = None,
    labels: Mapping[str, str] | Sequence[str] | None = None,
    order: Sequence[str] | None = None,
    size: Sequence[float] | str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Write the pictures, tables and page of `fedminimax report`, and return the rows of its `tables.csv`.

    Args:
        runs: The folders of runs or sweeps, or folders that hold some.
        out: The folder for the report's files.
        metric: Any column of `metrics.csv`, to show and to tune by. By default it is the task's first.
        direction: "min" or "max", for a metric whose task does not declare which is better.
        target: The value for the rounds and bytes to reach. By default it is the median result.
        x: What to draw the curves against: any of rounds, bytes, uplink, downlink, gradients and seconds.
        x_scale, y_scale: "linear", "log", or "auto". The title of an axis that is not linear says so.
        labels: New labels for the lines, by their old ones.
        order: The labels that come first, in the legend and in the tables.
        size: A picture's width and height in inches.
        quiet: Whether to print nothing but warnings.

    >>> run = train(Config(rounds=2, algorithm="FedAvg")).folder
    >>> rows = report(run, x="uplink", y_scale="linear", labels={"FedAvg": "baseline"}, size=(3.5, 2.8), quiet=True)
    >>> rows[0]["label"]
    'baseline'
    """
    look = Look.read(x=x, x_scale=x_scale, y_scale=y_scale, labels=labels, order=order, size=size)
    if not runs:
        raise InputError("a report needs runs. Give the folder of a run or a sweep.")
    folder = Path(read_flag("out", values.path, out))
    outputs = report_folder(folder)
    panels = gather([Path(values.path(run)) for run in runs], metric, read_flag("direction", DIRECTION, direction))
    look.arrange(panels)
    if target is not None:
        for panel in panels_of(metric, panels, "--target"):
            if not panel.direction:
                raise undeclared(panel.metric, WITH_A_FLAG)
            panel.target = target

    from fedminimax.experiments.reports import tables
    from fedminimax.experiments.reports.writing import write

    for section in write(panels, outputs, look):
        if not quiet:
            print(f"\n{section.table.text()}", flush=True)
        for warning in section.table.warnings:
            warn(warning)
    if not quiet:
        print(f"\nReport: {folder / PAGE}")
    about = ((panel, {"panel": panel.title, "metric": panel.metric, "target": target_of(panel)}) for panel in panels)
    return [first | asdict(row) for panel, first in about for row in tables.standings(panel)]
