"""Which rows a model has learnt from, and what `--init` and `evaluate` tell the user of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.data.row_matching import Flags
from fedminimax.data.seen_rows import Finding, SeenRows
from fedminimax.data.splitting import TEST
from fedminimax.utils.text import counted

TO_END_THE_GUESS = (
    "Give the groups their earlier names, or begin the file with the earlier rows, in their earlier order."
)
GUESSED_GROUPS = (
    "--init has learnt from rows with these values, and it cannot be told of which groups. So the test rows may be "
    f"few, and some may have been trained on. {TO_END_THE_GUESS}"
)
BY_NAME_ALONE = (
    " The groups are known by their names alone. If these are others with the same names, put a prefix before each."
)
BY_A_GUESS = (
    " The groups are guessed from rows that repeat, so too many may count as learnt, and some learnt ones may not. "
    f"{TO_END_THE_GUESS}"
)


class Gap(NamedTuple):
    """Rows that have gone into a model, and of which there is no record here."""

    whose: str
    # The record of a run that has kept its split apart from those rows. Only the rows that it has are above doubt.
    known: SeenRows | None = None

    def warning(self, model: str) -> str:
        return f"{model} has learnt from {self.whose}. Any of those among the test rows flatters the model."


class Seen(NamedTuple):
    """What a model has seen of some rows."""

    model: str
    found: Finding
    # Whether the split tests on groups that it trains on, so that the model is meant for their later rows.
    parts_groups: bool

    @property
    def roles(self) -> Indices:
        """The most that the model has seen of each row. Its group counts too, unless the split parts groups."""
        own = self.found.rows.roles
        return own if self.parts_groups else np.minimum(own, self.found.group_roles)

    @property
    def is_learnt(self) -> Flags:
        return self.roles < TEST


def learnt_from(seen: Sequence[Seen], is_learnt: Flags, rows: str) -> str:
    """Say that the models have learnt from the marked rows. `rows` describes all that would be judged."""
    models = _joined([each.model for each in seen if each.is_learnt.any()])
    count = int(is_learnt.sum())
    matches = [each.found.rows for each in seen]
    if (np.min([found.roles for found in matches], axis=0)[is_learnt] >= TEST).any():
        return f"{models} has learnt from the groups of {count:,} of {rows}"
    if any((found.is_guessed & (found.roles < TEST) & is_learnt).any() for found in matches):
        return f"{models} has learnt from rows with the values of {count:,} of {rows}"
    return f"{models} has learnt from {count:,} of {rows}"


def doubt_about_groups(seen: Sequence[Seen], is_learnt: Flags) -> str:
    """Return further sentences if any marked row counts as learnt only for its group's name, or by a guess."""
    _, assumed = _marked(seen, is_learnt, lambda found: found.is_assumed)
    _, guessed = _marked(seen, is_learnt, lambda found: found.follows_a_guess)
    return BY_NAME_ALONE * bool(assumed) + BY_A_GUESS * bool(guessed)


def notes_on(seen: Sequence[Seen], is_new: Flags, rows: str, noun: str) -> list[str]:
    """Return what may flatter the models on the marked rows, though they have not learnt from those.

    `rows` describes all that are judged, and `noun` is the word for one of them.
    """
    notes = []
    models, count = _marked(seen, is_new, lambda found: found.group_roles < TEST)
    if count:
        notes.append(
            f"{models} has learnt from other rows of the groups of {count:,} of {rows}. They stay, since the run's own "
            "split parts groups, so the figures may flatter the model on new groups."
        )
    models, count = _marked(seen, is_new, lambda found: found.is_namesake)
    if count:
        notes.append(
            f"the groups of {counted(count, noun)} are named like groups that {models} has learnt from. Their inputs "
            "are not alike, so they count as other groups."
        )
    models, count = _marked(seen, is_new, lambda found: found.rows.is_doubted)
    if count:
        notes.append(
            f"{models} has learnt from rows with the values of {counted(count, noun)} that the figures include. "
            "Chance explains as many, so it cannot be told whether any is the same row."
        )
    return notes


def _marked(seen: Sequence[Seen], among: Flags, mark: Callable[[Finding], Flags]) -> tuple[str, int]:
    """Return the models whose findings mark any of these rows, and how many rows are marked."""
    marks = [among & mark(each.found) for each in seen]
    models = [each.model for each, own in zip(seen, marks, strict=True) if own.any()]
    return _joined(models), int(np.any(marks, axis=0).sum())


def _joined(models: Sequence[str]) -> str:
    return " or ".join(dict.fromkeys(models))
