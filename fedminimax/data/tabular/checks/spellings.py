"""Sites that write one category in two ways, such as M and Male, or that leave a whole column blank."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.config.recodings import as_flag
from fedminimax.data.labels import MARKS
from fedminimax.data.tabular.checks.sites import MOST_NAMED, Sites
from fedminimax.utils.text import quoted, shown, some

# The rows of each folded category.
Counts = Mapping[str, float]

FEWEST_ROWS = 5
# A site lacks something beyond chance if it would have so many such rows, were it like the others.
ROWS_EXPECTED = 10
# A column with more categories holds names of things, among which some are always alike.
MOST_CATEGORIES = 50
# That of haemorrhagic and hemorrhagic is 0.96, and that of east and west 0.75.
LEAST_LIKENESS = 0.88
NEGATIONS = ("un", "no", "non", "not", "in", "im", "ab", "a", "dis")


def are_alike(one: str, other: str) -> bool:
    """Whether two folded categories may be one: as an answer, abbreviated, or but for a letter."""
    if one in MARKS and other in MARKS:
        return MARKS[one] == MARKS[other]
    short, long = sorted((_letters(one), _letters(other)), key=len)
    if not short or re.findall(r"[\W\d]+", short) != re.findall(r"[\W\d]+", long):
        return False
    if long.endswith(short) and long.removesuffix(short) in NEGATIONS:
        return False
    words, other_words = (re.findall(r"[^\W_]+", each) for each in (one, other))
    initials = "".join(word[0] for word in max(words, other_words, key=len))
    if long.startswith(short) or (short == initials and len(short) > 1):
        return True
    pairs = zip(words, other_words, strict=False)
    return len(words) == len(other_words) and all(
        SequenceMatcher(None, *pair).ratio() >= LEAST_LIKENESS for pair in pairs
    )


def _letters(word: str) -> str:
    """Without accents and without what parts words. A sign, as in A+ or <5, stays."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", word) if not unicodedata.combining(each))
    return re.sub(r"[\s_']|(?<=[^\W\d])[-./](?=[^\W\d])", "", plain)


def respellings(own: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Return, for those of a site's own words that are like just one of the others', that word."""
    if max(len(own), len(others)) > MOST_CATEGORIES:
        return {}
    alike = {word: [other for other in others if are_alike(word, other)] for word in sorted(own)}
    return {word: found[0] for word, found in alike.items() if len(found) == 1}


def unlike_sites(column: str, by_site: Mapping[str, Counts]) -> Iterator[str]:
    """Yield a warning for each way of writing the column that differs from that of most rows."""
    total = sum((Counter(own) for own in by_site.values()), Counter[str]())
    if not 0 < len(total) <= MOST_CATEGORIES:
        return
    sites_by_changes: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for site, own in by_site.items():
        share = sum(own.values()) / total.total()
        lacking = [word for word, rows in total.items() if word not in own and share * rows >= ROWS_EXPECTED]
        pairs = respellings([word for word, rows in own.items() if rows >= FEWEST_ROWS], lacking).items()
        changes = tuple((old, new) for old, new in pairs if _should_change(old, new, by_site))
        if changes:
            sites_by_changes.setdefault(changes, []).append(site)
        elif lacking and _has_words_of_its_own(site, by_site):
            yield _unmatched(column, f"at {shown(site)}", own, lacking, "elsewhere")
    for changes, sites in sites_by_changes.items():
        yield _matched(column, f"at {some(map(shown, sites), MOST_NAMED)}", dict(changes), "elsewhere")


def _should_change(old: str, new: str, by_site: Mapping[str, Counts]) -> bool:
    """Whether no site has both words, and the sites with the new one are the larger, or else that is the longer."""
    if any(old in own and new in own for own in by_site.values()):
        return False

    def weight(word: str) -> tuple[float, int, str]:
        holders = {site: sum(own.values()) for site, own in by_site.items() if word in own}
        return sum(holders.values()), len(word), min(holders)

    return weight(old) < weight(new)


def _has_words_of_its_own(site: str, by_site: Mapping[str, Counts]) -> bool:
    """Whether it shares none of its several words with two or more other sites, which all have the same ones."""
    others = [set(own) for name, own in by_site.items() if name != site and own]
    agree = len(others) > 1 and all(each == others[0] for each in others)
    return agree and len(by_site[site]) == len(others[0]) > 1 and others[0].isdisjoint(by_site[site])


def unlike_the_model(column: str, own: Counts, known: Collection[str]) -> Iterator[str]:
    """For a site that has only its own rows, and the categories that the model knows."""
    common, lacking = [word for word, rows in own.items() if rows >= FEWEST_ROWS], set(known) - own.keys()
    # Where the model knows both spellings, only the sites with the shorter one are told to change.
    pairs = respellings(common, lacking).items()
    changes = {old: new for old, new in pairs if old not in known or (len(old), old) < (len(new), new)}
    if changes and sum(own.values()) >= ROWS_EXPECTED * len(changes):
        yield _matched(column, "here", changes, "in the model")
    elif len(common) > 1 and len(lacking) == len(known) > 1:
        yield _unmatched(column, "here", common, lacking, "in the model")


def unlike_within(column: str, counts: Counts) -> Iterator[str]:
    """For one file that has been written in two ways. One abbreviation may be a category itself, but several hardly."""
    words = [word for word, rows in counts.items() if rows >= FEWEST_ROWS]
    # Grades such as A and AAA are no words.
    spelt_out = [word for word in words if len(set(word)) > 2 and word.isalpha()]
    changes = respellings([word for word in words if len(word) == 1 and word.isalpha()], spelt_out)
    if len(changes) > 1:
        yield _matched(column, "in some rows", changes, "in others")


def _matched(column: str, where: str, changes: Mapping[str, str], elsewhere: str) -> str:
    return (
        f"{quoted(column)} is {some(map(quoted, changes))} {where}, and {some(map(quoted, changes.values()))} "
        f"{elsewhere}. If they mean the same, give {as_flag(column, changes)}."
    )


def _unmatched(column: str, where: str, own: Collection[str], others: Collection[str], elsewhere: str) -> str:
    return (
        f"{quoted(column)} is {some(map(quoted, sorted(own)))} {where}, and {some(map(quoted, sorted(others)))} "
        f"{elsewhere}. If they mean the same, pair them in {as_flag(column, {'OLD': 'NEW'})},…"
    )


def counts_of(cells: pl.Series) -> dict[str, float]:
    return dict(cells.drop_nulls().alias("word").value_counts().sort("word").iter_rows())


def counts_by_site(cells: pl.Series, sites: Sites) -> dict[str, Counts]:
    if cells.n_unique() > MOST_CATEGORIES + 1:
        return {}
    pairs = pl.DataFrame({"site": sites.of_rows, "word": cells}).drop_nulls().group_by("site", "word").len()
    found: dict[str, dict[str, float]] = {}
    for site, word, rows in pairs.sort("site", "word").iter_rows():
        found.setdefault(str(sites.names[site]), {})[word] = rows
    return dict(found)


def blank_sites(column: str, is_present: NDArray[np.bool_], sites: Sites) -> Iterator[str]:
    rows, present = np.bincount(sites.of_rows), sites.count(is_present)
    if present.any():
        usual_share = present.sum() / rows[present > 0].sum()
        if (is_blank := (present == 0) & (rows * usual_share >= ROWS_EXPECTED)).any():
            yield describe_blank(column, f"at {sites.listed(is_blank)}")


def describe_blank(column: str, where: str) -> str:
    return f"{quoted(column)} is blank in every row {where}. If it should have values, check the export."
