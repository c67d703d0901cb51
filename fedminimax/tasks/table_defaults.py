"""The settings that follow from a table's size and columns. All ends of a study find the same from its schema."""

import math
from typing import Any

from fedminimax.config import Config
from fedminimax.data import Dataset

# The penalty weighs as much as the loss of so many rows does.
ROWS_IN_THE_PENALTY, HIGHEST_PENALTY = 30, 0.02
PATIENT_ROUNDS = 80


def for_table(config: Config, dataset: Dataset) -> dict[str, Any]:
    if config.model != "table-net":
        return {}
    from fedminimax.data.tabular.encoding import places_of_levels  # It imports polars.
    from fedminimax.models.tabular import knots_for

    numbers = places_of_levels((dataset.encoding or {}).get("columns", ()))
    knots = config.model_args.get("knots", knots_for(len(dataset.train), len(numbers)))
    arguments = {name: value for name, value in config.model_args.items() if name != "numbers"}
    return {"model_args": arguments | {"knots": knots} | ({"numbers": numbers} if knots and numbers else {})}


def against_overfitting(config: Config, rows: int, loss_to_gain: float, may_stop: bool) -> dict[str, Any]:
    """The fewer the rows, the nearer a penalty keeps the network to a linear model."""
    if not (config.model == "table-net" and config.recipe == "tuned" and config.dp == "none"):
        return {}
    found: dict[str, Any] = {"l2": min(HIGHEST_PENALTY, ROWS_IN_THE_PENALTY * loss_to_gain / rows)}
    found |= {"patience": math.ceil(PATIENT_ROUNDS / config.eval_every)} if may_stop else {}
    return {name: value for name, value in found.items() if name not in config.given}
