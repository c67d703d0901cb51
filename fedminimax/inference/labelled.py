"""Labelled rows as a finished model scores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.config.specs import Spec
from fedminimax.config.spellings import name_key
from fedminimax.data.source import Flags, Inputs
from fedminimax.data.specs import ColumnSpec, Reading
from fedminimax.data.tabular.missing import blanked, by_column
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.table import find_column
from fedminimax.errors import InputError, flag
from fedminimax.inference.predicting import outputs_of
from fedminimax.inference.rows import read_rows, rows_for
from fedminimax.inference.scores import calls_one_class, has_own_scale, label_names, predicts_numbers
from fedminimax.inference.subgroups import Choice, column_of_run
from fedminimax.inference.truth import predictions_of, truth_in
from fedminimax.inference.unseen import Reader, Scored, learnt_rows, rows_to_judge
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.reversal import reversal
from fedminimax.runs.storage.row_record import History
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import counted, quoted, some


@dataclass(frozen=True, kw_only=True)
class Question(Spec):
    by: str
    rows: str
    specificity: float
    resamples: int
    against: SavedModel | None
    seed: int
    # Where and how this data has its labels, groups and times, if not as the training data did.
    columns: ColumnSpec
    # The given ones of NEW_ROW_SETTINGS.
    flags: Mapping[str, Any]
    # Only a real site has these two: the columns that it keeps to itself, and what the model has seen of its rows.
    hidden: Sequence[str] = ()
    history: History | None = None


class LabelledRows:
    """The rows that the question chooses, with the predictions of its model and of any rival."""

    def __init__(self, model: SavedModel, path: Path, question: Question) -> None:
        self.model, self.path, self.question = model, path, question
        self.choice, typed = Choice(question.rows, model), question.columns
        reading = rows_for(model, path, question.flags).reading
        self.inputs, outputs = self._scored(model)
        self.warnings = [*self.inputs.warnings, *filter(None, [model.warning])]
        self.cells = _without_missing(self.inputs.cells, model, reading)
        missing = [*model.settings.get("missing", ()), *reading.missing]
        truth = truth_in(replace(self.inputs, cells=self.cells), model, typed.label, typed.positive, missing)
        if np.isnan(list(truth.values())).all():
            raise self.unlabelled()
        self.predictions = predictions_of(model, outputs, truth, question.specificity)

        self._of_models, self.rival, other = [(model, self.inputs)], None, question.against
        if other:
            other_rows, other_outputs = self._scored(other)
            _check_comparable(model, other)
            if len(other_outputs) != len(outputs):
                raise InputError(
                    f"the two runs find different rows in {path.name}. Say how it is written, with --header."
                )
            self.rival = predictions_of(other, other_outputs, truth, question.specificity)
            self.warnings += [*other_rows.warnings, *filter(None, [other.warning]), *_other_label(model, other)]
            self._of_models.append((other, other_rows))

    def unlabelled(self) -> InputError:
        return InputError(f"no row of {self.path.name} has a label. Name the column of the labels with --label.")

    def column(self, setting: str) -> str:
        """Return the column that was typed for this setting, or else the run's."""
        typed = getattr(self.question.columns, setting)
        return find_column(typed, self.cells.columns, flag(setting)) if typed else column_of_run(self.model, setting)

    def numbers(self, column: str) -> Floats:
        """Return a column as numbers, in the file's own notation. Any other cell is NaN."""
        if self.inputs.table:
            return self.inputs.table.numbers(column, words_are_missing=True)
        return self.cells.get_column(column).cast(pl.Float64, strict=False).to_numpy()

    def to_judge(self, leaves_out: bool) -> tuple[Flags, list[str]]:
        """Return the rows to judge on, and warnings of those that a model has learnt from."""
        is_judged, search = np.ones(len(self.cells), bool), self._search()
        is_judged[self._may_be_learnt], warnings = rows_to_judge(*search, leaves_out, self.question.history)
        return is_judged, warnings

    def learnt(self) -> Flags:
        is_learnt = np.zeros(len(self.cells), bool)
        is_learnt[self._may_be_learnt] = learnt_rows(*self._search(), self.question.history)
        return is_learnt

    @property
    def _may_be_learnt(self) -> Flags:
        """A run leaves out a table's rows without a label, so those must not pass for learnt rows that they equal."""
        return self.predictions.labelled if self.inputs.table else np.ones(len(self.cells), bool)

    def _search(self) -> tuple[Scored, Path, Reader, str]:
        kept = self._may_be_learnt

        def narrowed(rows: Inputs) -> Inputs:
            if kept.all():
                return rows
            return replace(rows, cells=rows.cells.filter(kept), values=rows.values[np.flatnonzero(kept)])

        scored = [(model, narrowed(rows)) for model, rows in self._of_models]
        return scored, self.path, lambda model: narrowed(self._read(model)), self.column("group_column")

    def reversals(self) -> list[str]:
        if predicts_numbers(self.model) or calls_one_class(self.model):
            return []
        own, found = self.predictions, []
        for label, scores, truth, known in zip(own.labels, own.predicted.T, own.truth.T, own.known.T, strict=True):
            name = f"the label {quoted(label)}" if self.model.multilabel else "the label"
            found.append(reversal(name, BinaryScores(scores[known], truth[known] == 1)))
        return list(filter(None, found))

    def _scored(self, model: SavedModel) -> tuple[Inputs, Tensor]:
        if model.sampler:
            raise InputError(
                f"{model.path.parent} trained a GAN, which predicts nothing. See its card, or `fedminimax score`."
            )
        rows = self._read(model)
        self.choice.description = self.choice.description or rows.part
        outputs = outputs_of(model.network, rows.values)
        if lost := int((~outputs.isfinite().all(1)).sum()):
            raise InputError(
                f"{model.path}'s output is not finite for {counted(lost, 'row')}. Look for extreme values in them."
            )
        return rows, outputs

    def _read(self, model: SavedModel) -> Inputs:
        question = self.question
        new = replace(rows_for(model, self.path, question.flags), choose=self.choice, labelled=True)
        return read_rows(replace(new, hidden=question.hidden, may_lack=question.history is not None), question.flags)


