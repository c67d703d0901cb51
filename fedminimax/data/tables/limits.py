"""How large a table may be. Every rank holds all of it in memory."""

from fedminimax.errors import InputError

MOST_BYTES = 4 << 30
MOST_COLUMNS = 50_000
MOST_VALUES = 2_000_000_000
MOST_CATEGORIES = 100
MOST_CLASSES = 1000


def check_size(name: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Keep fewer of them.")
    if rows * columns > MOST_VALUES:
        raise InputError(
            f"{name} comes to {rows:,} rows of {columns:,} values, and the limit is {MOST_VALUES:,} values. "
            "Keep fewer rows or columns."
        )
