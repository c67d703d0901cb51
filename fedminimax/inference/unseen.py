"""Which of the rows that `evaluate` is given are new to its models, and of groups that are new to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.data.group_matching import Groups
from fedminimax.data.row_matching import NEW, RowDigests
from fedminimax.data.seen_notes import Seen, doubt_about_groups, learnt_from, notes_on
from fedminimax.data.seen_rows import SeenRows, label_digests, parts_named_groups, sketched
from fedminimax.data.source import LABEL, Flags, Inputs
from fedminimax.data.splitting import TEST
from fedminimax.data.tabular.group_names import group_column_of, name_digests
from fedminimax.data.tabular.missing import blanked
from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import History, history_of
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import counted

# Reads the chosen rows as the inputs of a model.
Reader = Callable[[SavedModel], Inputs]
# Some models, each with the rows as its inputs.
Scored = Sequence[tuple[SavedModel, Inputs]]


def rows_to_judge(
    scored: Scored, path: Path, read: Reader, group_column: str, leaves_out: bool, known: History | None = None
) -> tuple[Flags, list[str]]:
    """Return the rows to judge on, and warnings. Rows that a model has learnt from are left out, or else counted.

    `known` takes the place of the history that lies beside the models.
    """
    count = len(scored[0][1].cells)
    seen, warnings = _seen(scored, path, read, group_column, known)
    is_learnt = _learnt(seen, count)
    is_judged = ~is_learnt if leaves_out else np.ones(count, bool)
    these_rows = f"these {counted(count, 'row')}"
    if is_learnt.any():
        fault, doubt = learnt_from(seen, is_learnt, these_rows), doubt_about_groups(seen, is_learnt)
        if not is_judged.any():
            raise InputError(
                f"{fault}. Give data that it has not seen, or --rows all for its figures on training rows.{doubt}"
            )
        warnings.append(f"{fault}, {'so those are left out' if leaves_out else 'which flatter it'}.{doubt}")
    return is_judged, warnings + notes_on(seen, ~is_learnt, these_rows, "row")


def learnt_rows(scored: Scored, path: Path, read: Reader, group_column: str, known: History | None) -> Flags:
    return _learnt(_seen(scored, path, read, group_column, known)[0], len(scored[0][1].cells))


def _learnt(seen: Sequence[Seen], count: int) -> Flags:
    return np.logical_or.reduce([np.zeros(count, bool), *(each.is_learnt for each in seen)])


def _seen(
    scored: Scored, path: Path, read: Reader, group_column: str, given: History | None
) -> tuple[list[Seen], list[str]]:
    seen, warnings = [], []
    for model, rows in scored:
        history = given or history_of(str(model.path.absolute()), str(path.absolute()))
        name = "the model" if given else model.path.parent.name
        by_run = [_seen_by(run, model, rows, read, group_column, name) for run in history.runs]
        # The model's own split says what it is meant for, whatever the splits of the runs that it started from.
        is_parted = bool(by_run) and (by_run[0] or history.runs[0]).parts_groups
        own = [each._replace(parts_groups=is_parted) for each in by_run if each]
        for gap in history.gaps:
            known = gap.known and _seen_by(gap.known, model, rows, read, group_column, name)
            if not known or NEW in known._replace(parts_groups=is_parted).roles:
                warnings.append(gap.warning(name))
        seen += own
    return seen, warnings


def _seen_by(run: SeenRows, model: SavedModel, rows: Inputs, read: Reader, group_column: str, name: str) -> Seen | None:
    """`run` is the model's own, or one that it started from, which may have encoded the rows in another way."""
    if (run.shape, run.encoding) != (model.input_shape, model.encoding):
        try:
            rows = read(replace(model, input_shape=run.shape, encoding=run.encoding))
        except InputError:  # That run took other data.
            return None
    inputs, sketches = sketched(rows.values)
    digests = RowDigests(inputs, _labels(run, rows), np.full(len(rows.cells), TEST))
    groups = _groups(run, rows, group_column)
    found = run.find(digests, sketches, groups)
    is_parted = run.parts_groups
    if groups and not run.groups:
        # A row that is only guessed to be learnt shows nothing of its group.
        is_guess = found.rows.is_guessed & (found.rows.roles < TEST)
        is_parted = parts_named_groups(groups, np.where(is_guess, NEW, found.rows.roles))
    return Seen(name, found, is_parted)


def _groups(run: SeenRows, rows: Inputs, group_column: str) -> Groups | None:
    column = group_column_of(run, rows.cells.columns) or group_column
    if column not in rows.cells.columns:
        return None
    missing = (run.encoding or {}).get("reading", {}).get("missing_in", {}).get(column, ())
    return Groups.of(name_digests(blanked(rows.cells.get_column(column), missing)), rows.values)


def _labels(run: SeenRows, rows: Inputs) -> Indices:
    """They only tell rows with equal inputs apart, so the data need not have the run's column."""
    column = (run.encoding or {}).get("label", LABEL)
    if column not in rows.cells.columns:
        return np.zeros(len(rows.cells), np.int64)
    names, labels = np.unique(rows.cells.get_column(column).cast(str).fill_null("").to_numpy(), return_inverse=True)
    return label_digests(labels, names.tolist())
