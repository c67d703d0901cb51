"""Which columns the model gets, judged on the training rows."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.columns import Column, infer_column, read_column
from fedminimax.data.tabular.encoding import Encoding, common_values, fit
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.notation import Floats
from fedminimax.data.tabular.outliers import wild_cells, wild_warnings
from fedminimax.data.tabular.statistics import Counts, Sums

IDENTIFIER = "identifier"
# Up to this many values, a column such as site_id is a feature like any other.
FEW_VALUES = 20
ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|mrn|identifier)|id .*|(patient|customer|subject|user|participant|person|account) ?(id|code)?"
)
SERIAL_NAME = re.compile(r"(.* )?(number|no|nr|key|index)")
# Such as 12 kg, <5 or 10:30.
MEASURE = re.compile(r"[-<>~]? ?\d[\d.,:]* ?\D{0,8}")
PROSE_NAME = re.compile(r"(.* )?(comment|note|remark|description|text)s?")


@dataclass
class Features:
    encodings: list[Encoding] = field(default_factory=list)
    values: list[Floats | pl.Series] = field(default_factory=list)
    # The reason for each column that is left out.
    dropped: dict[str, str] = field(default_factory=dict)
    identifiers: list[Column] = field(default_factory=list)


# From a column, which of its rows train, and whether a flag set its kind: its encoding, or why it is left out.
Fitting = Callable[[Column, NDArray[np.bool_], bool], Encoding | str]


def fit_pooled(column: Column, training: NDArray[np.bool_], forced: bool) -> Encoding | str:
    seen = only(column.values, training)
    statistics = Counts.of(seen) if isinstance(seen, pl.Series) else Sums.of(seen)
    if reason := useless(statistics) or ("" if forced else unfit(column, seen, statistics)):
        return reason
    if isinstance(statistics, Counts) and not common_values(statistics):
        return "no value repeats"
    return fit(column.name, column.kind, statistics, words_are_missing=forced)


def choose_features(
    rows: Rows,
    names: Sequence[str],
    used: NDArray[np.bool_],
    training: NDArray[np.bool_],
    categorical: Collection[str],
    numeric: Collection[str],
    fitting: Fitting = fit_pooled,
) -> Features:
    """`used` and `training` mark rows. The values returned are those of the used rows."""
    features = Features()
    for name in names:
        column, forced = column_of(rows, name, used, categorical, numeric)
        fitted = fitting(column, training, forced)
        if not isinstance(fitted, str):
            features.encodings.append(fitted)
            features.values.append(only(column.values, used))
            continue
        features.dropped[name] = fitted
        if fitted == IDENTIFIER:
            features.identifiers.append(Column(name, column.kind, only(column.values, used)))
    return features


def name_wild_cells(
    rows: Rows, used: NDArray[np.bool_], encodings: Sequence[Encoding], values: Sequence[Floats | pl.Series]
) -> list[str]:
    """Warnings, for an encoding of format 2. `values` are those of the used rows."""
    places, found = np.flatnonzero(used), []
    for column, cells in zip(encodings, values, strict=True):
        if not isinstance(cells, pl.Series) and len(wild := wild_cells(cells, column["spikes"])):
            found.append((rows.cell(int(places[wild[0]]), column["name"]), len(wild)))
    return wild_warnings(found)


def column_of(
    rows: Rows, name: str, used: NDArray[np.bool_], categorical: Collection[str], numeric: Collection[str]
) -> tuple[Column, bool]:
    """The column, and whether a flag set its kind."""
    kind = "category" if name in categorical else "number" if name in numeric else ""
    return (read_column(rows, name, kind)[0], True) if kind else (infer_column(rows, name, used), False)


def only(values: Floats | pl.Series, rows: NDArray[np.bool_]) -> Floats | pl.Series:
    return values.filter(rows) if isinstance(values, pl.Series) else values[rows]


def useless(statistics: Sums | Counts) -> str:
    if not statistics.count:
        return "empty"
    varies = len(statistics.rows) > 1 if isinstance(statistics, Counts) else statistics.deviation > 0
    return "" if varies or statistics.missing else "constant"


def unfit(column: Column, seen: Floats | pl.Series, statistics: Sums | Counts) -> str:
    name = _in_words(column.name)
    if isinstance(statistics, Counts):
        return _unfit_text(name, statistics)
    return IDENTIFIER if column.kind == "number" and _numbers_identify(name, np.asarray(seen)) else ""


def is_named_as_identifier(name: str) -> bool:
    return ID_NAME.fullmatch(_in_words(name)) is not None


def _in_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _unfit_text(name: str, counts: Counts) -> str:
    different, total = len(counts.rows), counts.count
    covered = sum(counts.rows[value] for value in common_values(counts))
    scattered = different == total >= 5 or (different > FEW_VALUES and (different > total / 3 or covered < total / 2))
    words = sum(value.count(" ") + 1 for value in counts.rows) / different
    if words >= 4 and (scattered or PROSE_NAME.fullmatch(name)):
        return "free text"
    if scattered and sum(bool(MEASURE.fullmatch(value)) for value in counts.rows) > 0.9 * different:
        return "numbers mixed with text"
    return IDENTIFIER if scattered or (different > FEW_VALUES and ID_NAME.fullmatch(name)) else ""


def _numbers_identify(name: str, values: Floats) -> bool:
    values = values[~np.isnan(values)]
    if (values != np.floor(values)).any():
        return False
    different, total = len(np.unique(values)), len(values)
    if ID_NAME.fullmatch(name):
        return different > min(FEW_VALUES, total / 2)
    if SERIAL_NAME.fullmatch(name) and different > max(FEW_VALUES, total / 4):
        return True
    # Measurements this dense would repeat. Row numbers have gaps only where other splits took rows.
    return different == total >= 50 and bool(np.ptp(values) < 3 * total)
