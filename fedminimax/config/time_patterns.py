"""The strptime patterns of --time-format."""

import re
from datetime import UTC, datetime
from functools import cache
from typing import Any

from fedminimax.config import values
from fedminimax.errors import InputError

# Each of its fields is written at its full width.
EXAMPLE = datetime(2024, 12, 24, 22, 30, 45, tzinfo=UTC)


def time_format(value: Any) -> str:
    """`auto`, `number`, or a pattern that has a year."""
    if (word := values.text(value)).lower() in ("auto", "number"):
        return word.lower()
    if not (has_year(word) and _is_valid(word)):
        raise InputError(
            "expected auto, number, or a strptime pattern with a year, such as %d%m%y for 310124 or %Y%m%dT%H%M for "
            f"20240131T0930; got {word!r}."
        )
    return word


def has_year(pattern: str) -> bool:
    return bool(re.search("%[YyG]", pattern))


def moment(text: str, pattern: str) -> datetime | None:
    """Return the time that the text spells, if any. One with no zone is taken as UTC."""
    if text.isdigit():
        # A spreadsheet drops leading zeros. At the full width, 2024111 cannot pass for January or for November.
        text = text.zfill(full_width(pattern))
    if re.search("%[UVW]", pattern) and not re.search("%[aAuw]", pattern):
        text, pattern = f"{text} 1", f"{pattern} %u"  # Without a weekday, strptime passes over the week.
    if not has_year(pattern):
        text, pattern = f"{text} {EXAMPLE.year}", f"{pattern} %Y"
    try:
        found = datetime.strptime(text, pattern)
    except ValueError:
        return None
    return found if found.tzinfo else found.replace(tzinfo=UTC)


@cache
def full_width(pattern: str) -> int:
    """Return how many characters the pattern writes, or 0 if a fraction of a second leaves that open."""
    return 0 if "%f" in pattern else len(EXAMPLE.strftime(pattern))


def _is_valid(pattern: str) -> bool:
    try:
        return moment(EXAMPLE.strftime(pattern), pattern) is not None
    except (ValueError, re.error):
        return False
