"""Which of a table's columns have moved since a model was trained on it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedminimax.data.tabular.encoding import Scaling
from fedminimax.data.tabular.robust import LIMIT
from fedminimax.inference.explaining import inputs_by_column
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.runs.storage.training_shares import training_shares
from fedminimax.statistics.profile import FAR, KNOWN, MISSING, OWN, Profile, Spread, Watched
from fedminimax.statistics.statistic import Floats
from fedminimax.utils.text import quoted

# A change counts if it is this large, in the training rows' deviations or as a share of the rows, and so many standard
# errors.
LEAST_SHIFT, LEAST_SHARE, ERRORS = 0.25, 0.1, 4


def profile_of(model: SavedModel) -> Profile | None:
    """Dates are left out, since new rows are always later."""
    places, watched = inputs_by_column(model), []
    for column in (model.encoding or {}).get("columns", ()):
        name, scaling = column["name"], Scaling.of(column)
        if column["kind"] == "category" or (column["kind"] == "number" and scaling.level):
            limit = 0 if column["kind"] == "category" else min(scaling.limit, LIMIT)
            watched.append(Watched(name, places[name], limit, column["flag_missing"]))
    return Profile(watched) if watched else None


def drift_of(model: SavedModel, profile: Profile, spread: Spread) -> dict[str, Any]:
    """Return how each column that has drifted has done so, and the columns that lack something to be compared with.

    Cells for which the model has no input are drift only if it is known that the training rows had fewer.
    """
    shares, found, without_input = training_shares(model.path), {}, {}
    for column in (model.encoding or {})["columns"]:
        name = column["name"]
        if name in spread.by_column:
            comparison = Comparison(column, shares.get(name, {}), spread)
            changes, lost = list(comparison.changes()), comparison.without_input()
            if lost and comparison.knows_all_cells:
                changes.append(lost)
            elif lost:
                without_input[name] = lost
            if changes:
                found[name] = "; ".join(changes)
    uncompared = [
        each.name
        for each in profile.columns
        if ("level" if each.limit else "categories") not in shares.get(each.name, {})
    ]
    return {
        "columns": found,
        "without_input": without_input,
        "checked": len(profile.columns),
        "not_compared": uncompared,
        "dates": [column["name"] for column in (model.encoding or {})["columns"] if column["kind"] == "date"],
    }


class Comparison:
    """One column of some new rows, beside its shares in training."""

    def __init__(self, column: Mapping[str, Any], trained: Mapping[str, Any], spread: Spread) -> None:
        self._column, self._trained, self._counts = column, trained, spread.by_column[column["name"]]
        self._rows, self._noise, self._known = spread.rows, spread.noise, self._counts[KNOWN]
        # The training rows were a sample too.
        self._widening = 1 + spread.rows / trained.get("rows", math.inf)

    @property
    def knows_all_cells(self) -> bool:
        return "rows" in self._trained and "unaccounted" not in self._trained

    def without_input(self) -> str:
        """Say how many cells count as nothing, if they are clearly more than are known to have in training."""
        # A long tail is longer in new rows than in those from which the categories were chosen.
        before = self._trained.get("unknown", 0) if self.knows_all_cells else 0
        is_more = (
            self._rows > 1 and self._uncounted > 2 * before * self._rows and self._differs(self._uncounted, before)
        )
        if not is_more or self._column.get("spikes"):
            return ""
        what = "hold what" if self._column["kind"] == "category" else "are missing, which"
        return f"{self._percent(self._uncounted)} of its cells {what} the model has no input for"

    def changes(self) -> Iterator[str]:
        if self._rows <= 1:
            return
        yield from self._of_categories() if self._column["kind"] == "category" else self._of_numbers()
        if "missing" in self._trained:
            least, missing = self._trained["missing"], self._counts[MISSING]
            most = least + self._trained.get("unaccounted", 0)
            nearest = min(max(missing / self._rows, least), most)
            if self._differs(missing, nearest):
                before = f"{least:.0%}" if most - least < 0.01 else f"{least:.0%} to {most:.0%}"
                yield f"{self._percent(missing)} of its cells are missing, against {before}"

    def _of_numbers(self) -> Iterator[str]:
        if "level" not in self._trained:
            return
        if self._has_values:
            shift = self._counts[OWN] / self._known - self._trained["level"]
            error = math.hypot(math.sqrt(self._widening * self._known), LIMIT * self._noise) / self._known
            if abs(shift) >= max(LEAST_SHIFT, ERRORS * error):
                scale = ", on a log scale" if self._column.get("knee") else ""
                yield f"its mean is {abs(shift):.2f} deviations {'higher' if shift > 0 else 'lower'}{scale}"
        if self._differs(self._counts[FAR], self._trained["far"]):
            yield f"{self._percent(self._counts[FAR])} of its values lie {LIMIT:g} or more deviations out"

    def _of_categories(self) -> Iterator[str]:
        if "categories" not in self._trained or not self._has_values:
            return
        before, now = np.array(self._trained["categories"]), self._counts[OWN:] / self._known
        gaps, errors = np.abs(now - before), self._error(self._known, before)
        # The total variation distance, less what chance and the noise would give.
        if (gaps.sum() - errors.sum()) / 2 >= LEAST_SHARE and (gaps >= ERRORS * errors).any():
            most = int(gaps.argmax())
            name = quoted(self._column["values"][most])
            yield f"{name} is {now[most].clip(0, 1):.0%} of it, against {before[most]:.0%}"

    @property
    def _has_values(self) -> bool:
        return bool(self._known > max(1, ERRORS * self._noise))

    @property
    def _uncounted(self) -> float:
        return float(self._rows - self._counts[:OWN].sum())

    def _differs(self, count: float, before: float) -> bool:
        return bool(
            abs(count / self._rows - before) >= max(LEAST_SHARE, ERRORS * float(self._error(self._rows, before)))
        )

    def _error(self, rows: float, share: Floats | float) -> Floats:
        """Return the standard error of a share of so many rows. A count that is found by subtraction has most noise."""
        return np.asarray(
            np.sqrt(self._widening * (rows * share * (1 - share) + 1) + (OWN + 1) * self._noise**2) / rows
        )

    def _percent(self, count: float) -> str:
        return f"{min(1, max(0, count / self._rows)):.0%}"
