"""What labels mean: numbers, several at once, the words for yes, no and unknown, and ranges such as 50-99.

Several labels are split and dealt by their combinations, which are numbered as classes are. A task looks a row's marks
up by that number. Labels that are numbers have one class, and are split and dealt by their deciles.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import TARGET, UNLABELLED, Indices, Samples
from fedminimax.utils.text import as_typed, quoted, some

# Beside 1 for a positive row and 0 for a negative one.
UNKNOWN = -1
# The one class of labels that are numbers.
NUMBER = "(number)"
# That of a generator's table, whose label is a column like any other.
ALL_ROWS = "(all)"


class Numbers(NamedTuple):
    """Labels that are real numbers."""

    # A row may have several, and has NaN if it has no label.
    targets: NDArray[np.float64]
    # As in `Samples` and `Dataset`.
    deciles: Indices
    decile_names: tuple[str, ...]


class Labelled(NamedTuple):
    """The labels of a source's rows."""

    labels: Indices
    classes: tuple[str, ...]
    # See `Dataset.multilabel`.
    multilabel: dict[str, list[int]] | None = None
    numbers: Numbers | None = None

    @property
    def strata(self) -> Indices:
        """The key by which the rows are split and dealt."""
        return self.numbers.deciles if self.numbers else self.labels

    @property
    def stratum_names(self) -> tuple[str, ...]:
        return self.numbers.decile_names if self.numbers else self.classes

    @property
    def decile_names(self) -> tuple[str, ...]:
        return self.numbers.decile_names if self.numbers else ()

    def samples(self, values: Tensor, rows: NDArray[np.bool_] | slice = slice(None), **columns: Any) -> Samples:
        """Return these `rows` with their labels. `values` and `columns` are those of the chosen rows alone."""
        samples = Samples(values, torch.from_numpy(self.labels[rows]), **columns)
        if not self.numbers:
            return samples
        fields = {TARGET: torch.from_numpy(self.numbers.targets[rows]), **samples.fields}
        return replace(samples, fields=fields, deciles=self.numbers.deciles[rows])


def as_numbers(targets: NDArray[Any], stratified: bool = True) -> Labelled:
    """Return labels that are numbers, of which NaN is none. The deciles are those of each row's first target.

    Unless they are `stratified`, all lie in one decile, since a single row would move the others' deciles.
    """
    first = targets.reshape(len(targets), -1)[:, 0]
    is_known = ~np.isnan(first)
    edges = np.quantile(first[is_known], np.arange(1, 10) / 10) if stratified else []
    deciles = np.full(len(targets), UNLABELLED)
    tenths, deciles[is_known] = np.unique(np.searchsorted(edges, first[is_known]), return_inverse=True)
    numbers = Numbers(targets.astype(np.float64), deciles, tuple(f"decile {tenth + 1}" for tenth in tenths))
    return Labelled(np.where(is_known, 0, UNLABELLED), (NUMBER,), numbers=numbers)


def combined(names: Sequence[str], marks: Indices) -> Labelled:
    """`marks` is [rows, labels]. A class is named as in `Edema+Effusion?`, where `?` is unknown."""
    combinations, labels = np.unique(marks, axis=0, return_inverse=True)
    classes = tuple(
        "+".join(name if mark == 1 else f"{name}?" for name, mark in zip(names, row, strict=True) if mark) or "(none)"
        for row in combinations.tolist()
    )
    return Labelled(labels.reshape(-1), classes, dict(zip(names, combinations.T.tolist(), strict=True)))


MARKS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "positive", "pos", "present"), 1),
    **dict.fromkeys(("0", "no", "n", "false", "f", "negative", "neg", "absent"), 0),
    **dict.fromkeys(("-1", "unknown", "uncertain"), UNKNOWN),
}


def affirmative(classes: Sequence[str]) -> str:
    """Of two labels such as 0 and 1, −1 and 1, or no and yes, the one that says yes. Else empty."""
    words = [re.sub(r"^\+|\.0*$", "", name.lower()) for name in classes]
    marks = [0 if word == "-1" else MARKS.get(word) for word in words]
    return classes[marks.index(1)] if marks in ([0, 1], [1, 0]) else ""


def split_synonyms(classes: Sequence[str], positive: Sequence[int]) -> str:
    """What goes wrong if a label writes an answer in two ways, as 1 and yes, which would be told apart. Else empty."""
    marks = [MARKS.get(name.lower()) for name in classes]
    if len(classes) < 3 or marks.count(None) > len(marks) / 2:
        return ""
    if None in marks:  # Among other classes, letters such as n and f are no answers.
        marks = [None if len(name) == 1 and name.isalpha() else mark for name, mark in zip(classes, marks, strict=True)]
    for answer in (1, 0):
        alike = [index for index, mark in enumerate(marks) if mark == answer]
        chosen, left = ([quoted(classes[i]) for i in alike if (i in positive) == side] for side in (True, False))
        if chosen and left:
            both = as_typed(",".join(classes[index] for index in sorted({*positive, *alike})))
            return (
                f"{some(chosen)} would count as positive, but {some(left)} as negative. "
                f"Write them alike, or give --positive {both}."
            )
        if len(left) > 1 and not positive:
            return f"{some(left)} would be different classes. Write them alike, or name the positive with --positive."
    return ""


RANGE = re.compile(r"(-?\d+) *[-–] *(-?\d+)")


def expanded(positive: Sequence[str | int], classes: Sequence[str]) -> list[str]:
    """Each range as the labels within it. A label that looks like a range, such as the age band 50-59, is itself."""
    return [label for typed in map(str, positive) for label in _within(typed, classes) or [typed]]


def _within(typed: str, classes: Sequence[str]) -> list[str]:
    if typed in classes or not (ends := RANGE.fullmatch(typed)):
        return []
    return [name for name in classes if re.fullmatch(r"-?\d+", name) and int(ends[1]) <= int(name) <= int(ends[2])]
