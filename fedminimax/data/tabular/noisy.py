"""The encoding of a private run, which is fitted on its columns' noisy tallies and their names alone."""

import math
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.starting import facts_of
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.encoding import Encoding, Scaling
from fedminimax.data.tabular.features import (
    IDENTIFIER,
    Features,
    is_named_as_identifier,
    only,
    read_column,
    stray_error,
)
from fedminimax.data.tabular.histogram import Histogram
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.limits import MOST_CATEGORIES
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.robust import BLIND, fit_date, fit_number
from fedminimax.data.tabular.summaries import BRIEF
from fedminimax.data.tabular.tallies import LIKELY, MISSING, WORDS, Tally
from fedminimax.errors import InputError
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.utils.text import as_typed, quoted, some

# An input with less deviation than this hardly counts.
FAINT = 0.1
MOST_GRADES = 16
HIDDEN = "no value shows above the privacy noise"


def inherited(spec: DataSpec, kind: str) -> Encoding | None:
    """The encoding of the model that --init names, if either run has noise: no second fit would give the same one."""
    encoding = encoding_of_init(spec, kind)
    return encoding if encoding and (spec.noise or encoding.get("noisy")) else None


def encoding_of_init(spec: DataSpec, kind: str) -> Encoding | None:
    if not spec.init or is_hub_name(spec.init):
        return None
    encoding = facts_of(Path(spec.init)).get("encoding") or {}
    return encoding if encoding.get("kind") == kind else None


def tallies_of(
    rows: Rows, purposes: Purposes, training: NDArray[np.bool_], weights: Floats, noise: Mechanism
) -> dict[str, Tally]:
    mechanism, tallies = noise.part(1 / len(purposes.candidates)), {}
    for name in purposes.candidates:
        numbers = dates = np.full(len(rows), np.nan)
        if name not in purposes.categorical:
            numbers = (parsed := rows.parse(name, "number")).values
            if parsed.stray.any() and name not in purposes.numeric:
                dates = rows.parse(name, "date").values
        words = only(read_column(rows, name, "category")[0].values, training)
        assert isinstance(words, pl.Series)
        tallies[name] = Tally.of(name, numbers[training], dates[training], words, weights, mechanism)
    return tallies


def fit_tally(name: str, tally: Tally, purposes: Purposes, scaling: str) -> Encoding | str:
    """The column's encoding, or why it is left out."""
    numbers, (dates, has_times), words = tally.numbers(), tally.dates(), tally.rows_in(WORDS)
    has_missing, is_forced = bool(tally.rows_in(MISSING, LIKELY)), name in purposes.numeric
    kind, histogram = ("date", dates) if dates.rows.sum() > numbers.rows.sum() else ("number", numbers)
    if name in purposes.categorical or (words > histogram.rows.sum() and not is_forced):
        values = sorted(sorted(tally.words, key=lambda word: -tally.words[word])[:MOST_CATEGORIES])
        values = sorted({*values, *_grades(numbers)})
        return {"name": name, "kind": "category", "flag_missing": has_missing, "values": values} if values else HIDDEN
    if is_named_as_identifier(name) and not is_forced:
        return IDENTIFIER
    column = {"name": name, "kind": kind, "flag_missing": has_missing or bool(words)}
    column |= {"words_are_missing": True}  # The noise may hide them.
    if scaling != "robust":
        return column | standardised(histogram)
    fitted = fit_date(name, histogram, has_times) if kind == "date" else scaled(histogram)
    return column | fitted.stored() if fitted.width else BRIEF


def _grades(numbers: Histogram) -> Iterator[str]:
    """The small whole numbers that may stand among a column's words, as in 1, 2 and 3+."""
    for mean, is_point in zip(numbers.means.tolist(), numbers.repeated, strict=True):
        if is_point:
            yield f"{mean:.0f}"
        elif 2 <= mean < MOST_GRADES:
            lowest = 2 ** int(math.log2(mean))
            yield from map(str, range(lowest, 2 * lowest))


def standardised(histogram: Histogram) -> dict[str, float]:
    mean, deviation = histogram.moments() if len(histogram) else (0.0, 0.0)
    return {"mean": mean, "scale": deviation or 1.0}


def scaled(histogram: Histogram) -> Scaling:
    """The noise may hide all values but one, so no column counts as constant."""
    return fit_number(histogram) if histogram.variety.sum() > 1 else BLIND


def features_under(columns: Mapping[str, Encoding | str], rows: Rows, used: NDArray[np.bool_]) -> Features:
    """`columns` has each one's encoding, or why it is left out."""
    features = Features()
    for name, fitted in columns.items():
        if isinstance(fitted, str):
            features.dropped[name] = fitted
        else:
            features.encodings.append(fitted)
            features.values.append(values_under(fitted, rows, used))
    if not features.encodings:
        raise InputError("no column shows above the privacy noise. Raise --statistics-epsilon, or add rows.")
    return features


def values_under(encoding: Encoding, rows: Rows, used: NDArray[np.bool_]) -> Floats | pl.Series:
    """The used rows' values, as the kind of column that an encoding from elsewhere says."""
    column, stray = read_column(rows, encoding["name"], encoding["kind"])
    if (stray & used).any() and not encoding["words_are_missing"]:
        raise stray_error(rows, column.name, column.kind, stray & used)
    return only(column.values, used)


def _is_blurred(column: Encoding, values: Floats | pl.Series) -> bool:
    return Scaling.of(column) == BLIND and float(np.nanstd(BLIND.scores(np.asarray(values)))) < FAINT


def noise_warnings(exact: Features, noisy: Features) -> Iterator[str]:
    """For the rows' owner, who can see what the noise has cost."""
    fitted = {column["name"]: column for column in noisy.encodings}
    lost = [
        quoted(name)
        for (name, kind), values in zip(map(itemgetter("name", "kind"), exact.encodings), exact.values, strict=True)
        if name not in fitted or fitted[name]["kind"] != kind or _is_blurred(fitted[name], values)
    ]
    if lost:
        yield (
            f"the privacy noise hides the values of {some(lost)}, so the model makes little use of them. Raise "
            "--statistics-epsilon, or leave columns out, since each takes a part of it."
        )
    if kept := [name for name, reason in exact.dropped.items() if reason == IDENTIFIER and name in fitted]:
        yield (
            f"{some(map(quoted, kept))} looks like an identifier, but a private run may not go by that. "
            f"Give --drop-columns {as_typed(','.join(kept[:5]))}."
        )
