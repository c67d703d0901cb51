"""Whether two values of a setting are one thing, written in two ways. The data is not at hand to ask."""

import re
from typing import Any

# The settings that name columns, labels or other words in the data, whose readers ignore case.
DATA_WORDS = (
    *("label", "client_column", "group_column", "split_column", "image_column", "sheet"),
    *("positive", "drop_columns", "categorical", "numeric", "missing"),
)
# The other lists whose order means nothing.
UNORDERED = ("freeze", "personal", "decay_at")


def respelt(setting: str, stored: Any, given: Any) -> bool:
    """For a setting that has several spellings, whether both are spellings of one value."""
    return setting in (*DATA_WORDS, *UNORDERED) and _meaning(setting, stored) == _meaning(setting, given)


def _meaning(setting: str, value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return sorted(map(_folded if setting in DATA_WORDS else str, items))


def _folded(value: Any) -> str:
    word = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value))
    return word if len(word) == 1 else word.lower()  # Data may well have both x and X.
