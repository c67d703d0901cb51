"""A column as noisy counts, from which a private run fits its encoding.

Every cell falls into one slot of a grid that no data moves, so not even the column's kind is taken from the exact
rows. A slot for a range also sums where in it the values lie, which gives their mean and deviation. Words are counted
one by one too, and only common ones are told. A cell such as 12 kg counts in three places, in each with less weight:
as a number, as a word, and under its unit, which is told only as a common word is.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.specs import SummarySpec
from fedminimax.data.summaries.columns import BRIEF
from fedminimax.data.summaries.histogram import Bin, Histogram
from fedminimax.data.tabular.amounts import CLOCK
from fedminimax.data.tabular.codes.fitting import Counts
from fedminimax.data.tabular.codes.notation import BLANK
from fedminimax.data.tabular.encoding import DAY, YEAR, Encoding
from fedminimax.data.tabular.features import IDENTIFIER, is_named_as_identifier
from fedminimax.data.tabular.limits import MOST_CATEGORIES
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.quantities import DOUBTFUL, NEARLY_ALL, by_unit
from fedminimax.data.tabular.robust import BLIND, fit_clock, fit_date, fit_number
from fedminimax.data.tabular.units import MONEY, are_of_one_quantity, dimension_of
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.utils.text import shown, some

# Values that often stand for a flag or for no value. Each has a slot of its own.
POINTS = np.array([-9999, -999, -99, -9, -1, 0, 1, 999, 9999, 99_999, 999_999], float)
_POWERS = np.exp2(np.arange(-64, 65, dtype=float))
NUMBER_EDGES: Floats = np.concatenate([-_POWERS[::-1], _POWERS])
DATE_EDGES: Floats = (np.arange(1850, 2130, 8, dtype=float) - 1970) * YEAR
_SIZES = [1, 1, len(POINTS), len(NUMBER_EDGES) - 1, len(DATE_EDGES) - 1, len(DATE_EDGES) - 1]
_ENDS = np.cumsum(_SIZES).tolist()
# Dates at midnight, and those with a time of day, are counted apart.
MISSING, WORDS, AT_POINTS, NUMBERS, DAYS, TIMES = (slice(e - n, e) for e, n in zip(_ENDS, _SIZES, strict=True))
# For each slot: its rows, and the sums of u and of 2u² − 1 over √2, where u runs from −1 to 1 across its range.
SHAPE = (3, _ENDS[-1])
# A cell's part in all these sums has at most this squared length, and so has a word's in its slot and its own count.
SQUARED_LENGTH = 2
# An amount's part is a number's and two counts, which this weight brings back to that length.
AMOUNT_WEIGHT = math.sqrt(SQUARED_LENGTH / (SQUARED_LENGTH + 2))
# Among the words, this comes before the form of an amount. No word has it.
FORM = "\t"
# In deviations of the noise: a slot that surely holds rows, and one that likely does, next to such a slot.
SURE, LIKELY = 5, 2
MOST_GRADES = 16
# If a range has under this share of its rows left beside its repeated values, that is taken for noise.
FAINT_REST = 0.1
HIDDEN = "no value shows above the privacy noise"


@dataclass(frozen=True)
class Tally:
    sums: Floats
    words: dict[str, float]
    # Of the noise on each sum.
    deviation: float

    @classmethod
    def of(
        cls,
        name: str,
        numbers: Floats,
        dates: Floats,
        words: pl.Series,
        weights: Floats,
        mechanism: Mechanism,
        amounts: tuple[Floats, NDArray[np.object_]] | None = None,
    ) -> Self:
        """A cell is the first of these that it can be: an amount, a number, a date, a word, or missing.

        `amounts` are the cells' values and forms, if units are read.
        """
        most_values = round(1 / weights.min()) * (2 if amounts else 1)
        amount_values, forms = amounts or (np.full(len(words), np.nan), np.full(len(words), "", object))
        is_amount = ~np.isnan(amount_values)
        numbers = np.where(is_amount, amount_values, numbers)
        weights = np.where(is_amount, AMOUNT_WEIGHT, 1) * weights
        slots, places = np.where(words.is_null().to_numpy(), MISSING.start, WORDS.start), np.zeros(len(words))
        is_timed = np.fmod(dates, DAY) != 0
        for values, edges, first in (
            (dates, DATE_EDGES, np.where(is_timed, TIMES.start, DAYS.start)),
            (numbers, NUMBER_EDGES, np.full(len(words), NUMBERS.start)),
        ):
            rows = ~np.isnan(values)
            own, places[rows] = _located(values[rows], edges)
            slots[rows] = first[rows] + own
        at_point = np.isin(numbers, POINTS)
        slots[at_point] = AT_POINTS.start + POINTS.searchsorted(numbers[at_point])
        in_range = weights * (slots >= NUMBERS.start) / math.sqrt(2)
        parts = (weights, in_range * places, in_range * (2 * places**2 - 1))
        exact = np.stack([np.bincount(slots, part, SHAPE[1]) for part in parts], dtype=float)
        counts = pl.DataFrame({"word": words, "weight": weights}).filter((slots == WORDS.start) | is_amount)
        of_forms = pl.DataFrame([(FORM + forms[is_amount]).tolist(), weights[is_amount]], counts.schema, orient="col")
        counts = pl.concat([counts, of_forms]).group_by("word").agg(pl.col("weight").sum().round(6))
        mechanism = mechanism.part(1 / SQUARED_LENGTH)
        common = mechanism.common(name, dict(counts.iter_rows()), most_values)
        return cls(mechanism.noisy(name, exact), common, mechanism.deviation)

    @classmethod
    def of_words(cls, name: str, words: pl.Series, weights: Floats, mechanism: Mechanism) -> Self:
        """Return only the noisy counts of the common words, for cells of which no more is needed."""
        counts = pl.DataFrame({"word": words, "weight": weights}).drop_nulls()
        counts = counts.group_by("word").agg(pl.col("weight").sum().round(6))
        common = mechanism.common(name, dict(counts.iter_rows()), round(1 / weights.min()))
        return cls(np.zeros(SHAPE), common, mechanism.deviation)

    @classmethod
    def added(cls, tallies: Sequence[Self]) -> Self:
        words = sum((Counter(each.words) for each in tallies), Counter[str]())
        deviation = math.hypot(*(each.deviation for each in tallies))
        return cls(np.sum([each.sums for each in tallies], axis=0), dict(words), deviation)

    def can_be(self, most_rows: int) -> bool:
        """Whether so many rows, and noise, can give this tally."""
        numbers = np.abs([*self.sums.flat, *self.words.values(), self.deviation])
        return bool(self.deviation > 0 and (numbers < 2 * most_rows).all())

    def encoding(self, name: str, forced: str, spec: SummarySpec) -> Encoding | str:
        """Return the column's encoding, or why it is left out. `forced` is its kind, if a flag has set that."""
        numbers, (dates, has_times), words = self.numbers(), self.dates(), self.rows_in(WORDS)
        has_missing = bool(self.rows_in(MISSING, LIKELY))
        kind, histogram = ("date", dates) if dates.rows.sum() > numbers.rows.sum() else ("number", numbers)
        named = {word: rows for word, rows in self.words.items() if not word.startswith(FORM)}
        units = self._units(sum(named.values()), bool(forced))
        if len(units) > 1:
            return f"in several units: {some(map(shown, units))}"
        amounts = sum(self._forms().values()) / AMOUNT_WEIGHT
        if forced == "category" or (words + amounts > histogram.rows.sum() and not (forced or units)):
            commonest = sorted(named, key=lambda word: -named[word])[:MOST_CATEGORIES]
            values = sorted({*commonest, *(() if amounts else _grades(numbers))})
            return (
                {"name": name, "kind": "category", "flag_missing": has_missing, "values": values} if values else HIDDEN
            )
        if is_named_as_identifier(name) and not forced:
            return IDENTIFIER
        column = {"name": name, "kind": kind, "flag_missing": has_missing or bool(words)}
        column |= {"words_are_missing": True}  # The noise may hide them.
        column |= {"kind": "number", "unit": units[0]} if units else {}
        if spec.scaling != "robust":
            mean, deviation = histogram.moments() if len(histogram) else (0.0, 0.0)
            return column | {"mean": mean, "scale": deviation or 1.0}
        if column["kind"] == "date":
            fitted = fit_date(name, histogram, has_times, spec.date_levels)
        elif histogram.variety.sum() <= 1:  # The noise may hide all values but one, so no column counts as constant.
            fitted = BLIND
        else:
            fitted = fit_clock(name, histogram) if set(self._forms()) == {CLOCK} else fit_number(histogram)
        return column | fitted.stored() if fitted.width else BRIEF

    def to_generate(self, spellings: Mapping[str, float], forms: Mapping[str, float], forced: str) -> Counts | str:
        """Return what a generator goes by, or why there is nothing. `spellings` and `forms` are the common ones."""
        numbers, (dates, _), words = self.numbers(), self.dates(), self.rows_in(WORDS)
        kind, histogram = ("date", dates) if dates.rows.sum() > numbers.rows.sum() else ("number", numbers)
        units = self._units(sum(spellings.values()), bool(forced))
        if len(units) > 1:
            return f"in several units: {some(map(shown, units))}"
        # A gap that is written in a common way is surely there, and any other only if it shows above the noise.
        blanks = sum(rows for form, rows in forms.items() if form.startswith(BLANK))
        missing = self.rows_in(MISSING, LIKELY if blanks else SURE)
        amounts = sum(self._forms().values()) / AMOUNT_WEIGHT
        if forced == "category" or (words + amounts > histogram.rows.sum() and not (forced or units)):
            rows = missing + max(words + amounts + histogram.rows.sum(), sum(spellings.values()))
            return Counts("category", "", rows, missing, histogram, spellings, forms) if spellings else HIDDEN
        if not len(histogram):
            return HIDDEN
        rows = histogram.rows.sum() / (AMOUNT_WEIGHT if units else 1) + missing + words
        if kind == "number" and not units:
            histogram = _with_repeats(histogram, spellings)
        return Counts(kind, units[0] if units else "", rows, missing + words, histogram, {}, forms)

    def _forms(self) -> dict[str, float]:
        """Return the weighted rows of each form of amount that is common enough to be told."""
        forms: dict[str, float] = {}
        for word, rows in sorted(self.words.items()):
            if word.startswith(FORM):
                form = word.removeprefix(FORM).removesuffix(DOUBTFUL)
                forms[form] = forms.get(form, 0) + rows
        return forms

    def _units(self, named: float, is_forced: bool) -> list[str]:
        """Return the column's units, or none if it is no quantity. `named` are the rows of its common words."""
        units = by_unit(self._forms())
        rows, words = sum(units.values()), AMOUNT_WEIGHT * self.rows_in(WORDS)
        is_money = set(map(dimension_of, units)) == {MONEY}
        if not units or (2 * rows < self._ranges(NUMBERS, NUMBER_EDGES).rows.sum() and not is_money):
            return []
        if is_forced or (is_money and rows > words):
            return list(units)
        doubtful = sum(count for word, count in self.words.items() if word.startswith(FORM) and word.endswith(DOUBTFUL))
        # A few common values, such as 4G and 5G or 512 GB and 1 TB, lose nothing as categories.
        are_categories = (len(units) > 1 or 2 * doubtful > rows) and 2 * named > rows
        is_quantity = rows >= NEARLY_ALL * (rows + words) and are_of_one_quantity(units)
        return list(units) if is_quantity and not are_categories else []

    def rows_in(self, slot: slice, least: float = SURE) -> float:
        """0 where it may all be noise."""
        rows = float(self.sums[0, slot].sum())
        return rows if rows > least * self.deviation else 0

    def numbers(self) -> Histogram:
        rows = self.sums[0, AT_POINTS]
        points = Histogram(rows, POINTS, np.zeros(len(POINTS)))[rows > SURE * self.deviation]
        return points.beside(self._ranges(NUMBERS, NUMBER_EDGES))

    def dates(self) -> tuple[Histogram, bool]:
        """Also whether most have a time of day."""
        days, times = self._ranges(DAYS, DATE_EDGES), self._ranges(TIMES, DATE_EDGES)
        return days.beside(times), bool(times.rows.sum() > days.rows.sum())

    def _ranges(self, slots: slice, edges: Floats) -> Histogram:
        rows, *sums = self.sums[:, slots]
        runs = (rows <= LIKELY * self.deviation).cumsum()
        held = (rows > LIKELY * self.deviation) & np.isin(runs, runs[rows > SURE * self.deviation])
        rows = rows[held]
        first, second = (math.sqrt(2) * each[held] / rows for each in sums)
        means = first.clip(-1, 1)
        # A spread that the noise could hide is taken to be there, since too small a scale would clip most values.
        variances = ((second + 1) / 2 - means**2).clip(2 * self.deviation / rows, 1)
        middles, halves = ((edges[1:] + edges[:-1]) / 2)[held], (np.diff(edges) / 2)[held]
        return Histogram(rows, middles + halves * means, halves * np.sqrt(variances))


