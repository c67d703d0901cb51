"""What may be told of the training rows. Every reader goes through this, and none knows which rule is in force."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.dataset import Indices
from fedminimax.data.schema import Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import Names
from fedminimax.data.summaries.descriptions import Asked, Description
from fedminimax.data.tabular.codes.fitting import Counts
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.features import Cells, Features
from fedminimax.data.tabular.parsing import Floats

Fit = TypeVar("Fit")
# Returns the cells of the features that have these indices.
ReadFeatures = Callable[[list[int]], Iterable[Cells]]


class Listed(NamedTuple):
    """The values that the rows of a sparse file list, each with its row's place among the training rows."""

    rows: Indices
    indices: Indices
    values: Floats


class Members(NamedTuple):
    """What decides to which client each training row is dealt."""

    strata: Indices
    owners: Names = None
    groups: Names = None


@dataclass(frozen=True)
class Summariser(ABC):
    spec: DataSpec

    # What an encoding notes of the way in which it was fitted.
    noted: ClassVar[Mapping[str, bool]] = {}
    # What a user can do when no column shows in the summaries.
    advice: ClassVar[str]

    @abstractmethod
    def describe(self, asked: Asked) -> list[Description]:
        """Say what a site tells in its summary, for its consent."""

    @abstractmethod
    def of_labels(self, summary: Summary) -> Summary:
        """Return the summary with those counts of its labels that may be told."""

    @abstractmethod
    def with_groups(self, summary: Summary, names: NDArray[np.str_], classes: Sequence[str]) -> Summary:
        """Add the rows of each subgroup that may be named. `names` are those of the training rows."""

    @abstractmethod
    def with_targets(self, summary: Summary, targets: Mapping[str, Floats]) -> Summary:
        """Add the labels that are numbers, which travel as further columns."""

    @abstractmethod
    def with_columns(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        """Add so many columns, which every site has."""

    @abstractmethod
    def with_columns_to_generate(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        """Add so many columns, each followed by its spellings and its forms (`for_generators.py`)."""

    @abstractmethod
    def counts(self, name: str, summaries: Sequence[Summary], forced: str) -> Counts | str:
        """Return what such summaries show of a column, or why it cannot be generated."""

    @abstractmethod
    def with_features(self, summary: Summary, listed: Listed, read: ReadFeatures) -> Summary:
        """Add those features of a sparse file that are common enough to be named."""

    @abstractmethod
    def names_in(self, summary: Summary) -> Collection[str]:
        """Return the columns of a summary that have the form which this summariser gives them."""

    @abstractmethod
    def fit(self, name: str, summaries: Sequence[Summary], forced: str) -> Encoding | str:
        """Return a column's encoding, or why it is left out. `forced` is its kind, if that is not in question."""

    @abstractmethod
    def shareable(self, exact: Fit, fit_as_study: Callable[["Summariser"], Fit], members: Members) -> Fit:
        """Return the fit that a simulation may save: the one of its exact rows, or that of a study of those rows."""

    @abstractmethod
    def can_fit_again(self, encoding: Encoding) -> bool:
        """Whether the same rows would give this encoding of an earlier run once more."""

    def spelt(self, groups: pl.Series) -> pl.Series:
        """Return the cells that name groups, in the spelling from which their names may be taken."""
        return groups

    def notations(self, proven: set[str]) -> set[str]:
        """Return those ways to write numbers and dates, among the ones that the cells prove, which may be saved."""
        return proven

    def losses(self, exact: Features, shared: Features) -> Iterable[str]:
        """Return warnings of what the shareable features lack, for the rows' owner."""
        return ()

    def inherited(self, kind: str) -> Encoding | None:
        """Return the encoding of the model that --init names, if no second fit would give the same one."""
        encoding = self.spec.encoding_of_init(kind)
        return None if not encoding or self.can_fit_again(encoding) else encoding
