"""Which columns the model gets, and as what.

Whether a column holds numbers, dates or categories is a matter of how the file is written. Whether it is a feature is
judged on the training rows.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.centuries import with_centuries
from fedminimax.data.tabular.encoding import Encoding, common_values
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.parsing import Floats, NotationError, Parsed, looks_like_values
from fedminimax.data.tabular.quantities import FEW_NUMBERS, NEARLY_ALL, Amounts, may_hold_amounts
from fedminimax.data.tabular.units import SECONDS
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import as_item, as_typed, counted, quoted

FEW_WORDS = 20
# A column is text if under this share of its different cells look like numbers or dates.
FEW_AMONG_TEXT = 0.1

IDENTIFIER, FREE_TEXT = "identifier", "free text"
# Up to this many values, a column such as site_id is a feature like any other.
FEW_VALUES = 20
ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|mrn|identifier)|id .*|(patient|customer|subject|user|participant|person|account) ?(id|code)?"
)
SERIAL_NAME = re.compile(r"(.* )?(number|no|nr|key|index)")
CODE_NAME = re.compile(r"(.* )?((post|zip)?code|zip|plz)")
# Such as <5 or 12 kg.
MEASURE = re.compile(r"[-<>~]? ?\d[\d.,:]* ?\D{0,8}")
PROSE_NAME = re.compile(r"(.* )?(comment|note|remark|description|text)s?")


@dataclass(frozen=True)
class Column:
    name: str
    # number, date or category.
    kind: str
    # Numbers and dates are NaN where missing. Categories are folded text, null where missing.
    values: Floats | pl.Series
    # Of a number, if its cells have one. Durations and times of day are in seconds.
    unit: str = ""
    # Whether every cell could be a time of day.
    is_clock: bool = False


@dataclass(frozen=True)
class Cells:
    """A column, with all that its summary needs."""

    column: Column
    # Marks the training rows.
    training: NDArray[np.bool_]
    # Its kind, if a flag or the kind of data has set that.
    forced: str = ""
    # The table, if the column has been read from text.
    rows: Rows | None = None

    @classmethod
    def of_numbers(cls, name: str, values: Floats) -> Self:
        """The values are those of the training rows."""
        return cls(Column(name, "number", values), np.ones(len(values), bool), "number")

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def seen(self) -> Floats | pl.Series:
        """The values of the training rows."""
        return only(self.column.values, self.training)

    @property
    def may_be_values(self) -> bool:
        """Whether neither a flag nor the file has declared it a category."""
        return self.forced == "number" or not (self.forced or (self.rows and self.rows.is_nominal(self.name)))

    def as_amounts(self) -> tuple[Floats, NDArray[np.object_]] | None:
        """Return the training cells' values where they have a unit, and their forms. No cell decides for another."""
        if self.rows is None or self.rows.reading.cell_rules == 1:
            return None
        if not (self.may_be_values and may_hold_amounts(self.rows, self.name, every_cell=True)):
            return np.full(self.training.sum(), np.nan), np.full(self.training.sum(), "", object)
        values, forms = Amounts(self.rows, self.name).one_by_one(bool(self.forced))
        return values[self.training], forms[self.training]

    def as_every_kind(self) -> tuple[Floats, Floats, pl.Series]:
        """Return the training cells as numbers, as dates and as words, so that no cell decides the kind of another."""
        rows, name, training = self.rows, self.name, self.training
        numbers = dates = np.full(training.sum(), np.nan)
        if rows is None:
            return np.asarray(self.seen), dates, pl.repeat(None, len(dates), dtype=pl.String, eager=True)
        if self.may_be_values:
            parsed = rows.parse(name, "number")
            numbers = parsed.values[training]
            if parsed.stray.any() and not self.forced:
                dates = np.asarray(read_column(rows, name, "date")[0].values)[training]
        return numbers, dates, _words(rows, name).filter(training)


def read_column(rows: Rows, name: str, kind: str, fitted: Encoding | None = None) -> tuple[Column, NDArray[np.bool_]]:
    """Return the column as `kind`, and which of its cells could not be read so. `fitted` is its encoding, if any."""
    if kind == "category":
        return Column(name, kind, _words(rows, name)), np.zeros(len(rows), bool)
    parsed = rows.parse(name, kind)
    return _parsed_column(rows, name, kind, parsed, fitted), parsed.stray


def _parsed_column(rows: Rows, name: str, kind: str, parsed: Parsed, fitted: Encoding | None = None) -> Column:
    values = with_centuries(rows, name, parsed.values, fitted) if kind == "date" else parsed.values
    return Column(name, kind, values)


def _words(rows: Rows, name: str) -> pl.Series:
    return categories(rows.known(name), rows.reading.missing)


def column_under(encoding: Encoding, rows: Rows, used: NDArray[np.bool_]) -> Column:
    """Return the column as the kind that an encoding from elsewhere says."""
    name = encoding["name"]
    if unit := encoding.get("unit"):
        column = _in_unit(Amounts(rows, name), name, unit, used, encoding["words_are_missing"])
        if encoding.get("cycles") and not column.is_clock:
            rows.notes.append(f"{quoted(name)} holds durations, and the model takes them for times of day.")
        return column
    column, stray = read_column(rows, name, encoding["kind"], encoding)
    if (stray & used).any():
        if not encoding["words_are_missing"]:
            raise stray_error(rows, name, column.kind, stray & used)
        if column.kind == "number":
            Amounts(rows, name).warn_of_units(stray & used)
    return column


