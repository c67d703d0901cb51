"""LIBSVM files: a label, then `index:value` for each feature that is not zero."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.labels import Labelled, as_numbers
from fedminimax.data.schema import Schema, Summary, Survey
from fedminimax.data.source import LABEL, Inputs, NewRows, Site, Source, with_targets
from fedminimax.data.specs import DataSpec, Reading
from fedminimax.data.splitting import TEST, TRAIN, by_role
from fedminimax.data.summaries.columns import common_moments, moments_of
from fedminimax.data.summaries.histogram import Histogram
from fedminimax.data.summaries.summariser import Listed, Members, Summariser
from fedminimax.data.tabular import description
from fedminimax.data.tabular.checks.all_checks import first_few, targets_of
from fedminimax.data.tabular.checks.distance import distance_warnings, wild_warnings
from fedminimax.data.tabular.checks.giveaway import Giveaway
from fedminimax.data.tabular.delimited import lines_of
from fedminimax.data.tabular.encoding import FORMATS, Encoding, Scaling, scalings_of
from fedminimax.data.tabular.features import Cells
from fedminimax.data.tabular.files import as_utf8, unpacked
from fedminimax.data.tabular.kept import of_libsvm
from fedminimax.data.tabular.labels import UNLABELLED, label_keys, label_warnings, read_labels, read_spellings
from fedminimax.data.tabular.libsvm_pooling import (
    UNSCALED,
    LibsvmPooling,
    encoding_of,
    fit_features,
    joined,
    scaling_in,
)
from fedminimax.data.tabular.limits import check_size
from fedminimax.data.tabular.parsing import Floats, finite
from fedminimax.data.tabular.robust import fit_number
from fedminimax.data.tabular.splits import Split, split_rows, thinned
from fedminimax.errors import InputError
from fedminimax.utils.text import counted, quoted, shown, some


@dataclass(frozen=True)
class Sparse:
    labels: pl.Series
    # The name of each row's file, and its line there.
    files: pl.Series
    lines: Indices
    # An entry for each `index:value`.
    rows: Indices
    indices: Indices
    values: Floats

    def followed_by(self, other: Self) -> Self:
        rows = np.append(self.rows, other.rows + len(self.labels))
        indices, values = np.append(self.indices, other.indices), np.append(self.values, other.values)
        labels, files = pl.concat([self.labels, other.labels]), pl.concat([self.files, other.files])
        return type(self)(labels, files, np.append(self.lines, other.lines), rows, indices, values)

    def cell(self, index: int, column: Floats, row: int) -> str:
        return f"{self.files[int(row)]}, line {self.lines[row]}, feature {index}: {column[row]:.10g}"

    def numbers(self) -> Labelled:
        """Return the labels as real numbers."""
        targets = finite(self.labels.cast(pl.Float64, strict=False))
        if (stray := np.isnan(targets)).any():
            row = int(stray.argmax())
            place = f"{self.files[row]}, line {self.lines[row]}"
            raise InputError(f"{place}: the label {quoted(self.labels[row])} is no number. Correct it, or see --task.")
        return as_numbers(targets)

    def columns(self, indices: list[int]) -> Iterator[tuple[int, Floats]]:
        order = np.argsort(self.indices, kind="stable")
        starts, ends = np.searchsorted(self.indices[order], np.add.outer([0, 1], indices))
        for index, start, end in zip(indices, starts, ends, strict=True):
            column = np.zeros(len(self.labels))
            column[self.rows[order[start:end]]] = self.values[order[start:end]]
            yield index, column


class LibsvmSource(Source):
    """Each index is a column of numbers, which a site names only if enough of its rows have it."""

    format, splits_itself = max(FORMATS.values()), True

    def __init__(self, spec: DataSpec, site: Site) -> None:
        self._spec, (self._sparse, given, _, self._warnings) = spec, _read_parts(spec)
        if spec.columns.needs.label == "number":
            self._labelled = self._sparse.numbers()
            strata = self._labelled.strata
        else:
            codes, names, strata = read_spellings(self._sparse.labels)
            self._labelled = Labelled(codes, names)
        split = split_rows(spec.split, strata, np.full(len(strata), site.name), None, given)
        split = of_libsvm(spec, split, self._labelled, partial(_inputs, self._sparse))
        self._split = thinned(split, self._labelled, spec.imratio, spec.columns.positive)

    def summarise(self, survey: Survey) -> Summary:
        spec, numbers = self._spec, self._labelled.numbers
        summary = _summary(self._sparse, self._labelled, self._split, spec.summariser)
        return with_targets(summary, numbers.targets[self._split.training], spec) if numbers else summary

    def encode(self, schema: Schema) -> Dataset:
        assert schema.encoding is not None
        return _dataset(self._sparse, self._labelled, self._split, schema.encoding, self._warnings)

    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        name, (sparse, given, span, warnings) = shown(Path(spec.dataset).name, 80), _read_parts(spec)
        if spec.columns.needs.label == "number":
            labelled = sparse.numbers()
        else:
            fix = "Start each line with its class. To predict a number, give --task regress."
            labelled = Labelled(*read_labels(sparse.labels, f"the label in {name}", fix))
        labels, classes = labelled.strata, labelled.stratum_names
        split = split_rows(spec.split, labels, None, None, given)
        split = of_libsvm(spec, split, labelled, partial(_inputs, sparse))
        used, training = split.used, split.training
        present = np.unique(sparse.indices[training[sparse.rows]]).tolist()
        check_size(f"as a dense table, {name}", len(labels), len(present))
        features = span["last"] - span["first"] + 1

        def fit_as_study(summariser: Summariser) -> Encoding:
            return encoding_of(fit_features([_summary(sparse, labelled, split, summariser)], summariser), spec)

        fitted = spec.summariser.inherited("libsvm") or spec.summariser.shareable(
            _fit_exact(sparse, present, training, spec), fit_as_study, Members(labels[training])
        )
        if not (kept := fitted["indices"]):
            raise InputError(f"no feature of {name} varies among enough training rows. Write each as index:value.")
        encoding = {"kind": "libsvm", "format": FORMATS[scaling_in(spec)], **span, **fitted}
        if "limit" in encoding:
            warnings += _name_wild_cells(sparse, encoding)
        warnings += _giveaways(
            sparse, kept, np.where(used, targets_of(labels, classes, spec.columns.positive), UNLABELLED)
        )
        warnings += [] if labelled.numbers else label_warnings(labels, training, classes)
        dataset = _dataset(sparse, labelled, split, encoding, warnings)

        unlabelled, constant = int((labels == UNLABELLED).sum()), max(0, features - len(kept))
        reason = "constant, or too rare; see --fewest-rows" if spec.summary.scaling != "exact" else "constant"
        lines = {
            "table": description.describe_rows(f"{name}, LIBSVM", dataset, unlabelled, int((~used).sum()) - unlabelled),
            "numbers": f"{counted(len(kept), 'feature')}, indices {kept[0]:,} to {kept[-1]:,}",
            "dropped": f"{counted(constant, 'feature')} ({reason})" if constant else "",
        }
        lines |= description.describe_labels("the first field", dataset, spec.columns.positive)
        return replace(dataset, description=description.described(lines))

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        assert new.encoding is not None
        path, (sparse, warnings), encoding = new.path, _read(new.path, new.reading), new.encoding
        check_size(f"as a dense table, {shown(path.name, 80)}", len(sparse.labels), len(encoding["indices"]))
        warnings += _check_indices(path, sparse, encoding) + _distance_warnings(sparse, encoding)
        return Inputs(
            *new.among({LABEL: sparse.labels}, _inputs(sparse, encoding)), warnings, ("missing", "text_encoding")
        )

    @classmethod
    def pooling(cls) -> type[LibsvmPooling]:
        return LibsvmPooling


def _summary(sparse: Sparse, labelled: Labelled, split: Split, summariser: Summariser) -> Summary:
    training = split.training
    kept = training[sparse.rows]
    listed = Listed((training.cumsum() - 1)[sparse.rows[kept]], sparse.indices[kept], sparse.values[kept])

    def read(indices: list[int]) -> Iterator[Cells]:
        check_size("as a dense table, the file", len(training), len(indices))
        return (Cells.of_numbers(str(index), values[training]) for index, values in sparse.columns(indices))

    return summariser.with_features(Summary.of(labelled, split.roles), listed, read)


def _dataset(sparse: Sparse, labelled: Labelled, split: Split, encoding: Encoding, warnings: Sequence[str]) -> Dataset:
    train, validation, test = by_role(labelled.samples(_inputs(sparse, encoding)), split.roles)
    dataset = Dataset(train, test, labelled.classes, validation, split.own_test, encoding)
    return replace(
        dataset, warnings=(*warnings, *split.warnings), deciles=labelled.decile_names, may_flatter=split.may_flatter
    )


def _read_parts(spec: DataSpec) -> tuple[Sparse, Indices | None, Encoding, list[str]]:
    """The rows with those of --test-data, their own split if any, the first file's range, and warnings."""
    name, given = shown(Path(spec.dataset).name, 80), None
    reading = spec.reading if spec.columns.conventions > 1 else replace(spec.reading, text_encoding="")
    sparse, warnings = _read(Path(spec.dataset), reading)
    span = {"first": min(1, int(sparse.indices.min(initial=1))), "last": int(sparse.indices.max(initial=0))}
    if spec.test_data and spec.train_rows and "train_rows" in spec.given:
        raise InputError("--train-rows and --test-data both say which rows test. Leave one of them out.")
    if spec.test_data:
        test_rows, notes = _read(Path(spec.test_data), reading)
        warnings += notes + _check_indices(Path(spec.test_data), test_rows, span)
        given = np.repeat([TRAIN, TEST], [len(sparse.labels), len(test_rows.labels)])
        sparse = sparse.followed_by(test_rows)
    elif spec.train_rows:
        if spec.train_rows >= len(sparse.labels):
            raise InputError(f"--train-rows {spec.train_rows} leaves none of {name}'s rows to test on. Lower it.")
        given = np.where(np.arange(len(sparse.labels)) < spec.train_rows, TRAIN, TEST)
    return sparse, given, span, warnings


