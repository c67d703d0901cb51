"""How common each category and each column's gaps were in training. New rows are compared with that.

A simulation's model file has these shares. A study's follow from the sum that its coordinator has kept. A private run
has none.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedminimax.config.starting import facts_of
from fedminimax.data import Dataset

Shares = dict[str, dict[str, Any]]

# No share is so exact that one row would show in it.
ROWS_IN_A_STEP, FINEST_STEP = 5, 1e-3


def shares_in(dataset: Dataset) -> Shares:
    """Return those of the training rows, which lie here."""
    if (dataset.encoding or {}).get("kind") != "table":
        return {}
    from fedminimax.data.tabular.encoding import width  # It imports polars.

    assert dataset.encoding is not None
    totals, start, found = dataset.train.values.sum(0).double().cpu().numpy(), 0, {}
    for column in dataset.encoding["columns"]:
        own, start = totals[start : start + width(column)], start + width(column)
        missing = own[-1] if column["flag_missing"] else 0
        found[column["name"]] = _shares(column, own[: len(column.get("values", ()))], missing, len(dataset.train))
    return found


def training_shares(model: Path) -> Shares:
    facts = facts_of(model)
    if "shares" in facts:
        return dict(facts["shares"])
    with suppress(OSError, ValueError):  # Only a study's folder has an agreement.
        agreement = json.loads(model.with_name("agreement.json").read_bytes())
        if sent := agreement["study"].get("validation", {}).get("training_shares"):
            return dict(json.loads(sent))
        summed = (agreement.get("pooled") or agreement.get("plan", {}).get("pooled", {})).get("columns", ())
        columns = (facts["encoding"] or {}).get("columns", ())
        return _of_study(columns, {each["name"]: each for each in summed}, has_masks="pooled" not in agreement)
    return {}


def _of_study(columns: Sequence[Mapping[str, Any]], summed: Mapping[str, Mapping[str, Any]], has_masks: bool) -> Shares:
    found = {}
    for column in columns:
        told = summed.get(column["name"], {})
        counts = np.array([told.get("categories", {}).get(value, 0) for value in column.get("values", ())], float)
        if rows := told.get("present", 0) + told.get("missing", 0):
            found[column["name"]] = _shares(column, counts, told.get("missing", 0) * column["flag_missing"], rows)
            if has_masks:
                # What one site alone has is not in the sum, so the rows that it does not account for may be gaps.
                named = sum(told.get("categories", {}).values()) + sum(each["rows"] for each in told.get("bins", ()))
                found[column["name"]]["unaccounted"] = (told.get("present", 0) - named) / rows
    return found


def _shares(column: Mapping[str, Any], counts: np.ndarray, missing: float, rows: int) -> dict[str, Any]:
    step = max(FINEST_STEP, ROWS_IN_A_STEP / rows)

    def rounded(share: float) -> float:
        return round(min(1, step * round(float(share) / step)), 4)

    shares: dict[str, Any] = {"rows": rows} | ({"missing": rounded(missing / rows)} if column["flag_missing"] else {})
    if counts.any():
        shares["categories"] = [rounded(count / counts.sum()) for count in counts]
        shares["unknown"] = rounded(1 - (counts.sum() + missing) / rows)
    return shares
