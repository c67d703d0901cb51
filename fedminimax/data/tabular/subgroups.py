"""The names of subgroups, as several sites tell them.

A name lists a row's group in each column, and for `constrained` its label too. `CELL` parts them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from fedminimax.data.dataset import CELL
from fedminimax.data.tabular.words import folded

# A group, after the place of its column.
Group = tuple[int, str]


def groups_by_themselves(names: Iterable[str], named: Collection[str], fewest_rows: int) -> dict[str, int]:
    """Name each group that has enough rows, though none of its combinations is among the `named`.

    `names` are those of the rows. Such a name is blank in its other parts, and has no rows of its own.
    """
    rows, known = Counter[str](), {group for name in named for group in _groups(name)}
    for name, count in Counter(names).items():
        for place, word in {*_groups(name)} - known:
            rows[CELL * place + word + CELL * (name.count(CELL) - place)] += count
    return {name: 0 for name in sorted(rows) if rows[name] >= fewest_rows}


def added_up(told: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return each subgroup's rows. Each group is spelt as most of its rows have it, so that Male and male are one."""
    pairs = [pair for each in told for pair in each.items()]
    rows = Counter[Group]()
    for name, count in pairs:
        rows.update(dict.fromkeys(_groups(name), count))
    commonest_last = sorted(rows, key=lambda group: (rows[group], group))
    spellings = _spellings(rows, commonest_last)
    pooled = Counter[str]()
    for name, count in pairs:
        pooled[_spelt(name, spellings)] += count
    return dict(pooled)


def respelt(names: Collection[str], agreed: Iterable[str]) -> list[str]:
    """Return a site's names in the study's spelling. A group that the study has as it is stays so."""
    known = {group for name in agreed for group in _groups(name)}
    spellings = _spellings({group for name in {*names} for group in _groups(name)} - known, sorted(known))
    renamed = {name: _spelt(name, spellings) for name in {*names}}
    return [renamed[name] for name in names]


def _groups(name: str) -> list[Group]:
    """Only a name of several parts has a label, which comes last."""
    return list(enumerate(name.rsplit(CELL, 1)[0].split(CELL)))


def _spelt(name: str, spellings: Mapping[Group, str]) -> str:
    words = [spellings.get(group, group[1]) for group in _groups(name)]
    return CELL.join([*words, *name.split(CELL)[len(words) :]])


def _spellings(groups: Collection[Group], choices: Collection[Group]) -> dict[Group, str]:
    """Return for each group the last of the choices that is the same word, if there is one."""
    by_key = {key: word for key, (_, word) in zip(_keys(choices), choices, strict=True)}
    return {group: by_key[key] for group, key in zip(groups, _keys(groups), strict=True) if key in by_key}


def _keys(groups: Collection[Group]) -> list[Group]:
    words = folded(pl.Series([word for _, word in groups], dtype=pl.String))
    return [(place, word) for (place, _), word in zip(groups, words, strict=True)]
