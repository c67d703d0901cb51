"""Keeping a spreadsheet from running a user's text."""

import re

FORMULA = r"^(?:[\t\r]|\s*[=+\-@])"
SIGNED_NUMBER = r"^ *[-+](?:\d[\d.,']*|[.,]\d+)(?:[eE][-+]?\d+)?%? *$"


def as_text(cell: str) -> str:
    return f"'{cell}" if re.search(FORMULA, cell) and not re.search(SIGNED_NUMBER, cell) else cell
