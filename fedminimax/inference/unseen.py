"""Which of the rows that `evaluate` is given are new to its models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.data.row_matching import Match, RowDigests
from fedminimax.data.seen_rows import SeenRows, doubt_about, input_digests, label_digests, learnt_from
from fedminimax.data.source import LABEL, Flags, Inputs
from fedminimax.data.splitting import TEST
from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import history_of
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import counted

# Reads the chosen rows as the inputs of a model.
Reader = Callable[[SavedModel], Inputs]


def rows_to_judge(
    scored: Sequence[tuple[SavedModel, Inputs]], path: Path, read: Reader, leaves_out: bool
) -> tuple[Flags, list[str]]:
    """Return the rows to judge on, and warnings. Rows that a model has learnt from are left out, or else counted."""
    count = len(scored[0][1].cells)
    matches, warnings = [], []
    for model, rows in scored:
        history = history_of(str(model.path.absolute()), str(path.absolute()))
        name = model.path.parent.name
        if history.is_in_doubt:
            warnings.append(f"{name} has no record of its rows, and any of these that it was trained on flatter it.")
        matches += [(name, found) for run in history.runs if (found := _found_in(run, model, rows, read))]

    names, is_seen = _marked(count, [(name, found.roles < TEST) for name, found in matches])
    is_judged = ~is_seen if leaves_out else np.ones(count, bool)
    if is_seen.any():
        is_guessed = any(found.is_guessed[found.roles < TEST].any() for _, found in matches)
        fault = learnt_from(names, int(is_seen.sum()), f"these {counted(count, 'row')}", is_guessed)
        if not is_judged.any():
            raise InputError(
                f"{fault}. Give data that it has not seen, or --rows all for its figures on training rows."
            )
        warnings.append(f"{fault}, so those are left out." if leaves_out else f"{fault}, which flatter it.")
    names, is_doubted = _marked(count, [(name, found.is_doubted & ~is_seen) for name, found in matches])
    if is_doubted.any():
        warnings.append(doubt_about(names, int(is_doubted.sum()), "row"))
    return is_judged, warnings


def _marked(count: int, marks: Sequence[tuple[str, Flags]]) -> tuple[str, Flags]:
    """The names of the models that mark any row, and the rows that any of them marks."""
    names = dict.fromkeys(name for name, own in marks if own.any())
    return " or ".join(names), np.logical_or.reduce([np.zeros(count, bool), *(own for _, own in marks)])


def _found_in(run: SeenRows, model: SavedModel, rows: Inputs, read: Reader) -> Match | None:
    """`run` is the model's own, or one that it started from, which may have encoded the rows in another way."""
    if (run.shape, run.encoding) != (model.input_shape, model.encoding):
        try:
            rows = read(replace(model, input_shape=run.shape, encoding=run.encoding))
        except InputError:  # That run took other data.
            return None
    return run.find(RowDigests(input_digests(rows.values), _labels(run, rows), np.full(len(rows.cells), TEST)))


def _labels(run: SeenRows, rows: Inputs) -> Indices:
    """They only tell rows with equal inputs apart, so the data need not have the run's column."""
    column = (run.encoding or {}).get("label", LABEL)
    if column not in rows.cells.columns:
        return np.zeros(len(rows.cells), np.int64)
    names, labels = np.unique(rows.cells.get_column(column).cast(str).fill_null("").to_numpy(), return_inverse=True)
    return label_digests(labels, names.tolist())
