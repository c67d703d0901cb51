"""Training those of a sweep's runs that are still to do."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from fedminimax.distributed.rank import cores
from fedminimax.errors import DiskError, FailedRunError, InputError
from fedminimax.experiments.directions import check_direction
from fedminimax.experiments.sweeps.plan import Plan
from fedminimax.experiments.sweeps.trials import Trial
from fedminimax.experiments.sweeps.workers import Assignment, Ended, train_all
from fedminimax.runs.logging.summary import figures, shown
from fedminimax.runs.storage.logged import ENDED, Run
from fedminimax.runs.storage.resume import status_of
from fedminimax.utils.capacity import JOBS_PER_GPU


def left_to_do(plan: Plan, trials: Sequence[Trial]) -> list[Trial]:
    """One trial for each folder that is neither finished nor diverged."""
    return list({trial.folder: trial for trial in trials if not _is_settled(plan.folder, trial)}.values())


def strays(plan: Plan) -> list[Path]:
    """The runs in the sweep's folder that it does not ask for."""
    return [path for path in plan.folder.glob("*,*") if path.name not in plan.settings and status_of(path)]


def check_directions(plan: Plan, trials: Sequence[Trial]) -> None:
    """Refuse the sweep if its runs so far could not be judged. One run speaks for its group and task."""
    begun = (trial for trial in trials if (plan.folder / trial.folder / "metrics.csv").exists())
    for trial in {(trial.group, trial.task): trial for trial in begun}.values():
        check_direction(Run.read(plan.folder / trial.folder), trial.metric, trial.direction)


def run(plan: Plan, trials: Sequence[Trial], jobs: int | None) -> list[Ended]:
    """Says a line as each run ends. Returns those that were refused or failed."""
    by_folder, troubles = {plan.folder / trial.folder: trial for trial in trials}, []
    on_processor = all(plan.settings[trial.folder].get("device") == "cpu" for trial in trials)
    with closing(train_all(_assignments(plan, trials), _environments(jobs, on_processor))) as endings:
        for count, ended in enumerate(endings, start=1):
            if ended.how == "disk":
                raise DiskError(ended.reason)
            trial = by_folder[ended.folder]
            if ended.how in ("done", "refused"):
                check_directions(plan, [trial])
            print(f"[{count}/{len(trials)}] {shown(plan.label(trial))}: {_outcome(ended, trial)}", flush=True)
            if ended.how in ("refused", "failed"):
                troubles.append(ended)
    return troubles


def raise_for(troubles: Sequence[Ended]) -> None:
    if troubles:
        first = troubles[0]
        count = f"{len(troubles)} runs could not train. The first" if troubles[1:] else "one run could not train. It"
        raise (InputError if first.how == "refused" else FailedRunError)(
            f"{count} is {first.folder.name}: {first.reason}"
        )


def _assignments(plan: Plan, trials: Sequence[Trial]) -> Iterator[Assignment]:
    for trial in trials:
        if not _is_settled(plan.folder, trial):  # Another launch may have done it meanwhile.
            settings = plan.settings[trial.folder]
            place = {"out": str(plan.folder / trial.folder), "overwrite": settings.get("checkpoints") is False}
            yield Assignment(settings | place, trial.metric, trial.direction)


def _is_settled(folder: Path, trial: Trial) -> bool:
    status = status_of(folder / trial.folder)
    if status.get("state") in ENDED and status["round"] > trial.rounds:
        raise InputError(
            f"{folder} has runs of {status['round']} rounds, and the sweep asks for {trial.rounds}. Raise the rounds, "
            "or choose another --out."
        )
    return status.get("state") == "diverged" or (status.get("state") in ENDED and status["rounds"] >= trial.rounds)


def _outcome(ended: Ended, trial: Trial) -> str:
    if ended.how != "done":
        return {"diverged": "diverged", "busy": "another launch has it"}.get(ended.how, f"{ended.how}: {ended.reason}")
    run = Run.read(ended.folder)
    if (metric := trial.metric or run.main_metric) not in run.metrics:
        raise InputError(f"the sweep's metric is {metric!r}, and its runs have: {', '.join(run.metrics)}. Change it.")
    # While settings are being chosen, the test figure stays out of sight.
    column = run.judging_column(metric) if trial.tuned else metric
    return figures({column: run.final(column)}) + (f" ({run.condition})" if run.condition != "finished" else "")


def _environments(jobs: int | None, on_processor: bool) -> list[dict[str, str]]:
    """By default, a worker for each GPU or else for each core."""
    gpus = 0 if on_processor or not torch.cuda.is_available() else torch.cuda.device_count()
    jobs = jobs or gpus or cores()
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // jobs))}
    if not gpus:
        return [threads] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    taken = [visible[job % gpus] for job in range(jobs)]
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu, JOBS_PER_GPU: str(taken.count(gpu))} for gpu in taken]
