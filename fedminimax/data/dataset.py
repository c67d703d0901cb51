"""A dataset in memory: one tensor of inputs, indexed directly."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.images.cache import concatenated, fits, taken
from fedminimax.errors import InputError, OneClassError
from fedminimax.utils.digest import digest
from fedminimax.utils.inputs import Part, made_up, packed, ramps

if TYPE_CHECKING:
    from fedminimax.data.partition import Partition

Indices = NDArray[np.int64]

TEST_SHARE = 0.2
SPLIT_SEED = 20230207
# The fields that mean something to every task: a factor on the row's loss, and a label that is a real number.
WEIGHT, TARGET = "weight", "target"
# The label of a row that has none.
UNLABELLED = -1
# In a generator's table, the code of a cell that is too rare to have one.
NO_CODE = -1
# A token becomes so many values in a network, at the least.
VALUES_OF_A_TOKEN = 32
# The fields that --time-column gives: a number, or seconds since 1970.
TIME, DATE = "time of the row", "date of the row"
# Joins the parts of a subgroup's name. No group has it.
CELL = "\t"
# The attributes of `Samples` that have an entry for each row, beside its values and its fields.
BY_ROW = ("labels", "subgroups", "owners", "groups", "group_names", "subgroup_names", "places", "deciles")
# Comes before a field's name where fields stand among other columns.
FIELD = "fields/"


class Subgroup(NamedTuple):
    """The rows that share a group in each of some columns. Under `constrained` they share a label too.

    Agreements and digests know a subgroup by its `name`. A site leaves blank any part that it may not tell.
    """

    groups: tuple[str, ...]
    label: str | None = None

    @classmethod
    def named(cls, name: str) -> Self:
        """Only a name of several parts has a label, which comes last."""
        *groups, last = name.split(CELL)
        return cls(tuple(groups), last) if groups else cls((last,))

    @property
    def name(self) -> str:
        return CELL.join(self.groups if self.label is None else (*self.groups, self.label))


class Moments(NamedTuple):
    mean: float
    deviation: float


class TargetScaling(NamedTuple):
    """The mean and the deviation of each target over the training rows, as float64."""

    mean: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Samples:
    """The rows of one split. `len(samples)` counts them.

    Attributes:
        labels: Each row's class number, or −1 if it has none. Labels that are numbers are all of class 0.
        targets: Labels that are numbers, and otherwise `labels`.
        fields: The rows' other numbers, by name.
        shape: The shape of one row.

    Methods:
        inputs(rows): Returns a slice of the rows as the model sees them.

    >>> def accuracy(network: torch.nn.Module, samples: Samples) -> float:
    ...     return (network(samples.inputs(slice(None))).argmax(1) == samples.labels).double().mean().item()
    """

    # uint8 values are pixels. They stay bytes until they are fetched, which takes a quarter of the memory.
    values: Tensor
    labels: Tensor
    # Each row's client, where the data names its clients.
    owners: NDArray[Any] | None = None
    # Rows of one group, such as a patient, stay in one split and on one client.
    groups: NDArray[Any] | None = None
    # Each row's place in `Dataset.subgroups`, where there are any.
    subgroups: Tensor | None = None
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    # Where a row has several named inputs, `values` holds them packed.
    parts: tuple[Part, ...] = ()
    # Each row's subgroup by name, where `Dataset.subgroups` lacks those that are too rare to be named.
    subgroup_names: NDArray[np.str_] | None = None
    # Each row's place among those that were split together.
    places: Indices | None = None
    # Whether these are `probes`.
    is_made_up: bool = False
    # A digest of the name of each row's group, by which later runs know it.
    group_names: Indices | None = None
    # Where labels are numbers, each row's place in `Dataset.deciles`.
    deciles: Indices | None = None
    is_remote: ClassVar[bool] = False
    is_lazy: ClassVar[bool] = False

    @classmethod
    def joined(cls, first: Self, second: Self) -> Self:
        """Return the rows of both, with the columns that both have. A row that was given no weight has 1."""
        others = {FIELD + WEIGHT: torch.ones(len(second))} | second.columns()
        columns = {
            name: (torch.cat if isinstance(column, Tensor) else np.concatenate)([column, others[name]])
            for name, column in first.columns().items()
            if name in others
        }
        return first.with_columns(concatenated(first.values, second.values), columns)

    def columns(self) -> dict[str, Any]:
        """Return, by name, every tensor and array beside `values` that has an entry for each row."""
        own = {name: getattr(self, name) for name in BY_ROW}
        return {name: column for name, column in own.items() if column is not None} | as_columns(self.fields)

    def with_columns(self, values: Tensor, columns: Mapping[str, Any]) -> Self:
        """Return samples of this kind that have these values, and these `columns` and no others."""
        own: dict[str, Any] = {name: columns.get(name) for name in BY_ROW}
        return replace(self, values=values, fields=fields_in(columns), **own)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.labels.device

    def class_counts(self, classes: int) -> Tensor:
        return (self.labels - UNLABELLED).bincount(minlength=classes + 1)[1:]

    @property
    def targets(self) -> Tensor:
        return self.fields.get(TARGET, self.labels)

    @property
    def strata(self) -> Indices:
        """Each row's place in `Dataset.strata`, or −1 if it has no label."""
        return self.labels.cpu().numpy() if self.deciles is None else self.deciles

    @property
    def row_size(self) -> int:
        """A row's values, as a measure of the work that it takes."""
        sizes = [(part.size, part.type) for part in self.parts] or [(math.prod(self.shape), self.dtype)]
        return sum(size * (VALUES_OF_A_TOKEN if dtype == torch.int64 else 1) for size, dtype in sizes)

    def inputs(self, rows: Tensor | slice) -> Tensor:
        """The rows as a model sees them, pixels scaled to [−1, 1]."""
        if isinstance(rows, slice):
            values = self.values[rows].clone()  # A model may change its input in place.
        else:
            values = self.values.index_select(0, rows.flatten().to(self.values.device)).unflatten(0, rows.shape)
        return scaled(values.to(self.labels.device))

    def drawn(self, rows: Tensor, place: tuple[int | str, ...], steps: Sequence[int]) -> Tensor:
        """The inputs of a matrix of rows to train on. Random transforms go by `place` and each line's step."""
        return self.inputs(rows)

    def fingerprint(self) -> Tensor:
        """What stands for the inputs in a digest."""
        return self.values

    def probes(self) -> "Samples":
        """Two inputs of this shape that rest on no data. Their values, from 0 to 1, are also valid as tokens."""
        zeros = torch.zeros(2, dtype=torch.int64, device=self.device)
        values = ramps(self.shape, self.device)
        if self.parts or self.dtype == torch.int64:
            values = packed(made_up(values, self.parts)) if self.parts else values.round().long()
        fields = {name: column.new_ones(2, *column.shape[1:]) for name, column in self.fields.items()}
        return Samples(values, zeros, subgroups=zeros, fields=fields, parts=self.parts, is_made_up=True)

    def select(self, rows: Indices) -> "Samples":
        columns = {name: column[rows] for name, column in self.columns().items()}
        return self.with_columns(taken(self.values, rows), {"places": rows} | columns)

    def without_inputs(self) -> "Samples":
        """Return the same rows with no inputs, of which a selection costs next to nothing."""
        return replace(self, values=torch.empty(len(self), 0))

    def to(self, device: torch.device, streamed: bool = False) -> "Samples":
        """If `streamed`, the values stay where they are, and `inputs` brings them over batch by batch."""
        columns = self.columns()
        moved = {name: column.to(device) for name, column in columns.items() if isinstance(column, Tensor)}
        return self.with_columns(self.values if streamed else self.values.to(device), columns | moved)


