"""Cross-validation: a run for each fold, and a table of their results."""

import math
import statistics
from dataclasses import replace

import numpy as np

from fedminimax.config import Config
from fedminimax.data import Dataset
from fedminimax.job import Job, Result
from fedminimax.runs.finding import refuse_changes
from fedminimax.runs.plan import describe_run
from fedminimax.runs.progress import warn
from fedminimax.runs.summary import shown
from fedminimax.study.baselines import run_with_baselines
from fedminimax.study.parent import Parent, as_parent


def cross_validate(job: Job, config: Config) -> Result:
    first = job.assemble(config)
    if "folds" in first.unused_settings():
        return job.run(config).result
    settings = first.stored_settings()
    # A small client may have no training row in some fold, so each fold counts its own.
    settings = {name: value for name, value in settings.items() if name in config.given or "clients" not in name}
    config = config.replace(positive=first.config.positive or None)
    with as_parent(job, config) as parent:
        with job.communicator.failing_together():
            if parent.folder:
                refuse_changes(parent.path, parent.folder.read_config() or settings, settings)
                if config.rounds > parent.folder.read_config().get("rounds", 0):
                    parent.folder.remove("folds.csv")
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
            part = job.carried_on(parent.part(config, f"fold-{fold}", fold=fold))
            tested = f", tested at {shown(held_out[fold - 1])}" if held_out else ""
            outcome = run_with_baselines(job, part, title=f"fold {fold} of {count}{tested}")
            if not outcome.finished:
                parent.out_of_time = True
                break
            rows.append({"fold": fold, **outcome.headline})
        else:
            _publish(parent, rows, held_out)
    return replace(outcome.result, config=config, folder=parent.path, metrics=rows)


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
