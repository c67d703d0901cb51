"""The entry to training."""

from collections.abc import Sequence

from fedminimax.config import Config
from fedminimax.training.baselines import run_with_baselines
from fedminimax.training.callbacks import Callback
from fedminimax.training.folds import check_start, cross_validate
from fedminimax.training.launch import Job, Result


def train(config: Config, callbacks: Sequence[Callback] = ()) -> Result:
    """Train, or resume the run that `config.out` holds, and return its `Result`.

    Under torchrun, every rank calls this. SIGINT, SIGTERM and SIGUSR1 take their usual effect once the round is
    finished and saved. An allocation that fails raises Python's or PyTorch's own error.

    Args:
        config: The run's settings.
        callbacks: Functions that get an `Event` after each evaluation, and may end the run.

    Raises:
        InputError: A setting or file is wrong. This is found before any work starts.
        DivergedError: Training went non-finite or ended collapsed.

    >>> result = train(Config(algorithm="CODASCA", rounds=20, out="runs/first"))
    >>> result.metrics[-1]["auc"] > result.metrics[0]["auc"]
    True
    """
    job = Job(config, callbacks)
    if job.config.folds:
        job.communicator.json_from_leader(lambda: check_start(job.config))
    if job.config.folds and not job.config.fold:
        return cross_validate(job, job.config)
    return run_with_baselines(job, job.config).result
