"""Which spellings count as the same word, and which mean missing."""

from collections.abc import Callable, Sequence

import polars as pl

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING = ("", "?", "na", "n/a", "n.a", "nan", "null", "<na>", "nat", "\\n", *SPREADSHEET_ERRORS)
# These can be real categories or labels, so they mean missing only among numbers and dates.
NO_NUMBER = ("none", "missing", "unknown", "-", "--", "–", "—", ".", "..")


def by_value(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert each different value once."""
    values = cells.drop_nulls().unique(maintain_order=True)
    converted = convert(values)
    if values.is_empty():
        return cells.cast(converted.dtype)
    return cells.replace_strict(values, converted, default=None, return_dtype=converted.dtype)


def tidied(cells: pl.Series) -> pl.Series:
    """Without stray spaces and single quotes, with one spelling of each character, and with 1.0 as 1."""
    text = pl.first().str.normalize("NFKC").str.replace_all(r"[\s\p{Cc}\u200b\ufeff]+", " ").str.strip_chars()
    text = text.str.replace(r"^' ?(.*?) ?'$", "${1}").str.replace(r"^(-?[0-9]+)\.0+$", "${1}")
    return cells.to_frame().select(text).to_series()


def folded(cells: pl.Series) -> pl.Series:
    """Tidied, in lower case, and without a full stop after a word."""
    return tidied(cells).str.to_lowercase().str.replace(r"(\p{L})\.$", "${1}")


def missing_words(more: Sequence[str]) -> list[str]:
    return [*MISSING, *(folded(pl.Series(more, dtype=pl.String)) if more else ())]


def categories(cells: pl.Series, more_missing: Sequence[str] = ()) -> pl.Series:
    """Folded text, null where missing."""

    def convert(values: pl.Series) -> pl.Series:
        words = folded(values)
        return words.set(words.is_in(missing_words(more_missing)), None)

    return by_value(cells, convert)


def commonest_spellings(cells: pl.Series, keys: pl.Series) -> dict[str, str]:
    """For each key, how its cells are most often written."""
    pairs = pl.DataFrame({"key": keys, "spelling": by_value(cells, tidied)}).drop_nulls()
    counts = pairs.group_by("key", "spelling").len().sort("len", "spelling")
    return dict(zip(counts["key"], counts["spelling"], strict=True))
