"""What both ends must work out in the same way."""

from collections.abc import Sequence

import polars as pl
import torch

from fedminimax.data import Samples
from fedminimax.data.tabular.labels import label_keys
from fedminimax.metrics.binary import Flags, Scores
from fedminimax.tasks import Task
from fedminimax.tasks.two_classes import TwoClasses
from fedminimax.training.build import Components
from fedminimax.utils.digest import digest


def two_classes(task: Task) -> TwoClasses | None:
    """The task, if it tells positives from negatives."""
    return task if isinstance(task, TwoClasses) and task.is_positive is not None else None


@torch.no_grad()
def scored(task: TwoClasses, samples: Samples) -> tuple[Scores, Flags]:
    ((logits, positive, _),) = task.scored(samples)
    return logits, positive


def classes_of(labels: Sequence[str], classes: Sequence[str], is_table: bool) -> list[int | None]:
    """The class of each of a site's labels, or None. In tables, spellings such as Yes and yes are one class."""
    exact = {name: index for index, name in enumerate(classes)}
    if not is_table:
        return [exact.get(label) for label in labels]
    keys = label_keys(pl.Series([*classes, *labels], dtype=pl.String)).to_list()
    alike = {key: index for index, key in enumerate(keys[: len(classes)])}
    return [exact.get(label, alike.get(key)) for label, key in zip(labels, keys[len(classes) :], strict=True)]


def model_digest(components: Components) -> str:
    """Of the model's layout, and of the weights that do not train and so never travel."""
    frozen = components.engine.game.frozen().values()
    return digest(components.identity()["model"], *(weight.double() for weight in frozen))