def _in_unit(amounts: Amounts, name: str, unit: str, used: NDArray[np.bool_], is_lenient: bool) -> Column:
    is_clock = unit == SECONDS and amounts.are_clock_times(used)
    return Column(name, "number", amounts.in_unit(unit, used, is_lenient), unit, is_clock)


def infer_quantity(rows: Rows, name: str, used: NDArray[np.bool_], is_forced: bool, fewest_rows: int) -> Column | None:
    """Return the column as numbers in a unit, if its `used` cells are that. --numeric makes it `is_forced`."""
    if (rows.is_nominal(name) and not is_forced) or not may_hold_amounts(rows, name, every_cell=is_forced):
        return None
    if not is_forced and (is_named_as_identifier(name) or CODE_NAME.fullmatch(_in_words(name))):
        return None
    amounts = Amounts(rows, name)
    try:
        unit = amounts.unit_in(used, is_forced, fewest_rows)
        if not unit:
            if is_forced:
                amounts.warn_of_units(used & rows.parse(name, "number").stray)
            return None
        column = _in_unit(amounts, name, unit, used, is_forced)
        # What stands before the unit may be no number after all, as in 1.2.3 kg.
        is_unread = np.isnan(np.asarray(column.values))[used & amounts.have_units]
        return None if is_unread.mean() > 1 - NEARLY_ALL and not is_forced else column
    except NotationError as doubt:
        if is_forced:
            raise
        rows.notes.append(f"{doubt} Until then, the column's unit is not read.")
        return None


def values_under(encoding: Encoding, rows: Rows, used: NDArray[np.bool_]) -> Floats | pl.Series:
    """Return that column's values in the used rows."""
    return only(column_under(encoding, rows, used).values, used)


def infer_column(rows: Rows, name: str, used: NDArray[np.bool_], earlier: Encoding | None) -> Column:
    """Return the column as what its `used` cells are. Where they leave a doubt, the encoding of --init decides."""
    if not rows.is_nominal(name) and any(parser.may_hold_values(name) for parser in rows.parsers):
        for kind in ("number", "date"):
            try:
                parsed = rows.parse(name, kind)
            except InputError:
                # Among titles, one such as 3% or 01/02/03 raises no doubt about how values are written.
                if looks_like_values(rows.text(name).drop_nulls().unique()).to_numpy().mean() < FEW_AMONG_TEXT:
                    break
                raise
            stray = parsed.stray & used
            if not stray.any():
                return _parsed_column(
                    rows, name, kind, parsed, earlier if earlier and earlier["kind"] == kind else None
                )
            if _meant_as_values(Parsed(parsed.values[used], stray[used]), rows.text(name).filter(stray)):
                if earlier:
                    return column_under(earlier, rows, used)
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

    @property
    def fitted(self) -> "Fitted":
        return {each["name"]: each for each in self.encodings} | self.dropped


# For each column by its name: its encoding, or why it is left out.
Fitted = Mapping[str, Encoding | str]


def kept_and_dropped(fitted: Fitted) -> tuple[list[Encoding], dict[str, str]]:
    """Return the encodings of the columns that are kept, and the reason for each that is not."""
    kept = [each for each in fitted.values() if not isinstance(each, str)]
    return kept, {name: reason for name, reason in fitted.items() if isinstance(reason, str)}


def features_of(columns: Iterable[Cells], used: NDArray[np.bool_], fit: Callable[[Cells], Encoding | str]) -> Features:
    """Return the features with the values of the used rows."""
    features = Features()
    for cells in columns:
        fitted, values = fit(cells), only(cells.column.values, used)
        if not isinstance(fitted, str):
            features.encodings.append(fitted)
            features.values.append(values)
            continue
        features.dropped[cells.name] = fitted
        if fitted == IDENTIFIER:
            features.identifiers.append(replace(cells.column, values=values))
    return features


def features_under(fitted: Fitted, rows: Rows, used: NDArray[np.bool_]) -> Features:
    """Return the features of a fit that comes from elsewhere."""
    encodings, dropped = kept_and_dropped(fitted)
    return Features(encodings, [values_under(each, rows, used) for each in encodings], dropped)


def only(values: Floats | pl.Series, rows: NDArray[np.bool_]) -> Floats | pl.Series:
    return values.filter(rows) if isinstance(values, pl.Series) else values[rows]


def unfit(column: Column, seen: Floats | pl.Series, counts: Mapping[str, int]) -> str:
    """Why the values that are `seen` are no feature, if so. `counts` has the rows of each, if they are text."""
    name = _in_words(column.name)
    if column.kind == "category":
        return _unfit_text(name, counts)
    is_plain_number = column.kind == "number" and not column.unit
    return IDENTIFIER if is_plain_number and _numbers_identify(name, np.asarray(seen)) else ""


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