def as_columns(fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the fields under names that no other column has."""
    return {FIELD + name: column for name, column in fields.items()}


def fields_in(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the fields among these columns, under their own names."""
    return {name.removeprefix(FIELD): column for name, column in columns.items() if name.startswith(FIELD)}


def scaled(values: Tensor) -> Tensor:
    return values.float().div_(127.5).sub_(1) if values.dtype == torch.uint8 else values


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    # The name of each label, as the user writes it after --positive.
    classes: tuple[str, ...]
    validation: Samples | None = None
    # Whether the test rows came as such, and were not held out here.
    own_test: bool = True
    # How a file's rows become inputs, in values that JSON can hold, with a "kind". It is saved with the model.
    encoding: dict[str, Any] | None = None
    # What was read, shown before training.
    description: str = ""
    # What the user should know about how the data was read.
    warnings: tuple[str, ...] = ()
    # The folder in which a named dataset was found.
    data_dir: str | None = None
    # Where there are several labels, a class is a combination of them: for each label, 1, 0 or −1 (unknown) by class.
    multilabel: dict[str, list[int]] | None = None
    # The values of the column that --fair-groups names.
    subgroups: Sequence[str] = ()
    # In a private run, these stand for `label_counts`.
    noisy_counts: list[list[int]] | None = None
    # Whether some training rows have no label, though others do.
    lacks_labels: bool = False
    # The table's column that names the groups, if any.
    group_column: str = ""
    # Where labels are numbers, the names of the deciles that have rows.
    deciles: Sequence[str] = ()
    # Those of each target, where they come from the sites' summaries or have noise.
    target_moments: Sequence[Moments] = ()
    # In a private run, these stand for `subgroup_sizes`.
    noisy_subgroup_sizes: Sequence[int] = ()
    # Whether the model that the run starts from may have learnt from some test rows.
    may_flatter: bool = False
    # Made-up rows, for a task that may not look at the training rows while it is built.
    stand_ins: Samples | None = None
    # What a built-in network does first to arrays or images (`summaries/inputs.py`). The rows stay as they are.
    input_scaling: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def split(cls, samples: Samples, classes: tuple[str, ...], stratified: bool = True) -> Self:
        """Hold test rows out of data that brings none."""
        held_out = samples.strata != UNLABELLED
        owners = None if samples.owners is None else samples.owners[held_out]
        held_out[held_out] = held_out_rows(samples.strata[held_out] * stratified, owners)
        train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        return cls(samples.select(train), samples.select(test), classes, own_test=False)

    @property
    def is_plain(self) -> bool:
        """Whether a row is one tensor in memory and one class."""
        return not (self.train.is_lazy or self.train.parts or self.train.fields or self.lacks_labels)

    @property
    def has_targets(self) -> bool:
        """Whether the labels are numbers."""
        return TARGET in self.train.fields

    @property
    def hides_combinations(self) -> bool:
        """Whether there are several labels, and it may not be told which of them occur together."""
        return bool(self.multilabel and (self.noisy_counts or self.train.is_remote))

    @property
    def strata(self) -> Sequence[str]:
        """The names of the sets by which rows are split and dealt: the classes, or the deciles of a number."""
        return self.deciles or self.classes

    @property
    def trial_rows(self) -> Samples:
        """The rows on which a network may be tried."""
        return self.stand_ins or self.train

    def with_stand_ins(self) -> Self:
        rows = self.train.probes()
        if any("shares" in column for column in (self.encoding or {}).get("columns", ())):
            # These are a generator's codes, and a column may have only one.
            rows = replace(rows, values=torch.zeros_like(rows.values))
        return replace(self, stand_ins=rows)

    def visible_weights(self) -> Tensor | None:
        """Return the training rows' weights, if they have any and a task may look at them."""
        return None if self.stand_ins else self.train.fields.get(WEIGHT)

    def target_scaling(self) -> TargetScaling:
        """Return the targets' mean and deviation, which are the same at every site and are covered by any ε."""
        if self.target_moments:
            mean, deviation = torch.tensor(self.target_moments, dtype=torch.float64, device=self.train.device).T
            fault = (
                "the label's spread does not show in a summary or above the privacy noise. Add rows, lower "
                "--fewest-rows, or under --dp example raise --statistics-epsilon. Under --dp client a whole client "
                "counts as one row, so add clients, or give --statistics-epsilon 0 if the statistics are public."
            )
        elif self.has_targets:
            targets = self.train.targets.reshape(len(self.train), -1)[self.train.labels != UNLABELLED]
            mean, deviation = targets.mean(0), targets.std(0, correction=0)
            fault = "a target is the same in every training row, so there is nothing to learn. Check y."
        else:
            raise InputError('the labels are classes, which have no mean. Give the task label_kind = "number".')
        if not deviation.all():
            raise OneClassError(fault)
        return TargetScaling(mean, deviation)

    def class_sizes(self) -> tuple[int, ...]:
        if self.noisy_counts and self.multilabel:  # Only each label's own counts have been released.
            return (len(self.train) // len(self.classes),) * len(self.classes)
        if self.noisy_counts:
            return tuple(self.noisy_counts[0])
        return tuple(self.train.class_counts(len(self.classes)).tolist())

    def subgroup_sizes(self) -> Indices:
        if self.noisy_subgroup_sizes:
            return np.array(self.noisy_subgroup_sizes)
        assert self.train.subgroups is not None
        return self.train.subgroups.bincount(minlength=len(self.subgroups)).cpu().numpy()

    def label_counts(self) -> list[list[int]]:
        """The training rows of each class, or of each of several labels those that are negative and positive."""
        return self.noisy_counts or self.counted(np.array(self.class_sizes())).tolist()

    def counted(self, by_class: NDArray[Any]) -> NDArray[Any]:
        """Counts of the classes, laid out as in `label_counts`."""
        if not self.multilabel:
            return by_class[None]
        return np.stack([np.equal(list(self.multilabel.values()), side) @ by_class for side in (0, 1)], axis=1)

    def mean_class_shares(self, partition: "Partition") -> NDArray[np.float64] | None:
        if self.noisy_counts:
            return None
        return partition.mean_class_shares(self.train.labels.cpu().numpy(), len(self.classes))

    def digest(self) -> str:
        parts = [part for part in (self.train, self.validation, self.test) if part is not None]
        return digest(
            json.dumps([self.strata, self.encoding]),
            *(tensor for part in parts for tensor in (part.fingerprint(), torch.from_numpy(part.strata))),
            *(column for part in parts for column in part.fields.values()),
            *(part.subgroups for part in parts if part.subgroups is not None),
            *map(str, self.noisy_subgroup_sizes),
        )

    def to(self, device: torch.device) -> Self:
        parts = (self.train, self.validation, self.test)
        streamed = not (self.train.is_remote or fits(sum(part.values.nbytes for part in parts if part), device))
        train, test = self.train.to(device, streamed), self.test.to(device, streamed)
        return replace(
            self, train=train, validation=self.validation and self.validation.to(device, streamed), test=test
        )


def held_out_rows(labels: Indices, owners: NDArray[Any] | None = None) -> NDArray[np.bool_]:
    """Mark a fifth of each class, leaving every class and client at least one training row."""
    # NumPy guarantees RandomState's stream for ever, so the test set is the same in every installation.
    order = np.random.RandomState(SPLIT_SEED).permutation(len(labels))
    counts = np.bincount(labels)
    quotas = np.clip(np.rint(TEST_SHARE * counts), 1, None) * (counts > 1)
    if owners is not None:
        # Reserve each client's row of the commonest class, so that rare classes still reach the test set.
        commonest_first = order[np.argsort(-counts[labels[order]], kind="stable")]
        reserved = commonest_first[np.unique(owners[commonest_first], return_index=True)[1]]
        order = order[~np.isin(order, reserved)]
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    held_out = np.zeros(len(labels), dtype=bool)
    held_out[order[place_in_class < quotas[labels[order]]]] = True
    return held_out
