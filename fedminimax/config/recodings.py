"""`--recode COLUMN:OLD=NEW,…` as it is typed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fedminimax.config import values
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, quoted

CHANGE = re.compile(r"(?:(?P<column>[^:]+):)?(?P<old>.+?)=(?P<new>(?:[<>]=)?[^=]*)")


def recodings(value: Any) -> tuple[str, ...]:
    """Return each change with its column, which one that names none takes from the change before."""
    changes, column = [], ""
    for typed in values.several(values.text)(value):
        match = CHANGE.fullmatch(typed)
        column = (match["column"] or column).strip() if match else ""
        if not (match and column):
            raise InputError(f"expected COLUMN:OLD=NEW, as in sex:M=Male,F=Female; got {quoted(typed)}.")
        changes.append(f"{column}:{match['old'].strip()}={match['new'].strip()}")
    return tuple(changes)


def parts_of(change: str) -> tuple[str, str, str]:
    """Return the column, the old spelling and the new one."""
    match = CHANGE.fullmatch(change)
    assert match is not None
    return match["column"], match["old"], match["new"]


def as_flag(column: str, changes: Mapping[str, str]) -> str:
    """Return the flag that makes these changes, for a shell."""
    pairs = [f"{old}={new}" for old, new in changes.items()]
    items = [f"{column}:{pair}" if not place or ":" in pair else pair for place, pair in enumerate(pairs)]
    is_plain = not any(re.search(r"^[-[]|,|]$", item) for item in items)
    return f"--recode {as_typed(','.join(items) if is_plain else json.dumps(items, ensure_ascii=False), most=1000)}"