def _fit_exact(sparse: Sparse, indices: list[int], training: NDArray[np.bool_], spec: DataSpec) -> Encoding:
    """Without the features that do not vary among enough rows."""
    scaling, fewest_rows, fitted = scaling_in(spec), spec.summary.fewest_rows, {}
    for index, column in sparse.columns(indices):
        seen = column[training]
        if scaling == "robust":
            if (histogram := Histogram.of(seen, fewest_rows)).variety.sum() > 1:
                fitted[index] = fit_number(histogram).stored()
        else:
            moments = moments_of(seen) if spec.summary.scaling == "exact" else common_moments(seen, fewest_rows)
            if moments and moments[1]:
                fitted[index] = {"mean": moments[0], "scale": moments[1]} if spec.standardise else UNSCALED
    return joined(fitted, scaling)


def _name_wild_cells(sparse: Sparse, encoding: Encoding) -> list[str]:
    found = []
    for (index, column), spikes in zip(sparse.columns(encoding["indices"]), encoding["spikes"], strict=True):
        found += wild_warnings(column, spikes, partial(sparse.cell, index, column))
    return first_few(found)


def _giveaways(sparse: Sparse, indices: list[int], targets: Indices) -> list[str]:
    tells = Giveaway(targets)
    found = [str(index) for index, column in sparse.columns(indices) if tells(column)]
    warning = f"feature {some(found)} alone gives the label away. If it is only known after the outcome, remove it."
    return [warning] if found else []


