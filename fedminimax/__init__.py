"""Federated minimax learning: `train(Config(algorithm="CODASCA"))`."""

import importlib
from typing import TYPE_CHECKING, Any

from fedminimax.config import Config
from fedminimax.errors import DivergedError, InputError
from fedminimax.version import __version__

if TYPE_CHECKING:
    from fedminimax.algorithms import Algorithm, State
    from fedminimax.data import Samples
    from fedminimax.experiments.entry import report, sweep
    from fedminimax.federation import Clients, Reply, Server, with_unequal_steps
    from fedminimax.federation.compressors import Compressor
    from fedminimax.inference.trained import TrainedModel, load
    from fedminimax.statistics.mean import Mean
    from fedminimax.tasks import Batch, Evaluation, Losses, Point, Task
    from fedminimax.training.callbacks import Event
    from fedminimax.training.entry import train
    from fedminimax.training.launch import Result

__all__ = [
    "Algorithm",
    "Batch",
    "Clients",
    "Compressor",
    "Config",
    "DivergedError",
    "Evaluation",
    "Event",
    "InputError",
    "Losses",
    "Mean",
    "Point",
    "Reply",
    "Result",
    "Samples",
    "Server",
    "State",
    "Task",
    "TrainedModel",
    "__version__",
    "load",
    "report",
    "sweep",
    "train",
    "with_unequal_steps",
]

# These import torch, which `--help` and a mistyped flag must not wait for.
_LAZY = {
    "algorithms": ("Algorithm", "State"),
    "data": ("Samples",),
    "federation": ("Clients", "Reply", "Server", "with_unequal_steps"),
    "experiments.entry": ("report", "sweep"),
    "federation.compressors": ("Compressor",),
    "training.callbacks": ("Event",),
    "inference.trained": ("TrainedModel", "load"),
    "statistics.mean": ("Mean",),
    "training.entry": ("train",),
    "training.launch": ("Result",),
    "tasks": ("Batch", "Evaluation", "Losses", "Point", "Task"),
}


def _imported(package: str) -> Any:
    from fedminimax.utils.requirements import check_versions

    check_versions()
    return importlib.import_module(f"fedminimax.{package}")


def __getattr__(name: str) -> Any:
    if name in ("algorithms", "tasks"):
        return _imported(name)
    for package, names in _LAZY.items():
        if name in names:
            return getattr(_imported(package), name)
    raise AttributeError(f"module 'fedminimax' has no attribute {name!r}")
