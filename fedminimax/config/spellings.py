"""Whether two values of a setting are one thing, written in two ways. The data is not at hand to ask."""

import re
import unicodedata
from typing import Any

# The settings that name columns, which are found whatever their case, spaces and underscores.
COLUMN_SETTINGS = (
    *("label", "client_column", "group_column", "split_column", "time_column", "image_column"),
    *("protected", "fair_groups", "drop_columns", "categorical", "numeric"),
)
# The settings that name labels or other words in the data, whose readers ignore case.
DATA_WORDS = ("sheet", "positive", "missing")
# The other lists whose order means nothing.
UNORDERED = ("freeze", "personal", "decay_at")


def name_key(name: str) -> str:
    """Equal for column names that differ only in case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def respelt(setting: str, stored: Any, given: Any) -> bool:
    """For a setting that has several spellings, whether both are spellings of one value."""
    has_spellings = setting in (*COLUMN_SETTINGS, *DATA_WORDS, *UNORDERED)
    return has_spellings and _meaning(setting, stored) == _meaning(setting, given)


def _meaning(setting: str, value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    if setting in COLUMN_SETTINGS:
        return sorted(name if len(name) == 1 else name_key(name) for name in items)  # As in `_folded`.
    if setting == "missing":
        items = [f"{name_key(column)}{mark}{word}" for column, mark, word in (x.rpartition("=") for x in items)]
    return sorted(map(_folded if setting in DATA_WORDS else str, items))


def _folded(value: Any) -> str:
    word = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value))
    return word if len(word) == 1 else word.lower()  # Data may well have both x and X.