def _without_missing(cells: pl.DataFrame, model: SavedModel, reading: Reading) -> pl.DataFrame:
    """--missing may name the label's column, or a subgroup's."""
    remembered = (model.encoding or {}).get("reading", {}).get("missing_in", {})
    missing_in = by_column(replace(reading, missing_in=remembered), cells.columns).missing_in
    return pl.DataFrame([blanked(column, missing_in.get(column.name, ())) for column in cells])


def _other_label(model: SavedModel, other: SavedModel) -> list[str]:
    """Two findings that are both written as 1 and 0 look alike in all but their columns' names."""
    own, theirs = ((each.encoding or {}).get("label") for each in (model, other))
    if model.multilabel or not (own and theirs) or name_key(own) == name_key(theirs):
        return []
    return [f"--against {other.path.parent.name} learnt {quoted(theirs)}, and is judged on the run's {quoted(own)}."]


def _check_comparable(model: SavedModel, other: SavedModel) -> None:
    own, theirs = label_names(model), label_names(other)
    if predicts_numbers(model) or predicts_numbers(other):
        if _what_of(model) != _what_of(other):
            raise InputError(
                f"--against {other.path.parent} predicts {_what_of(other)}, and the run predicts {_what_of(model)}. "
                "Give a run of the same task and label."
            )
    elif not set(own) <= set(theirs):
        raise InputError(
            f"--against {other.path.parent} scores {some(map(quoted, theirs))}, and the run scores "
            f"{some(map(quoted, own))}. Give a run with the same positive labels."
        )


def _what_of(model: SavedModel) -> str:
    if has_own_scale(model):
        return f"a number under the task {model.settings['task'].rpartition(':')[2]}"
    return counted(model.outcomes, "number") if model.targets else "classes"
