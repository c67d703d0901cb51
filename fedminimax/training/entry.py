"""The entry to training."""

from fedminimax.config import Config
from fedminimax.training.baselines import run_with_baselines
from fedminimax.training.folds import check_start, cross_validate
from fedminimax.training.launch import Job, Result


def train(config: Config) -> Result:
    """Train, or resume the run that `config.out` holds. Under torchrun, every rank calls this.

    Raises `InputError` before any work starts if a setting or file is wrong, and `DivergedError` if training goes
    non-finite or ends collapsed. SIGINT, SIGTERM and SIGUSR1 take their usual effect once the round is
    finished and saved.
    """
    job = Job(config)
    if job.config.folds:
        job.communicator.json_from_leader(lambda: check_start(job.config))
    if job.config.folds and not job.config.fold:
        return cross_validate(job, job.config)
    return run_with_baselines(job, job.config).result
