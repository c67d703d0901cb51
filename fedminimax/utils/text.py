"""Names, lists and counts as messages show them, and users' text as a spreadsheet must get it."""

import csv
import io
import json
import re
import shlex
from collections.abc import Iterable


def shown(text: str, most: int = 40) -> str:
    """Short, on one line, and without the characters that a terminal would obey."""
    cut = text if len(text) <= most else text[: most - 1] + "…"
    return "".join(character if character.isprintable() else "\ufffd" for character in cut)


def quoted(text: str) -> str:
    return f"'{shown(text)}'"


def as_typed(text: str, most: int = 80) -> str:
    """As it is written after a flag."""
    return shlex.quote(shown(text, most))


def as_item(text: str) -> str:
    """As it is written after a flag that takes several values.

    A comma would split it, and a leading dash would make it a flag, so such a value is written as a list of one.
    """
    is_plain = not re.search(r"^[-[]|,|]$", text)
    return as_typed(text if is_plain else json.dumps([text], ensure_ascii=False))


def some(items: Iterable[str], most: int = 8) -> str:
    listed = list(items)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def in_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


FORMULA = r"^(?:[\t\r]|\s*[=+\-@])"
SIGNED_NUMBER = r"^ *[-+](?:\d[\d.,']*|[.,]\d+)(?:[eE][-+]?\d+)?%? *$"


def as_text(cell: str) -> str:
    return f"'{cell}" if re.search(FORMULA, cell) and not re.search(SIGNED_NUMBER, cell) else cell


def csv_file(rows: Iterable[Iterable[object]]) -> bytes:
    """Return the content of a file with these rows, in which no text can pass for a formula."""
    text = io.StringIO()
    cells = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()
