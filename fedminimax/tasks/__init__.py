"""The games: who plays, their losses, and what is evaluated."""

from fedminimax.tasks.task import Batch, Evaluation, Losses, Point, Task

__all__ = ["Batch", "Evaluation", "Losses", "Point", "Task"]
