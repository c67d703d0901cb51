"""The names of subgroups, as several sites tell them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from fedminimax.data.dataset import Subgroup
from fedminimax.data.tabular.labels import classes_of
from fedminimax.data.tabular.words import folded

# A group, after the place of its column.
Group = tuple[int, str]


def groups_by_themselves(names: Iterable[str], named: Collection[str], fewest_rows: int) -> dict[str, int]:
    """Name each group that has enough rows, though none of its combinations is among the `named`.

    `names` are those of the rows. Such a name is blank in its other parts, and has no rows of its own.
    """
    rows, known = Counter[str](), {group for name in named for group in groups_in(name)}
    for name, count in Counter(names).items():
        for group in {*groups_in(name)} - known:
            rows[by_itself(group, name)] += count
    return {name: 0 for name in sorted(rows) if rows[name] >= fewest_rows}


def by_itself(group: Group, name: str) -> str:
    """Return a name with as many parts as this one, all of which are blank but for the group."""
    place, word = group
    groups, label = Subgroup.named(name)
    return Subgroup(tuple(word if each == place else "" for each in range(len(groups))), label and "").name


def added_up(told: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return each subgroup's rows. Each group is spelt as most of its rows have it, so that Male and male are one."""
    pairs = [pair for each in told for pair in each.items()]
    rows = Counter[Group]()
    for name, count in pairs:
        rows.update(dict.fromkeys(groups_in(name), count))
    commonest_last = sorted(rows, key=lambda group: (rows[group], group))
    spellings = _spellings(rows, commonest_last)
    pooled = Counter[str]()
    for name, count in pairs:
        pooled[_spelt(name, spellings, labels={})] += count
    return dict(pooled)


def respelt(names: Collection[str], agreed: Collection[str]) -> list[str]:
    """Return a site's names in the study's spelling. A group that the study has as it is stays so."""
    known = {group for name in agreed for group in groups_in(name)}
    spellings = _spellings({group for name in {*names} for group in groups_in(name)} - known, sorted(known))
    labels = _label_spellings({*names}, agreed)
    renamed = {name: _spelt(name, spellings, labels) for name in {*names}}
    return [renamed[name] for name in names]


def groups_in(name: str) -> list[Group]:
    return list(enumerate(Subgroup.named(name).groups))


def _label_spellings(names: Iterable[str], agreed: Iterable[str]) -> dict[str, str]:
    """Return how the agreed names spell each label of these names, where they have it."""
    own, known = (sorted({Subgroup.named(name).label or "" for name in each} - {""}) for each in (names, agreed))
    places = classes_of(own, known, is_table=True)
    return {label: known[place] for label, place in zip(own, places, strict=True) if place is not None}


def _spelt(name: str, spellings: Mapping[Group, str], labels: Mapping[str, str]) -> str:
    groups, label = Subgroup.named(name)
    words = tuple(spellings.get((place, word), word) for place, word in enumerate(groups))
    return Subgroup(words, label and labels.get(label, label)).name


def _spellings(groups: Collection[Group], choices: Collection[Group]) -> dict[Group, str]:
    """Return for each group the last of the choices that is the same word, if there is one."""
    by_key = {key: word for key, (_, word) in zip(_keys(choices), choices, strict=True)}
    return {group: by_key[key] for group, key in zip(groups, _keys(groups), strict=True) if key in by_key}


def _keys(groups: Collection[Group]) -> list[Group]:
    words = folded(pl.Series([word for _, word in groups], dtype=pl.String))
    return [(place, word) for (place, _), word in zip(groups, words, strict=True)]
