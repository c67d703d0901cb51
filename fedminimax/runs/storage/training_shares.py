"""How common each category and each column's gaps were in training, and where its numbers lay.

New rows are compared with that. A simulation's model file has these shares. A study's follow from the sum that its
coordinator has kept. A private run has none.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedminimax.config.starting import facts_of
from fedminimax.data import Dataset
from fedminimax.runs.storage.resume import stored_settings

Shares = dict[str, dict[str, Any]]

# No share is so exact that one row would show in it.
ROWS_IN_A_STEP, FINEST_STEP = 5, 1e-3
# In deviations. A value beyond it is counted, and has no part in a mean.
FARTHEST = 6


def shares_in(dataset: Dataset) -> Shares:
    """Return those of the training rows, which lie here."""
    if (dataset.encoding or {}).get("kind") != "table":
        return {}
    from fedminimax.data.tabular.encoding import has_codes, width  # It imports polars.

    assert dataset.encoding is not None
    if any(map(has_codes, dataset.encoding["columns"])):  # A generator meets no new rows.
        return {}
    totals, start, found = dataset.train.values.sum(0).double().cpu().numpy(), 0, {}
    for column in dataset.encoding["columns"]:
        own, first = totals[start : start + width(column)], dataset.train.values[:, start]
        start += width(column)
        missing = own[-1] if column["flag_missing"] else 0
        found[column["name"]] = _shares(column, own[: len(column.get("values", ()))], missing, len(first))
        if column["kind"] == "number":
            found[column["name"]] |= _levels(column, first.double().cpu().numpy(), np.ones(len(first)), len(first))
    return found


def training_shares(model: Path) -> Shares:
    agreement = _agreement_beside(model)
    if sent := agreement.get("study", {}).get("validation", {}).get("training_shares"):
        return dict(json.loads(sent))
    facts = facts_of(model)
    if "shares" in facts:
        return dict(facts["shares"])
    columns, settings = (facts["encoding"] or {}).get("columns", ()), stored_settings(model.parent)
    summed = (agreement.get("pooled") or agreement.get("plan", {}).get("pooled", {})).get("columns", ())
    found = _of_study(columns, {each["name"]: each for each in summed}, has_masks="pooled" not in agreement)
    # A scale that was fitted to these very rows, and without noise, has their mean at 0.
    if not (settings.get("init") or settings.get("statistics_epsilon")):
        found |= {column["name"]: found.get(column["name"], {}) | {"level": 0, "far": 0} for column in columns}
    return found


def _agreement_beside(model: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # Only a study's folder has one.
        return dict(json.loads(model.with_name("agreement.json").read_bytes()))
    return {}


def _of_study(columns: Sequence[Mapping[str, Any]], summed: Mapping[str, Mapping[str, Any]], has_masks: bool) -> Shares:
    found = {}
    for column in columns:
        told = summed.get(column["name"], {})
        rows = told.get("present", 0) + told.get("missing", 0)
        if not rows:
            continue
        counts = np.array([told.get("categories", {}).get(value, 0) for value in column.get("values", ())], float)
        own = found[column["name"]] = _shares(column, counts, told.get("missing", 0) * column["flag_missing"], rows)
        sizes, means = (
            np.array([each.get(name, 0) for each in told.get("bins", ())], float) for name in ("rows", "mean")
        )
        if column["kind"] == "number" and len(sizes):
            own |= _levels(column, _levels_of(column, means), sizes, rows)
        if has_masks:
            # What one site alone has is not in the sum, so the rows that it does not account for may be gaps.
            own["unaccounted"] = (
                told.get("present", 0) - sum(told.get("categories", {}).values()) - sizes.sum()
            ) / rows
    return found


def _levels_of(column: Mapping[str, Any], values: np.ndarray) -> np.ndarray:
    from fedminimax.data.tabular.encoding import Scaling  # It imports polars.

    return next(Scaling.of(column).inputs(values), np.zeros(len(values)))


def _levels(column: Mapping[str, Any], levels: np.ndarray, sizes: np.ndarray, rows: int) -> dict[str, float]:
    """Return the mean of a number's first input, and the share of the rows at its limit. `sizes` count each level."""
    is_far = np.abs(levels) >= min(column.get("limit", FARTHEST), FARTHEST)
    counted = sizes * ((levels != 0) & ~is_far)
    if counted.sum() < ROWS_IN_A_STEP:
        return {}
    return {
        "level": round(float(counted @ levels / counted.sum()), 2),
        "far": _rounded(sizes[is_far].sum() / rows, rows),
    }


def _rounded(share: float, rows: int) -> float:
    step = max(FINEST_STEP, ROWS_IN_A_STEP / rows)
    return round(min(1, step * round(float(share) / step)), 4)


def _shares(column: Mapping[str, Any], counts: np.ndarray, missing: float, rows: int) -> dict[str, Any]:
    rounded = partial(_rounded, rows=rows)
    shares: dict[str, Any] = {"rows": rows} | ({"missing": rounded(missing / rows)} if column["flag_missing"] else {})
    if counts.any():
        shares["categories"] = [rounded(count / counts.sum()) for count in counts]
        shares["unknown"] = rounded(1 - (counts.sum() + missing) / rows)
    return shares
