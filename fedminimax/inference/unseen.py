"""Which of the rows that `evaluate` is given are new to its models, and of groups that are new to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.data.group_matching import Groups
from fedminimax.data.row_matching import RowDigests
from fedminimax.data.seen_notes import BY_NAME_ALONE, doubt_about, later_rows_stay, learnt_from, namesakes_of
from fedminimax.data.seen_rows import Finding, SeenRows, input_digests, label_digests
from fedminimax.data.source import LABEL, Flags, Inputs
from fedminimax.data.splitting import TEST
from fedminimax.data.tabular.group_names import group_column_of, name_digests
from fedminimax.data.tabular.missing import blanked
from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import history_of
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import counted

# Reads the chosen rows as the inputs of a model.
Reader = Callable[[SavedModel], Inputs]


class Seen(NamedTuple):
    """What one run behind a model has seen of the rows."""

    model: str
    found: Finding
    # Whether the model's own run tested on groups that it learnt from, so that it is meant for their later rows.
    parts_groups: bool

    @property
    def is_learnt(self) -> Flags:
        is_learnt = self.found.rows.roles < TEST
        return is_learnt if self.parts_groups else is_learnt | (self.found.group_roles < TEST)


def rows_to_judge(
    scored: Sequence[tuple[SavedModel, Inputs]], path: Path, read: Reader, group_column: str, leaves_out: bool
) -> tuple[Flags, list[str]]:
    """Return the rows to judge on, and warnings. Rows that a model has learnt from are left out, or else counted."""
    count = len(scored[0][1].cells)
    seen, warnings = [], []
    for model, rows in scored:
        history = history_of(str(model.path.absolute()), str(path.absolute()))
        name = model.path.parent.name
        if history.is_in_doubt:
            warnings.append(f"{name} has no record of its rows, and any of these that it was trained on flatter it.")
        found = [_found_in(run, model, rows, read, group_column) for run in history.runs]
        is_parted = bool(found) and _parts_groups(history.runs[0], found[0])
        seen += [Seen(name, each, is_parted) for each in found if each]

    names, is_learnt = _marked(count, [(each.model, each.is_learnt) for each in seen])
    is_judged = ~is_learnt if leaves_out else np.ones(count, bool)
    if is_learnt.any():
        fault = _fault(names, is_learnt, seen)
        doubt = BY_NAME_ALONE if any(each.found.is_assumed[each.is_learnt].any() for each in seen) else ""
        if not is_judged.any():
            raise InputError(
                f"{fault}. Give data that it has not seen, or --rows all for its figures on training rows.{doubt}"
            )
        warnings.append(f"{fault}, {'so those are left out' if leaves_out else 'which flatter it'}.{doubt}")
    return is_judged, warnings + _notes_on(~is_learnt, seen)


def _fault(models: str, is_learnt: Flags, seen: Sequence[Seen]) -> str:
    matches = [each.found.rows for each in seen]
    is_guessed = any(found.is_guessed[found.roles < TEST].any() for found in matches)
    by_group = bool((np.min([found.roles for found in matches], axis=0)[is_learnt] >= TEST).any())
    return learnt_from(models, int(is_learnt.sum()), f"these {counted(len(is_learnt), 'row')}", is_guessed, by_group)


def _notes_on(is_new: Flags, seen: Sequence[Seen]) -> list[str]:
    """What may flatter a model, though it has not learnt from these rows."""
    count, notes = len(is_new), []
    names, is_later = _marked(count, [(each.model, is_new & (each.found.group_roles < TEST)) for each in seen])
    if is_later.any():
        notes.append(later_rows_stay(names, int(is_later.sum()), f"these {counted(count, 'row')}"))
    names, is_namesake = _marked(count, [(each.model, is_new & each.found.is_namesake) for each in seen])
    if is_namesake.any():
        notes.append(namesakes_of(names, int(is_namesake.sum()), "row"))
    names, is_doubted = _marked(count, [(each.model, is_new & each.found.rows.is_doubted) for each in seen])
    if is_doubted.any():
        notes.append(doubt_about(names, int(is_doubted.sum()), "row"))
    return notes


def _marked(count: int, marks: Sequence[tuple[str, Flags]]) -> tuple[str, Flags]:
    """The names of the models that mark any row, and the rows that any of them marks."""
    names = dict.fromkeys(name for name, own in marks if own.any())
    return " or ".join(names), np.logical_or.reduce([np.zeros(count, bool), *(own for _, own in marks)])


def _parts_groups(run: SeenRows, found: Finding | None) -> bool:
    """A run that had no groups shows it by a test row in a group that it has learnt from."""
    if run.groups or not found:
        return run.parts_groups
    return bool(((found.rows.roles == TEST) & (found.group_roles < TEST)).any())


def _found_in(run: SeenRows, model: SavedModel, rows: Inputs, read: Reader, group_column: str) -> Finding | None:
    """`run` is the model's own, or one that it started from, which may have encoded the rows in another way."""
    if (run.shape, run.encoding) != (model.input_shape, model.encoding):
        try:
            rows = read(replace(model, input_shape=run.shape, encoding=run.encoding))
        except InputError:  # That run took other data.
            return None
    digests = RowDigests(input_digests(rows.values), _labels(run, rows), np.full(len(rows.cells), TEST))
    column = group_column_of(run, rows.cells.columns) or group_column
    if column not in rows.cells.columns:
        return run.find(digests, None)
    missing = (run.encoding or {}).get("reading", {}).get("missing_in", {}).get(column, ())
    names = name_digests(blanked(rows.cells.get_column(column), missing))
    return run.find(digests, Groups.of(names, rows.values))


def _labels(run: SeenRows, rows: Inputs) -> Indices:
    """They only tell rows with equal inputs apart, so the data need not have the run's column."""
    column = (run.encoding or {}).get("label", LABEL)
    if column not in rows.cells.columns:
        return np.zeros(len(rows.cells), np.int64)
    names, labels = np.unique(rows.cells.get_column(column).cast(str).fill_null("").to_numpy(), return_inverse=True)
    return label_digests(labels, names.tolist())
