"""Whether two values of a setting are one thing, written in two ways. The data is not at hand to ask."""

import re
import unicodedata
from typing import Any

from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS


def name_key(name: str) -> str:
    """Return a key that column names share if they differ only in case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def respelt(setting: str, stored: Any, given: Any) -> bool:
    """Return whether the setting has several spellings, and these two are spellings of one value."""
    has_spellings = bool(SETTINGS[setting].roles & (Role.COLUMNS | Role.WORDS | Role.UNORDERED))
    return has_spellings and _meaning(setting, stored) == _meaning(setting, given)


def _meaning(setting: str, value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    roles = SETTINGS[setting].roles
    if Role.COLUMNS in roles:
        return sorted(name if len(name) == 1 else name_key(name) for name in items)  # As in `_folded`.
    if setting == "missing":
        items = [f"{name_key(column)}{mark}{word}" for column, mark, word in (x.rpartition("=") for x in items)]
    return sorted(map(_folded if Role.WORDS in roles else str, items))


def _folded(value: Any) -> str:
    word = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value))
    return word if len(word) == 1 else word.lower()  # Data may well have both x and X.
