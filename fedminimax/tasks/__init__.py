"""The games: who plays, their losses, and what is evaluated."""

from fedminimax.config.catalog import TASKS
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.task import Evaluation, Losses, Point, Task

__all__ = ["Batch", "Evaluation", "Losses", "Point", "Task"]


def __getattr__(name: str) -> type:
    """Each built-in task by its name, as in `from fedminimax.tasks import Auc`."""
    if name[:1].isupper() and name in TASKS:
        return TASKS.load(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