def _distance_warnings(sparse: Sparse, encoding: Encoding) -> list[str]:
    found = []
    for (index, column), scaling in zip(sparse.columns(encoding["indices"]), scalings_of(encoding), strict=True):
        if scaling != Scaling():  # Of values that are kept as they are, the model knows nothing.
            found += distance_warnings(f"feature {index}", column, scaling, partial(sparse.cell, index, column))
    return first_few(found)


def _inputs(sparse: Sparse, encoding: Encoding) -> Tensor:
    scalings = scalings_of(encoding)
    shape = len(sparse.labels), sum(scaling.width for scaling in scalings)
    check_size("the encoded file", *shape)
    inputs, next_flag = np.empty(shape, np.float32), len(scalings)
    for place, (_, column) in enumerate(sparse.columns(encoding["indices"])):
        inputs[:, place], *flags = scalings[place].inputs(column)
        for values in flags:
            inputs[:, next_flag] = values
            next_flag += 1
    return torch.from_numpy(inputs)


def _check_indices(path: Path, sparse: Sparse, span: Encoding) -> list[str]:
    name = shown(path.name, 80)
    if (sparse.indices < span["first"]).any():
        raise InputError(f"{name} counts its features from 0, and the training file from 1. Write both the same way.")
    beyond = np.unique(sparse.indices[sparse.indices > span["last"]])
    return [f"{name}: ignored feature {some(map(str, beyond))}, which the training file lacks."] if len(beyond) else []