def _located(values: Floats, edges: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each value's range, and its place there from −1 to 1."""
    ranges = (edges.searchsorted(values, "right") - 1).clip(0, len(edges) - 2)
    return ranges, (2 * (values - edges[ranges]) / np.diff(edges)[ranges] - 1).clip(-1, 1)


def _with_repeats(histogram: Histogram, spellings: Mapping[str, float]) -> Histogram:
    """Take the whole numbers among the common spellings out of their ranges, and give each a bin of its own."""
    rows, repeats = histogram.rows.copy(), list[Bin]()
    cells = np.where(histogram.repeated, -1, NUMBER_EDGES.searchsorted(histogram.means, "right"))
    for spelling, count in sorted(spellings.items()):
        if re.fullmatch(r"-?\d{1,15}", spelling) and float(spelling) not in histogram.means[histogram.repeated]:
            repeats.append(Bin(math.ceil(count), float(spelling), 0.0))
            rows[cells == NUMBER_EDGES.searchsorted(float(spelling), "right")] -= count
    rest = replace(histogram, rows=rows)[rows > FAINT_REST * histogram.rows]
    return rest.beside(Histogram.added(repeats))


def _grades(numbers: Histogram) -> Iterator[str]:
    """Yield the small whole numbers that may stand among a column's words, as in 1, 2 and 3+."""
    for mean, is_point in zip(numbers.means.tolist(), numbers.repeated, strict=True):
        if is_point:
            yield f"{mean:.0f}"
        elif 2 <= mean < MOST_GRADES:
            lowest = 2 ** int(math.log2(mean))
            yield from map(str, range(lowest, 2 * lowest))
