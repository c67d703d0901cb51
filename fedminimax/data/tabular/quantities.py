"""A column of amounts: whether it is one quantity, in which unit, and its values in that unit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.source import Flags
from fedminimax.data.tabular.amounts import (
    BARE,
    CLOCK,
    MINUTE,
    SHORT_DURATION,
    TIMES,
    WORD,
    Amount,
    Evidence,
    amount_of,
)
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.parsing import Floats, Parser
from fedminimax.data.tabular.units import (
    MONEY,
    SECONDS,
    SECONDS_OF_MINUTES,
    TIME,
    dimension_of,
    in_unit,
)
from fedminimax.data.tabular.words import NO_NUMBER, categories, tidied
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted, quoted

# Up to this many different numbers beside words, such as 1, 2 and 3+, lose nothing as categories.
FEW_NUMBERS = 10
# The share of a column's cells that makes it a quantity.
NEARLY_ALL = 0.9
# A quantity is written in a few units at most. The words of addresses and postcodes are many more.
MOST_UNITS = 5
SAMPLE_CELLS = 200
# It has a digit, and something that no plain number has.
MARKED_NUMBER = r"\d.*[^-+\d.,%eE]|[^-+\d.,%eE].*\d"
MISSING = "(missing)"
DOUBTFUL = "?"


def by_unit(by_form: Mapping[str, float]) -> dict[str, float]:
    """Return the rows of each unit, the commonest first. Beside hours, m stands for minutes."""
    times = (*TIMES, "m") if SHORT_DURATION in by_form else TIMES
    rows: dict[str, float] = {}
    for form in sorted(by_form):
        unit = SECONDS if form in times else form
        rows[unit] = rows.get(unit, 0) + by_form[form]
    return dict(sorted(rows.items(), key=lambda item: -item[1]))


def may_hold_amounts(rows: Rows, name: str, every_cell: bool) -> bool:
    """Spare most columns the work of reading each cell. Unless `every_cell` counts, a sample rules out codes too."""
    columns = [table.columns[name] for table in rows.tables]
    if any(cells.dtype == pl.Duration for cells in columns):
        return True
    if all(cells.dtype.is_numeric() for cells in columns):
        return False
    cells = rows.text(name)
    texts = cells.filter(cells.str.contains(MARKED_NUMBER)).unique(maintain_order=True)
    if every_cell or texts.is_empty():
        return not texts.is_empty()
    sample = tidied(texts.gather_every(len(texts) // SAMPLE_CELLS + 1))
    return any(each.evidence and each.form != BARE for each in map(amount_of, sample))


class Amounts:
    """Each cell of a column, read by itself."""

    def __init__(self, rows: Rows, name: str) -> None:
        self._rows, self._name = rows, name
        words = categories(rows.known(name), [*rows.reading.missing, *NO_NUMBER])
        cells = rows.text(name).set(words.is_null(), None)
        texts = cells.drop_nulls().unique(maintain_order=True)
        places = cells.replace_strict(texts, np.arange(len(texts)), default=len(texts), return_dtype=pl.Int64)
        different = [*map(amount_of, tidied(texts)), Amount(MISSING)]
        self._places = places.to_numpy()
        self.forms, self.evidence, self._numbers, self._factors, self._is_pair = (
            np.array(each, kind)[self._places]
            for each, kind in zip(zip(*different, strict=True), (object, int, object, float, bool), strict=True)
        )
        # What `may_hold_amounts` would pass over is no amount here either, or one cell could decide for the others.
        self.forms[self.have_units & ~self._match(MARKED_NUMBER)] = WORD
        is_typed = np.array([table.columns[name].dtype == pl.Duration for table in rows.tables])[rows.files]
        self.forms[is_typed & (self.forms == BARE)] = SHORT_DURATION

    def unit_in(self, used: Flags, is_forced: bool, fewest_rows: int) -> str:
        """Return the unit of the used cells, or nothing if they are no quantity. One in several units is refused."""
        is_marked = used & self.have_units & (is_forced | (self.evidence > Evidence.NONE))
        units = by_unit(Counter(self.forms[is_marked]))
        if not units:
            return ""
        unit, is_bare = next(iter(units)), used & (self.forms == BARE)
        # Zero needs no unit, and nor do the other amounts of a column that shows a currency.
        is_money = dimension_of(unit) == MONEY
        bare = 0 if is_money else int((is_bare & (self.values(is_bare) != 0)).sum())
        words = int((used & ~is_marked & ~is_bare & (self.forms != MISSING)).sum())
        total, are_many = is_marked.sum() + bare + words, self._different(is_marked) > FEW_NUMBERS

        if is_forced and bare > is_marked.sum():
            return ""
        if self._are_in_several_units(used, is_marked, total, is_forced):
            return ""
        if units[unit] < fewest_rows and is_bare.any():  # The model's unit would rest on those few rows.
            return ""
        is_strong = 2 * (self.evidence[is_marked] == Evidence.STRONG).sum() > is_marked.sum()
        is_whole = units[unit] == total and (is_strong or are_many)
        if not (is_forced or is_whole or (units[unit] >= NEARLY_ALL * total and are_many and not is_money)):
            return ""
        return SECONDS_OF_MINUTES if unit == SECONDS and self._has_pairs_without_hours(used) else unit

    @property
    def have_units(self) -> Flags:
        return ~self._have(BARE, WORD, MISSING)

    def are_clock_times(self, used: Flags) -> bool:
        return bool((self.forms[used & self._have(*TIMES)] == CLOCK).all())

    def values(self, wanted: Flags) -> Floats:
        """Return the wanted cells' values, each in its own unit, and NaN for the others."""
        if not wanted.any():
            return np.full(len(wanted), np.nan)
        rows, name, parts = self._rows, self._name, []
        has_number = wanted & np.not_equal(self._numbers, np.array(None))
        for file, table in enumerate(rows.tables):
            digits = pl.Series(np.where(has_number, self._numbers, None)[rows.files == file].tolist(), dtype=pl.String)
            # A parser of its own keeps these cells from deciding how the file's other columns are read.
            missing = [*rows.reading.missing, *rows.reading.missing_in.get(name, ())]
            parser = Parser(
                replace(table, columns=table.columns | {name: digits}), replace(rows.reading, missing=missing)
            )
            parts.append(parser.parse(name, "number").values)
            rows.notes += parser.warnings
        return np.where(has_number, np.concatenate(parts), np.where(wanted, 1, np.nan)) * self._factors

    def in_unit(self, unit: str, used: Flags, is_lenient: bool) -> Floats:
        """Return the values of a column that the model takes in this unit.

        Other units are refused, though if `is_lenient`, only where they are the majority. What else cannot be read is
        missing, and a warning says so.
        """
        dimension, is_bare = dimension_of(unit), self.forms == BARE
        is_own = self._have(*TIMES, "m") if dimension == TIME else self.forms == unit
        values = self.values(is_own | is_bare)
        lacks_unit = used & is_bare & (np.abs(values) > 0) & (dimension != MONEY)
        is_other = used & self.have_units & ~is_own
        is_unread = used & ~is_own & ~is_bare & (self.forms != MISSING)
        if dimension == TIME:
            if unit == SECONDS and self._has_pairs_without_hours(used):
                raise InputError(
                    f"{self._first(used & self._is_pair)} seems to be minutes and seconds, and the model takes such "
                    "a cell for hours and minutes. Write each with its hours, as in 0:59:30."
                )
            values[self.forms == "m"] *= MINUTE
            values[self._is_pair & (unit == SECONDS_OF_MINUTES)] /= MINUTE
            # A bare number may be of any unit of time.
            is_other, is_unread = is_other | lacks_unit, is_unread | lacks_unit
        elif lacks_unit.any():
            self._rows.notes.append(f"{self._first(lacks_unit)} has no unit, and is taken to be {in_unit(unit)}.")

        known = [form for form in set(self.forms[is_other]) if form in TIMES or dimension_of(form)]
        is_known = is_other & self._have(*known) & (self.evidence > Evidence.NONE)
        if is_other.sum() > (used & is_own).sum() or (is_known.any() and not is_lenient):
            wanted = "times, such as 2h 50m or 22:20" if dimension == TIME else f"numbers {in_unit(unit)}"
            raise InputError(
                f"{self._first(is_known if is_known.any() else is_other)} does not have the unit of the model, which "
                f"takes {wanted}. Convert such cells."
            )
        if dimension == MONEY and is_unread.any() and not is_lenient:
            raise InputError(f"{self._first(is_unread)} is no amount of money. Correct it, or name it in --missing.")
        if is_unread.any():
            self._rows.notes.append(f"{self._first(is_unread)} is no number {in_unit(unit)}, and counts as missing.")
        return np.where(is_unread, np.nan, values)

    def one_by_one(self, is_forced: bool) -> tuple[Floats, NDArray[np.object_]]:
        """Return the values of the cells that have a known unit, or any if `is_forced`, and those cells' forms.

        A form ends in DOUBTFUL where its cell may be a code.
        """
        known = [form for form in set(self.forms) if form in TIMES or dimension_of(form)]
        is_read = self.have_units if is_forced else self._have(*known) & (self.evidence > Evidence.NONE)
        forms = np.where(self.evidence == Evidence.STRONG, self.forms, self.forms + DOUBTFUL)
        return self.values(is_read), forms

    def warn_of_units(self, used: Flags) -> None:
        """For a column of plain numbers, in which words are missing."""
        if (is_lost := used & self.have_units & (self.evidence > Evidence.NONE)).any():
            self._rows.notes.append(
                f"{self._first(is_lost)} counts as missing, since the model takes this column without a unit."
            )

    def _have(self, *forms: str) -> Flags:
        return np.logical_or.reduce([np.zeros(len(self.forms), bool), *(self.forms == form for form in forms)])

    def _match(self, pattern: str) -> Flags:
        return self._rows.text(self._name).str.contains(pattern).fill_null(False).to_numpy()

    def _different(self, cells: Flags) -> int:
        return len(np.unique(self._places[cells]))

    def _are_in_several_units(self, used: Flags, is_marked: Flags, total: int, is_forced: bool) -> bool:
        """Return whether codes or a few categories have several endings. Amounts that do are refused."""
        # Alone, 300K may be a code. Beside 1.5M it is an amount.
        has_unit = is_marked | (used & self.have_units & self._match(r"^\d+\p{L}+$"))
        rows = by_unit(Counter(self.forms[has_unit]))
        usual, *others = list(rows)[:MOST_UNITS]
        # An unknown word in one odd cell may be a slip.
        others = [each for each in others if dimension_of(each) or self._different(has_unit & (self.forms == each)) > 1]
        if not others:
            return False
        # One text in the place of an amount, such as "on request", is no sign that the others are codes.
        is_word = used & (self.forms == WORD)
        total -= int(is_word.sum()) * (self._different(is_word) == 1)
        is_quantity = (
            sum(rows[unit] for unit in (usual, *others)) >= NEARLY_ALL * total
            and (self._different(has_unit) > FEW_NUMBERS or dimension_of(usual) == MONEY)
            and (is_marked & ~self._match(r"^\d+\p{L}$")).any()
        )
        if is_quantity or is_forced:
            raise self._mixed([usual, *others], has_unit, is_forced)
        return True

    def _has_pairs_without_hours(self, used: Flags) -> bool:
        """Among minutes and seconds, the cells that do name hours would otherwise be among the shortest."""
        pairs, triples = self._factors[used & self._is_pair], self._factors[used & self._match(r"^\d+:\d+:")]
        if not (len(pairs) and len(triples)):
            return False
        return bool(pairs.max() < MINUTE**3 and np.median(triples) < np.median(pairs) / 2)

    def _mixed(self, units: list[str], has_unit: Flags, is_forced: bool) -> InputError:
        column = as_typed(self._name)
        as_names = "" if is_forced else f" If the cells are names, give --categorical {column}."
        is_usual = self._have(*TIMES) if units[0] == SECONDS else self.forms == units[0]
        usual = "a time" if units[0] == SECONDS else in_unit(units[0])
        names = ", ".join("a time" if unit == SECONDS else quoted(unit) for unit in units)
        return InputError(
            f"{self._first(has_unit & ~is_usual)} is not {usual}, and the column mixes the units {names}. Convert it "
            f"to one of them, or give --drop-columns {column}.{as_names}"
        )

    def _first(self, cells: NDArray[np.bool_]) -> str:
        others = f" (one of {counted(int(cells.sum()), 'such cell')})" if cells.sum() > 1 else ""
        return self._rows.cell(int(cells.argmax()), self._name) + others
