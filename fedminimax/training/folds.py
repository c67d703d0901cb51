"""Cross-validation: a run for each fold, and a table of their results."""

import filecmp
import math
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.config import Config
from fedminimax.config.data_kinds import is_table_name
from fedminimax.data import Dataset
from fedminimax.errors import InputError
from fedminimax.runs.logging.summary import shown
from fedminimax.runs.storage.resume import refuse_changes, status_of, stored_settings
from fedminimax.training.baselines import run_with_baselines
from fedminimax.training.description import describe_run
from fedminimax.training.launch import Job, Result
from fedminimax.training.origins import note_origins
from fedminimax.training.parent import Parent, as_parent
from fedminimax.utils.meter import warn


def cross_validate(job: Job, config: Config) -> Result:
    first = job.assemble(config)
    if "folds" in first.unused_settings():
        return job.run(config).result
    settings = first.stored_settings()
    # A small client may have no training row in some fold, so each fold counts its own.
    settings = {name: value for name, value in settings.items() if name in config.given or "clients" not in name}
    positive = first.config.positive or None
    with as_parent(job, config) as parent:
        with job.communicator.failing_together():
            if parent.folder:
                refuse_changes(parent.path, parent.folder.read_config() or settings, settings)
                if config.rounds > parent.folder.read_config().get("rounds", 0):
                    parent.folder.remove("folds.csv")
                note_origins(parent.folder, config, first)
                parent.folder.write_config(settings)
                for warning in first.warnings():
                    warn(warning)
        parent.say(
            f"{describe_run(first.engine, first.partition, job.communicator.world_size)}\n{'out':<8} {parent.path}"
        )
        count = config.folds if isinstance(config.folds, int) else 0
        held_out = [] if count else _clients(first.task.dataset)
        count = count or len(held_out)
        del first
        rows: list[dict[str, float]] = []
        for fold in range(1, count + 1):
            part = parent.part(config, f"fold-{fold}", fold=fold, positive=positive)
            tested = f", tested at {shown(held_out[fold - 1])}" if held_out else ""
            outcome = run_with_baselines(job, part, title=f"fold {fold} of {count}{tested}")
            if not outcome.finished:
                parent.out_of_time = True
                break
            rows.append({"fold": fold, **outcome.headline})
        else:
            _publish(parent, rows, held_out)
    return replace(outcome.result, config=config.replace(positive=positive), folder=parent.path, metrics=rows)


def check_start(config: Config) -> None:
    """A fold's test rows must be new to the model that it starts from."""
    source, goes_on = Path(config.init).parent, config.out and not config.overwrite and status_of(Path(config.out))
    if goes_on or not (config.init and source.is_absolute() and status_of(source)):
        return
    earlier = stored_settings(source)
    same_fold = all(earlier.get(name) == getattr(config, name) for name in ("dataset", "folds", "fold"))
    if _share_rows(earlier.get("dataset", ""), config.dataset) and not (config.fold and same_fold):
        raise InputError(
            f"--init {source} was trained on {Path(earlier['dataset']).name}, so it has seen rows that --folds tests "
            "on. Start from a model of other data, or give one --fold with that same fold's model."
        )


def _share_rows(one: str, other: str) -> bool:
    """Whether two datasets have the same name, one lies in the other, or they have a file in common."""
    if not (Path(one).is_absolute() and Path(other).is_absolute()):
        return one == other
    first, second = Path(one).resolve(), Path(other).resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        return True
    ours, theirs = (filter(Path.is_file, (path, *path.glob("*"))) for path in (first, second))
    by_size = {file.stat().st_size: file for file in theirs if is_table_name(file) or file == second}
    return any(filecmp.cmp(file, by_size[size], False) for file in ours if (size := file.stat().st_size) in by_size)


def _clients(dataset: Dataset) -> list[str]:
    """In the order in which the folds leave them out."""
    parts = (part for part in (dataset.train, dataset.validation, dataset.test) if part)
    return list(map(str, np.unique(np.concatenate([part.owners for part in parts if part.owners is not None]))))


def _publish(parent: Parent, rows: list[dict[str, float]], held_out: list[str]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    table: list[list[str | float]] = [[row.get(name, math.nan) for name in names] for row in rows]
    columns = [[row[name] for row in rows if not math.isnan(row.get(name, math.nan))] for name in names[1:]]
    table.append(["mean", *(statistics.fmean(column) if column else math.nan for column in columns)])
    table.append(
        ["deviation", *(float(statistics.stdev(column)) if len(column) > 1 else math.nan for column in columns)]
    )
    if held_out:
        names.insert(1, "held_out")
        for row, client in zip(table, [*held_out, "", ""], strict=True):
            row.insert(1, client)
    parent.publish("folds.csv", names, table)
    if any(len(column) < len(rows) for column in columns):
        parent.say("A mean leaves out the folds in which its figure is undefined.")
    parent.say(f"Run folder: {parent.path}")
