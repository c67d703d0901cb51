"""Which columns the model gets, and as what.

Whether a column holds numbers, dates or categories is a matter of how the file is written. Whether it is a feature is
judged on the training rows.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.encoding import Encoding, common_values
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.parsing import Floats, Parsed
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import as_item, as_typed, counted

# Up to this many different numbers beside words, such as 1, 2 and 3+, lose nothing as categories.
FEW_NUMBERS = 10
FEW_WORDS = 20

IDENTIFIER, FREE_TEXT = "identifier", "free text"
# Up to this many values, a column such as site_id is a feature like any other.
FEW_VALUES = 20
ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|mrn|identifier)|id .*|(patient|customer|subject|user|participant|person|account) ?(id|code)?"
)
SERIAL_NAME = re.compile(r"(.* )?(number|no|nr|key|index)")
# Such as 12 kg, <5 or 10:30.
MEASURE = re.compile(r"[-<>~]? ?\d[\d.,:]* ?\D{0,8}")
PROSE_NAME = re.compile(r"(.* )?(comment|note|remark|description|text)s?")


@dataclass(frozen=True)
class Column:
    name: str
    # number, date or category.
    kind: str
    # Numbers and dates are NaN where missing. Categories are folded text, null where missing.
    values: Floats | pl.Series


def read_column(rows: Rows, name: str, kind: str) -> tuple[Column, NDArray[np.bool_]]:
    """The column as `kind`, and which of its cells could not be read so."""
    if kind == "category":
        return Column(name, kind, categories(rows.known(name), rows.reading.missing)), np.zeros(len(rows), bool)
    parsed = rows.parse(name, kind)
    return Column(name, kind, parsed.values), parsed.stray


def infer_column(rows: Rows, name: str, used: NDArray[np.bool_]) -> Column:
    """The column as what its `used` cells are."""
    if any(parser.may_hold_values(name) for parser in rows.parsers):
        for kind in ("number", "date"):
            parsed = rows.parse(name, kind)
            stray = parsed.stray & used
            if not stray.any():
                return Column(name, kind, parsed.values)
            if _meant_as_values(Parsed(parsed.values[used], stray[used]), rows.text(name).filter(stray)):
                keep = f"--numeric {as_typed(name)} to take every word as missing, " if kind == "number" else ""
                fixes = f", {keep}or name the column in --categorical or --drop-columns"
                raise stray_error(rows, name, kind, stray, fixes)
    return read_column(rows, name, "category")[0]


def _meant_as_values(parsed: Parsed, words: pl.Series) -> bool:
    values = parsed.values[~np.isnan(parsed.values)]
    share, different = len(values) / (len(values) + len(words)), len(np.unique(values))
    if different <= FEW_NUMBERS:
        return share >= 0.98 or (len(words) == 1 and share >= 0.8)
    return share >= 0.9 or words.n_unique() <= min(FEW_WORDS, different)


def stray_error(rows: Rows, name: str, kind: str, stray: NDArray[np.bool_], other_fixes: str = "") -> InputError:
    row, count = int(stray.argmax()), int(stray.sum())
    others = f" (there are {counted(count, 'such cell')})" if count > 1 else ""
    return InputError(
        f"{rows.cell(row, name)} is not a {kind}, which the column otherwise holds{others}. "
        f"Correct it, or give --missing {as_item(rows.text(name)[row])}{other_fixes}."
    )


@dataclass
class Features:
    encodings: list[Encoding] = field(default_factory=list)
    values: list[Floats | pl.Series] = field(default_factory=list)
    # The reason for each column that is left out.
    dropped: dict[str, str] = field(default_factory=dict)
    identifiers: list[Column] = field(default_factory=list)


# From a column, which of its rows train, and whether a flag set its kind: its encoding, or why it is left out.
Fitting = Callable[[Column, NDArray[np.bool_], bool], Encoding | str]


def choose_features(
    rows: Rows,
    names: Sequence[str],
    used: NDArray[np.bool_],
    training: NDArray[np.bool_],
    categorical: Collection[str],
    numeric: Collection[str],
    fitting: Fitting,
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


def column_of(
    rows: Rows, name: str, used: NDArray[np.bool_], categorical: Collection[str], numeric: Collection[str]
) -> tuple[Column, bool]:
    """The column, and whether a flag set its kind."""
    kind = "category" if name in categorical else "number" if name in numeric else ""
    return (read_column(rows, name, kind)[0], True) if kind else (infer_column(rows, name, used), False)


def only(values: Floats | pl.Series, rows: NDArray[np.bool_]) -> Floats | pl.Series:
    return values.filter(rows) if isinstance(values, pl.Series) else values[rows]


def unfit(column: Column, seen: Floats | pl.Series, counts: Mapping[str, int]) -> str:
    """Why the values that are `seen` are no feature, if so. `counts` has the rows of each, if they are text."""
    name = _in_words(column.name)
    if column.kind == "category":
        return _unfit_text(name, counts)
    return IDENTIFIER if column.kind == "number" and _numbers_identify(name, np.asarray(seen)) else ""


def how_to_keep(reasons: Collection[str]) -> str:
    """Return advice for a table whose columns were all left out, for these reasons."""
    if FREE_TEXT in reasons:  # As categories, texts that all differ would teach nothing.
        return "To learn from text, tokenise it and train a text encoder from Python, as examples/text_lora.py does."
    return "Keep some with --categorical or --numeric."


def is_named_as_identifier(name: str) -> bool:
    return ID_NAME.fullmatch(_in_words(name)) is not None


def _in_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _unfit_text(name: str, counts: Mapping[str, int]) -> str:
    different, total = len(counts), sum(counts.values())
    covered = sum(counts[value] for value in common_values(counts))
    scattered = different == total >= 5 or (different > FEW_VALUES and (different > total / 3 or covered < total / 2))
    words = sum(value.count(" ") + 1 for value in counts) / different
    if words >= 4 and (scattered or PROSE_NAME.fullmatch(name)):
        return FREE_TEXT
    if scattered and sum(bool(MEASURE.fullmatch(value)) for value in counts) > 0.9 * different:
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