def _stray_lines(labels: pl.Series, rows_with_features: Indices) -> pl.Series:
    """A row of zeros is a label alone, and so is a title of one word."""
    keys = label_keys(labels)
    is_word = keys.is_not_null() & keys.str.contains(r"^[-+]?[\d.]+(e[-+]?\d+)?$").not_()
    rows = np.unique(rows_with_features)
    return (is_word & (len(rows) > 0 and not is_word.gather(rows).any())).arg_true()


def _read(path: Path, reading: Reading) -> tuple[Sparse, list[str]]:
    name, (data, warnings) = shown(path.name, 80), as_utf8(path, unpacked(path), reading.text_encoding)
    text = lines_of(data).str.replace("#.*", "").str.strip_chars()
    lines, text = np.flatnonzero((text != "").to_numpy()) + 1, text.filter(text != "")
    if text.is_empty():
        raise InputError(f"{name} has no rows. Export it again.")
    label = r"^([^\s:]+)(?:\s|$)"
    words = text.str.replace(label, "").str.replace(r"^\s*qid:\S+", "").str.extract_all(r"\S+")
    rows = np.repeat(np.arange(len(text)), words.list.len().to_numpy())
    pairs = words.explode().drop_nulls()
    index, value = pairs.str.splitn(":", 2).struct.unnest()
    indices = index.cast(pl.Int32, strict=False).fill_null(-1).to_numpy().astype(np.int64)
    values, labels = finite(value.cast(pl.Float64, strict=False)), text.str.extract(label)
    keys = np.sort(rows << 32 | np.maximum(indices, 0))
    if (wrong := (indices < 0) | np.isnan(values)).any():
        row, problem = rows[wrong.argmax()], f"{quoted(pairs[int(wrong.argmax())])} is not index:value, as in 3:0.5"
    elif len(twice := keys[1:][keys[1:] == keys[:-1]]):
        row, problem = twice[0] >> 32, f"feature {twice[0] & 0xFFFFFFFF} is given twice"
    elif len(several := labels.str.contains(",", literal=True).arg_true()):
        row, problem = several[0], f"{quoted(labels[several[0]])} is not one label, as a LIBSVM line starts with"
    elif len(stray := _stray_lines(labels, rows)):
        row, problem = stray[0], f"{quoted(text[stray[0]])} has no feature, and is no label like those of other lines"
    else:
        return Sparse(labels, pl.repeat(name, len(lines), eager=True), lines, rows, indices, values), [*warnings]
    raise InputError(f"{name}, line {lines[row]}: {problem}. Correct the line.")
