"""What rows that lie apart have in common.

A source summarises its rows, the summaries add up to a schema, and each source encodes its rows by that schema. A task
is built on the schema, so it is the same game wherever it is built.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedminimax.data.dataset import TARGET, Dataset, Indices, Moments, Samples
from fedminimax.data.labels import UNKNOWN, Labelled
from fedminimax.data.partition import Partition
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION
from fedminimax.errors import InputError
from fedminimax.utils.digest import digest

if TYPE_CHECKING:
    from fedminimax.data.summaries.columns import ColumnSummary
    from fedminimax.data.summaries.tallies import Tally

ROLES = (TRAIN, VALIDATION, TEST)
# The order in which one of several labels is counted.
SIDES = (0, 1, UNKNOWN)
# The group of the rows whose own is too rare to be named.
RARE_GROUP = "(rare)"


@dataclass(frozen=True)
class Layout:
    """A table's columns, or the samples of a source that needs no encoding."""

    names: Sequence[str] = ()
    has_header: bool = False
    shape: Sequence[int] = ()
    is_pixels: bool = False
    # The shape of a row's label, which is empty unless that is an array of numbers.
    target_shape: Sequence[int] = ()


@dataclass(frozen=True)
class Survey:
    """What every site is told before it summarises its rows."""

    # That of most sites.
    layout: Layout = Layout()
    # The columns that only some sites have, and that the study drops.
    elsewhere: Sequence[str] = ()


@dataclass(frozen=True)
class Summary:
    """What one source tells of its rows."""

    # The classes, or the names of several labels.
    labels: Sequence[str]
    # [roles, classes], or [roles, labels, sides]. Which of several labels occur together is not told.
    counts: Indices
    # By the names of the columns, and of the targets if the labels are numbers. A private run tells noisy tallies.
    columns: Mapping[str, "ColumnSummary"] = field(default_factory=dict)
    tallies: Mapping[str, "Tally"] = field(default_factory=dict)
    # Of the images that a table lists.
    shape: Sequence[int] = ()
    # The training rows with each value of the column that --fair-groups names.
    subgroups: Mapping[str, int] = field(default_factory=dict)
    # Under privacy, this counts the rows of the groups that other sites name too.
    group_sketch: Sequence[float] = ()

    @classmethod
    def of(cls, labelled: Labelled, roles: Indices) -> Self:
        labels, classes, multilabel, _ = labelled
        counts = np.stack([np.bincount(labels[roles == role], minlength=len(classes)) for role in ROLES])
        if not multilabel:
            return cls(classes, counts)
        marks = np.array(list(multilabel.values())).T
        return cls(list(multilabel), np.stack([counts @ (marks == side) for side in SIDES], axis=-1))

    @property
    def is_multilabel(self) -> bool:
        return self.counts.ndim == 3

    @property
    def sizes(self) -> list[int]:
        """The rows of each role."""
        return (self.counts[:, 0] if self.is_multilabel else self.counts).sum(1).tolist()


def combinations_with(counts: Indices) -> dict[tuple[int, ...], Indices]:
    """Combinations of marks, each with its rows in each role, that give several labels these `Summary.counts`.

    A task goes by each label's counts alone, so any such combinations serve as its classes.
    """
    found: dict[tuple[int, ...], Indices] = {}
    for role, ends in enumerate(counts.cumsum(-1)):
        cuts = np.unique(np.append(ends, 0))
        for start, rows in zip(cuts, np.diff(cuts), strict=False):
            marks = tuple(SIDES[side] for side in (ends <= start).sum(1))
            found.setdefault(marks, np.zeros(len(counts), np.int64))[role] += rows
    return found


