"""Which of the rows that `evaluate` is given are new to its models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.data.seen_rows import SeenRows, input_digests, label_digests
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
    is_seen, names, warnings = np.zeros(count, bool), [], []
    for model, rows in scored:
        history = history_of(str(model.path.absolute()), str(path.absolute()))
        name = model.path.parent.name
        if history.is_in_doubt:
            warnings.append(f"{name} has no record of its rows, and any of these that it was trained on flatter it.")
        known = [_seen_by(run, model, rows, read) for run in history.runs]
        if np.any(known):
            is_seen |= np.any(known, axis=0)
            names.append(name)
    if not is_seen.any():
        return ~is_seen, warnings

    fault = f"{' or '.join(names)} has learnt from {is_seen.sum():,} of these {counted(count, 'row')}"
    if not leaves_out:
        return np.ones(count, bool), [*warnings, f"{fault}, which flatter it."]
    if is_seen.all():
        raise InputError(f"{fault}. Give data that it has not seen, or --rows all for its figures on training rows.")
    return ~is_seen, [*warnings, f"{fault}, so those are left out."]


def _seen_by(run: SeenRows, model: SavedModel, rows: Inputs, read: Reader) -> Flags:
    """`run` is the model's own, or one that it started from, which may have encoded the rows in another way."""
    count = len(rows.cells)
    if (run.shape, run.encoding) != (model.input_shape, model.encoding):
        try:
            rows = read(replace(model, input_shape=run.shape, encoding=run.encoding))
        except InputError:  # That run took other data.
            return np.zeros(count, bool)
    return run.roles_of(input_digests(rows.values), _labels(run, rows), np.full(count, TEST)) < TEST


def _labels(run: SeenRows, rows: Inputs) -> Indices:
    """They only tell rows with equal inputs apart, so the data need not have the run's column."""
    column = (run.encoding or {}).get("label", LABEL)
    if column not in rows.cells.columns:
        return np.zeros(len(rows.cells), np.int64)
    names, labels = np.unique(rows.cells.get_column(column).cast(str).fill_null("").to_numpy(), return_inverse=True)
    return label_digests(labels, names.tolist())
