"""The settings that follow from a table's size and columns. All ends of a study find the same from its schema."""

from typing import Any

from fedminimax.config import Config
from fedminimax.data import Dataset


def for_table(config: Config, dataset: Dataset) -> dict[str, Any]:
    if config.model != "table-net":
        return {}
    from fedminimax.data.tabular.encoding import places_of_levels  # It imports polars.
    from fedminimax.models.tabular import knots_for

    numbers = places_of_levels((dataset.encoding or {}).get("columns", ()))
    knots = config.model_args.get("knots", knots_for(len(dataset.train), len(numbers)))
    arguments = {name: value for name, value in config.model_args.items() if name != "numbers"}
    return {"model_args": arguments | {"knots": knots} | ({"numbers": numbers} if knots and numbers else {})}