@dataclass(frozen=True)
class Schema:
    """What the sources' summaries add up to."""

    shape: tuple[int, ...]
    is_pixels: bool
    classes: tuple[str, ...]
    # [roles, classes]
    counts: Indices
    # These two are as in `Dataset`.
    encoding: dict[str, Any] | None = None
    multilabel: dict[str, list[int]] | None = None
    # Each class's share of a source's training rows, as the mean over the sources. Only where the loss needs it.
    mean_shares: tuple[float, ...] = ()
    subgroups: Mapping[str, int] = field(default_factory=dict)
    # Only labels that are numbers have these.
    target_moments: Sequence[Moments] = ()
    target_shape: Sequence[int] = ()
    input_scaling: Sequence[Mapping[str, Any]] = ()

    def without_rows(self) -> "RemoteDataset":
        """What a task is built on where the rows lie at sites."""
        dtype = torch.uint8 if self.is_pixels else torch.float32
        fields = {TARGET: torch.empty(0, *self.target_shape, dtype=torch.float64)} if self.target_moments else {}
        train, validation, test = (
            RemoteSamples(self.shape, dtype, torch.from_numpy(counts), fields) for counts in self.counts
        )
        return RemoteDataset(
            train,
            test,
            self.classes,
            validation or None,
            encoding=self.encoding,
            input_scaling=self.input_scaling,
            multilabel=self.multilabel,
            subgroups=[*self.subgroups],
            target_moments=self.target_moments,
            schema=self,
        )

    def relabelled(self, dataset: Dataset, codes: Sequence[int]) -> Dataset:
        """A source's rows in these classes. `codes` has the place of each of its own, if there is one label.

        Of several labels, the source's own combinations follow the schema's.
        """
        classes, multilabel = self.classes, self.multilabel
        if multilabel and dataset.multilabel:
            codes = range(len(classes), len(classes) + len(dataset.classes))
            classes += dataset.classes
            multilabel = {name: marks + dataset.multilabel[name] for name, marks in multilabel.items()}
        places = torch.tensor(list(codes))

        def relabel(part: Samples) -> Samples:
            return replace(part, labels=places[part.labels], owners=None)

        train, test = (relabel(part) for part in (dataset.train, dataset.test))
        validation = dataset.validation and relabel(dataset.validation)
        dataset = replace(dataset, train=train, validation=validation, test=test, input_scaling=self.input_scaling)
        return replace(dataset, classes=classes, multilabel=multilabel, target_moments=self.target_moments)


class RemoteSamples(Samples):
    """A split whose rows lie at the sites. Only their shape and the counts of their classes are known."""

    is_remote = True

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, counts: Tensor, fields: Mapping[str, Tensor]
    ) -> None:
        """`fields` have no rows, and only show each field's shape and type."""
        self._shape, self._dtype, self._counts, self._fields = shape, dtype, counts, fields

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __repr__(self) -> str:
        return f"RemoteSamples({len(self):,} rows of shape {self._shape})"

    fields = property(lambda self: self._fields)
    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self._counts.device)
    labels = property(lambda self: torch.repeat_interleave(self._counts))

    @property
    def values(self) -> Tensor:
        raise InputError(
            "the task reads the rows' inputs while it is built, and no end of a study has them all. "
            "Use them only in its losses and evaluation."
        )

    @property
    def targets(self) -> Tensor:
        if TARGET not in self._fields:
            return self.labels
        raise InputError(
            "the task reads the rows' targets while it is built, and no end of a study has them all. "
            "Take their mean and deviation from dataset.target_scaling()."
        )

    def class_counts(self, classes: int) -> Tensor:
        return pad(self._counts, (0, classes - len(self._counts)))

    def to(self, device: torch.device, streamed: bool = False) -> Samples:
        fields = {name: column.to(device) for name, column in self._fields.items()}
        return RemoteSamples(self._shape, self._dtype, self._counts.to(device), fields)


@dataclass(frozen=True, kw_only=True)
class RemoteDataset(Dataset):
    """Answers from the schema all that a task may ask while it is built."""

    schema: Schema

    def subgroup_sizes(self) -> Indices:
        return np.array(list(self.schema.subgroups.values()))

    def mean_class_shares(self, partition: Partition) -> NDArray[np.float64] | None:
        return np.array(self.schema.mean_shares) if self.schema.mean_shares else None

    def digest(self) -> str:
        return digest(repr((self.classes, self.encoding, self.train.shape)), self.train.labels)


@dataclass(frozen=True, kw_only=True)
class SitePartition(Partition):
    """Clients that are sites. Its rows are those of the one site that is at hand, if any."""

    # [sites, classes]: the training rows that each site has told of.
    told: Indices

    def counts_of(self, train: Samples, strata: Sequence[int]) -> Indices:
        return self.told[:, strata].sum(1)

    def digest(self) -> str:
        return ""  # The stored agreement says who holds what.
