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
from fedminimax.statistics.profile import FAR, KNOWN, MISSING, OWN, REACH, Profile, Spread, Watched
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
    """Return how each column that has drifted has done so, and the columns that lack something to be compared with."""
    shares, by_name = training_shares(model.path), {each["name"]: each for each in (model.encoding or {})["columns"]}
    found = {}
    for column in profile.columns:
        counts, trained = spread.by_column[column.name], shares.get(column.name, {})
        changes = [*(_of_numbers if column.limit else _of_categories)(by_name[column.name], counts, trained, spread)]
        if "missing" in trained and _differs(counts[MISSING], spread.rows, trained["missing"], spread.noise):
            changes.append(
                f"{_percent(counts[MISSING], spread.rows)} of its cells are missing, against {trained['missing']:.0%}"
            )
        if changes:
            found[column.name] = "; ".join(changes)
    uncompared = [column.name for column in profile.columns if not (column.limit or column.name in shares)]
    return {"columns": found, "checked": len(profile.columns), "not_compared": uncompared}


def _of_numbers(column: Mapping[str, Any], counts: Floats, trained: Mapping[str, Any], spread: Spread) -> Iterator[str]:
    known = counts[KNOWN]
    if known > max(1, ERRORS * spread.noise):
        shift, error = counts[OWN] / known, math.hypot(math.sqrt(known), REACH * spread.noise) / known
        if abs(shift) >= max(LEAST_SHIFT, ERRORS * error):
            yield f"its mean is {abs(shift):.2f} deviations {'higher' if shift > 0 else 'lower'}"
    if _differs(counts[FAR], spread.rows, 0, spread.noise):
        yield f"{_percent(counts[FAR], spread.rows)} of its values lie {LIMIT:g} or more deviations out"
    absent = spread.rows - counts[:OWN].sum()
    if not (column["flag_missing"] or column.get("spikes")) and _differs(absent, spread.rows, 0, 2 * spread.noise):
        yield f"{_percent(absent, spread.rows)} of its cells are missing, which the model has no input for"


def _of_categories(
    column: Mapping[str, Any], counts: Floats, trained: Mapping[str, Any], spread: Spread
) -> Iterator[str]:
    known, unknown = counts[KNOWN], spread.rows - counts[:OWN].sum()
    if (
        _differs(unknown, spread.rows, trained.get("unknown", 0), 2 * spread.noise)
        and unknown > trained.get("unknown", 0) * spread.rows
    ):
        yield f"{_percent(unknown, spread.rows)} of its cells hold what the model has no input for"
    if "categories" not in trained or known <= max(1, ERRORS * spread.noise):
        return
    before = np.array(trained["categories"])
    gaps, errors = counts[OWN:] / known - before, _error(known, before, spread.noise)
    # The total variation distance, less what chance and the noise would give.
    if np.abs(gaps).sum() / 2 - errors.sum() / 2 >= LEAST_SHARE and (np.abs(gaps) >= ERRORS * errors).any():
        most = int(np.abs(gaps).argmax())
        name = quoted(column["values"][most])
        yield f"{name} is {_percent(counts[OWN + most], known)} of it, against {before[most]:.0%}"


def _differs(count: float, rows: float, before: float, noise: float) -> bool:
    return rows > 1 and bool(
        abs(count / rows - before) >= max(LEAST_SHARE, ERRORS * float(_error(rows, before, noise)))
    )


def _error(rows: float, share: Floats | float, noise: float) -> Floats:
    """Return the standard error of a share of so many rows. One that was 0 in training may have been one row's."""
    return np.asarray(np.sqrt(rows * share * (1 - share) + 1 + noise**2) / rows)


def _percent(count: float, rows: float) -> str:
    return f"{min(1, max(0, count / rows)):.0%}"
