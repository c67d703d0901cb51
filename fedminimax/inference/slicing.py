"""The slice of each labelled row, named so that rows which lie apart get the same names."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import DATE
from fedminimax.data.tabular.encoding import Encoding, Scaling
from fedminimax.data.tabular.splits import NO_CLIENT
from fedminimax.data.tabular.times import Times
from fedminimax.data.tabular.words import categories
from fedminimax.inference.labelled import LabelledRows
from fedminimax.inference.subgroups import ranges_of
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks import periods

# The slice of the rows that have no value in a column.
BLANK = NO_CLIENT
# The units of periods: those of dates with the finest first, and that of times which are numbers.
AS_NUMBERS = "number"
UNITS = (*periods.UNITS, AS_NUMBERS)
MOST_PERIODS = periods.MOST_PERIODS
# The quartiles of a normal distribution, in deviations.
QUARTILES = np.array([-0.6745, 0, 0.6745])

Names = NDArray[np.str_]


class Slicer:
    """A row whose name is empty is in no slice."""

    def __init__(self, rows: LabelledRows, time_column: str) -> None:
        self._rows, self._time_column = rows, time_column
        self._is_labelled = rows.predictions.labelled
        self._count = int(self._is_labelled.sum())

    def column(self, name: str) -> str:
        """Return the rows' own name for a column, or nothing if they lack it."""
        return next((own for own in self._rows.cells.columns if name_key(own) == name_key(name)), "")

    def by_column(self, name: str, cuts: list[float]) -> Names:
        """Words are in lower case, so that the sites' spellings meet."""
        if not (column := self.column(name)):
            return np.full(self._count, BLANK)
        if cuts:
            return ranges_of(self._rows.numbers(column), cuts)[self._is_labelled]
        words = categories(self._rows.cells.get_column(column)).fill_null(BLANK)
        return np.asarray(words.to_numpy(), str)[self._is_labelled]

    def by_period(self, unit: str) -> Names:
        times = self._times
        if not times or (times.field == DATE) == (unit == AS_NUMBERS):
            return np.full(self._count, "")
        if unit == AS_NUMBERS:
            return np.char.mod("from %.12g", times.values)
        return times.values.astype(np.int64).astype("datetime64[s]").astype(f"datetime64[{unit}]").astype(str)

    @cached_property
    def _times(self) -> Times | None:
        column, table = self.column(self._time_column), self._rows.inputs.table
        return table.times(column, self._is_labelled, self._rows.question.columns) if column and table else None


def quartiles_in_training(model: SavedModel, name: str) -> list[float]:
    """Return round cuts near a numeric input's quartiles. The model's scaling gives them, so no row is asked."""
    column: Encoding = next((each for each in (model.encoding or {}).get("columns", ()) if each["name"] == name), {})
    scaling = Scaling.of(column)
    if column.get("kind") != "number" or "unit" in column or not scaling.level:
        return []
    levels = scaling.mean + scaling.scale * QUARTILES
    cuts = scaling.knee * np.sinh(levels) if scaling.knee else levels
    return sorted(set(cuts.round(-math.floor(math.log10(np.diff(cuts).min() / 2))).tolist()))
