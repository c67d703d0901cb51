"""What labels mean: several at once, the words for yes, no and unknown, and ranges such as `--positive 50-99`.

Each combination of several labels is a class, so splits, partitions and batches need know no more.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.utils.text import as_typed, quoted, some

# Beside 1 for a positive row and 0 for a negative one.
UNKNOWN = -1


class Labelled(NamedTuple):
    labels: Indices
    classes: tuple[str, ...]
    # See `Dataset.multilabel`.
    multilabel: dict[str, list[int]] | None = None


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
