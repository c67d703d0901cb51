"""Which groups and side of the label each row has, and the counts of calls that follow from that."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedminimax.config.constraints import SIDES
from fedminimax.data import Dataset, Samples
from fedminimax.data.dataset import Indices, Subgroup
from fedminimax.metrics.binary import Flags
from fedminimax.statistics.groups import Standing
from fedminimax.tasks.limits.rates import ALL, Cell, Rate
from fedminimax.tasks.limits.reporting import Calls


class Cells:
    """The dataset's subgroups as cells. Without protected columns there are two: the negatives and the positives.

    Attributes:
        named: The cell of each of the dataset's subgroups.
        columns: The groups of each protected column.
        groups: Those of all the columns, after the one of all rows.
        halves: Each group's negatives and positives, and those of all rows, under the names of their standings.
    """

    def __init__(self, dataset: Dataset, is_positive: Sequence[bool]) -> None:
        self._classes, self._is_positive, self._has_groups = dataset.classes, is_positive, bool(dataset.subgroups)
        self.named = list(map(self._cell_named, dataset.subgroups)) or [Cell((), False), Cell((), True)]
        # A site may name a group by itself, with blanks for the other columns.
        combinations = (groups for groups, label in map(Subgroup.named, dataset.subgroups) if label is not None)
        self.columns = [{*groups} - {""} for groups in zip(*combinations, strict=True)]
        self.groups = [ALL, *sorted(set().union(*self.columns))]
        self.halves = {
            Subgroup((group,), f"{side:d}").name: (group, side) for group in self.groups for side in (False, True)
        }

    @property
    def overlap(self) -> int:
        """A row is in so many of the `groups`, at most."""
        return 1 + len(self.columns)

    def of(self, samples: Samples) -> tuple[list[Cell], Indices]:
        """Return cells, and each row's place among them. A site's are exact, also those that it has not named."""
        if samples.subgroup_names is not None:
            names, places = np.unique(samples.subgroup_names, return_inverse=True)
            return list(map(self._cell_named, names.tolist())), places
        if self._has_groups and samples.subgroups is not None:
            return self.named, samples.subgroups.cpu().numpy()
        return self.named, np.array(self._is_positive, np.int64)[samples.labels.cpu().numpy()]

    def standings(self, samples: Samples, right: Flags) -> dict[str, Standing]:
        """Each column's groups are counted apart, since a site would withhold most of their rare combinations."""
        cells, places = self.of(samples)
        rows, hits = Counter[tuple[str, bool | None]](), Counter[tuple[str, bool | None]]()
        sizes, own_hits = (np.bincount(each, minlength=len(cells)).tolist() for each in (places, places[right]))
        for cell, size, count in zip(cells, sizes, own_hits, strict=True):
            for group in {ALL, *cell.groups}:
                rows[group, cell.is_positive] += size
                hits[group, cell.is_positive] += count
        return {name: Standing(hits[half] / rows[half], rows[half]) for name, half in self.halves.items() if rows[half]}

    def counts(self, standings: Mapping[str, Standing]) -> dict[Rate, Calls]:
        called, rows, noise = Counter[Rate](), Counter[Rate](), dict[Rate, float]()
        for name, (accuracy, size, own_noise) in standings.items():
            group, side = self.halves[name]
            for rate in (Rate(kind, group) for kind, sides in SIDES.items() if side in sides):
                called[rate] += round((size or 0) * (accuracy if side else 1 - accuracy))
                rows[rate] += size or 0
                noise[rate] = math.hypot(noise.get(rate, 0), own_noise)
        return {rate: Calls(called[rate], size, noise[rate]) for rate, size in rows.items() if size}

    def rows_left_out(self, counts: Mapping[Rate, Calls]) -> int:
        """Return the most rows that one column's groups lack in any rate, since sites have withheld them."""
        sizes = Counter({rate: calls.rows for rate, calls in counts.items()})
        kinds = {rate.kind for rate in counts if rate.group != ALL} or SIDES
        lacking = (
            sizes[Rate(kind, ALL)] - sum(sizes[Rate(kind, group)] for group in groups)
            for kind in kinds
            for groups in self.columns
        )
        return max(lacking, default=0)

    def _cell_named(self, name: str) -> Cell:
        from fedminimax.data.tabular.labels import classes_of  # It imports polars.

        groups, label = Subgroup.named(name)
        place = classes_of([label], self._classes, True)[0] if label else None
        return Cell((), None) if place is None else Cell(groups, self._is_positive[place])
