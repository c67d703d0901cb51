"""Whether a metric should rise or fall. Its task says so, or else the user does. Its name says nothing."""

from collections.abc import Iterable, Mapping

from fedminimax.config import values
from fedminimax.config.catalog import TASKS
from fedminimax.errors import InputError
from fedminimax.runs.storage.logged import Run

DIRECTION = values.optional(values.one_of("min", "max"))


def direction_of(metric: str, runs: Iterable[Run], given: str) -> str:
    """Return "min" or "max", or nothing if neither these runs nor the user has said which."""
    logging = [run for run in runs if metric in run.metrics]
    declared = {_declarations(run).get(metric, "") for run in logging} - {""}
    if given and declared and given not in declared:
        raise InputError(f'the task declares {metric} as "{min(declared)}", and the direction is "{given}". Remove it.')
    if given:
        return given
    found = declared or {_as_validated(run, metric) for run in logging} - {""}
    return found.pop() if len(found) == 1 else ""


def undeclared(metric: str, remedy: str) -> InputError:
    return InputError(f"nothing says whether a lower or a higher {metric} is better. {remedy}")


def check_direction(run: Run, metric: str, given: str) -> None:
    """Refuse a sweep that could not judge this run by its metric."""
    if not run.columns:
        return
    metric = metric or run.main_metric
    if metric in run.metrics and not direction_of(metric, [run], given):
        raise undeclared(metric, 'Put direction = "min" or direction = "max" beside the sweep\'s metric.')


def _declarations(run: Run) -> Mapping[str, str]:
    declared = run.status["directions"] if "directions" in run.status else _of_built_in_task(run)
    if run.main_metric in declared:
        declared = {**declared, f"personal_{run.main_metric}": declared[run.main_metric]}
    return {**declared, "train_loss": "min"}


def _of_built_in_task(run: Run) -> Mapping[str, str]:
    """A run that stores no directions has those of the built-in task that it plays or extends."""
    task = run.settings.get("base_task") or run.settings.get("task", "")
    return TASKS.load(task).directions if task in TASKS else {}


def _as_validated(run: Run, metric: str) -> str:
    """A task's first metric has the direction by which the run chose its model."""
    if metric not in (run.main_metric, f"personal_{run.main_metric}"):
        return ""
    return "max" if run.status["higher_is_better"] else "min"
