"""The settings that follow from a table's size and columns. All ends of a study find the same from its schema."""

import math
from typing import Any

from fedminimax.config import Config
from fedminimax.config.catalog import TABLE_MODELS
from fedminimax.data import Dataset
from fedminimax.models.ensemble import weights_in_a_fold
from fedminimax.models.tabular import MOST_KNOTS, knots_for

# An ensemble's blend can turn down the members that overfit, so it has more knots than a single network.
ROWS_FOR_A_KNOT = {"table-net": 500, "table-ensemble": 100}
# With fewer rows, or fewer outside the commonest class, a tenth of them is too little to validate by.
MANY_ROWS, MANY_RARER_ROWS = 6000, 300
# The folds and the widths that an ensemble may have, from the dearest on.
OF_FEW_ROWS = ((5, 64), (5, 48), (5, 32), (3, 32), (3, 16), (3, 8))
OF_MANY_ROWS = ((1, 128), (1, 96), (1, 64), (1, 48), (1, 32), (1, 16))
# A round's work grows with the weights. It grows with the rows too, and has doubled at so many.
MOST_WEIGHTS, ROWS_THAT_DOUBLE_THE_WORK = 80_000, 30_000
# A hidden layer has a unit for so many rows, but no fewer than this.
ROWS_FOR_A_UNIT, NARROWEST = 10, 8
# A piece of a number's curve needs so many rows, and so many outside the commonest class.
ROWS_FOR_A_PIECE, RARER_ROWS_FOR_A_PIECE = 100, 25
MOST_PIECES, MOST_WEIGHTS_IN_CURVES = 256, 10_000


def for_table(config: Config, dataset: Dataset) -> dict[str, Any]:
    if config.model not in TABLE_MODELS:
        return {}
    from fedminimax.data.tabular.encoding import places_of_levels  # It imports polars.

    numbers = places_of_levels((dataset.encoding or {}).get("columns", ()))
    usual_knots = knots_for(len(dataset.train) // ROWS_FOR_A_KNOT[str(config.model)], len(numbers))
    knots = config.model_args.get("knots", usual_knots)
    arguments = {name: value for name, value in config.model_args.items() if name != "numbers"}
    if config.model == "table-ensemble":
        arguments = _size_of_ensemble(dataset, usual_knots * len(numbers)) | arguments
        arguments.setdefault("pieces", _pieces(dataset, len(numbers)) if arguments["folds"] == 1 else 0)
    takes_numbers = numbers and (knots or arguments.get("pieces"))
    return {"model_args": arguments | {"knots": knots} | ({"numbers": numbers} if takes_numbers else {})}


def _pieces(dataset: Dataset, numbers: int) -> int:
    """Return 0 unless the curves would be finer than any knots."""
    affordable = MOST_WEIGHTS_IN_CURVES // max(1, numbers * _outputs(dataset))
    learnable = min(len(dataset.train) // ROWS_FOR_A_PIECE, _rarer_rows(dataset) // RARER_ROWS_FOR_A_PIECE)
    pieces = min(MOST_PIECES, learnable, affordable) // 2 * 2
    return pieces if numbers and pieces > MOST_KNOTS else 0


def _rarer_rows(dataset: Dataset) -> int:
    return len(dataset.train) - (0 if dataset.has_targets else max(dataset.class_sizes()))


def _outputs(dataset: Dataset) -> int:
    return len(dataset.multilabel or dataset.classes)


def _size_of_ensemble(dataset: Dataset, embedded: int) -> dict[str, int]:
    """Return the largest that a round can afford, or else the smallest."""
    rows, inputs = len(dataset.train), math.prod(dataset.train.shape)
    choices = OF_FEW_ROWS if rows < MANY_ROWS or _rarer_rows(dataset) < MANY_RARER_ROWS else OF_MANY_ROWS
    outputs, most = _outputs(dataset), MOST_WEIGHTS / (1 + rows / ROWS_THAT_DOUBLE_THE_WORK)
    for folds, widest in choices:
        hidden = min(widest, max(NARROWEST, rows // ROWS_FOR_A_UNIT))
        if folds * weights_in_a_fold(inputs, embedded, hidden, outputs) <= most:
            break
    return {"folds": folds, "hidden": hidden}
