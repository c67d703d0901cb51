"""What every kind of data does: it gives a dataset, takes part in a study, and encodes new rows for a trained model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.config.specs import Spec
from fedminimax.data.dataset import TARGET, Dataset, Indices
from fedminimax.data.images.decoding import Shape
from fedminimax.data.labels import Labelled
from fedminimax.data.schema import ROLES, Layout, Schema, Summary, Survey
from fedminimax.data.specs import DataSpec, ImageSpec, Reading
from fedminimax.errors import InputError
from fedminimax.utils.inputs import Part

if TYPE_CHECKING:
    import polars as pl

    from fedminimax.data.summaries.pooling import Pooling
    from fedminimax.data.tabular.new_rows import ChosenRows

Encoding = dict[str, Any]
Flags = NDArray[np.bool_]

# The column that holds the labels of data that has no columns of its own.
LABEL = "label"


@dataclass(frozen=True)
class Site:
    name: str
    # The columns that it keeps to itself.
    hidden: Sequence[str]
    # Reads a dataset as the study's task does.
    read: Callable[[DataSpec], Dataset]
    # If its table has grown since an earlier study, the labelled rows that it had then. 0 reads them all.
    first_rows: int = 0


@dataclass(frozen=True)
class Inputs:
    # What identifies each row to the user.
    cells: "pl.DataFrame"
    # As `Samples.values`.
    values: Tensor
    warnings: list[str]
    # The settings that had an effect.
    settings: Collection[str] = ()
    # Where rows share a sample, each row's.
    samples: Indices | None = None
    # Which of the data's rows these are, in words, if it has a test set of its own.
    part: str = ""
    # If the rows are a table's, this reads its further columns as training would.
    table: "ChosenRows | None" = None


@dataclass(frozen=True, kw_only=True)
class NewRows(Spec):
    """A file or folder to encode as a trained model's rows were."""

    path: Path
    # Rows from Python, of which `path` is then only the name.
    objects: Any = None
    reading: Reading
    images: ImageSpec
    image_column: str
    # Marks the rows to read, given the cells of all.
    choose: Callable[["pl.DataFrame"], Flags] | None = None
    # Whether the cells must hold the rows' labels.
    labelled: bool = False
    # Whether these are a site's rows, which may lack a column.
    may_lack: bool = False
    # The columns that are not to be read.
    hidden: Sequence[str] = ()
    # The rest is what the model was trained on.
    encoding: Encoding | None
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    parts: Sequence[Part] = ()
    multilabel: Sequence[str] = ()
    run_dataset: str = ""
    run_image_root: str = ""

    @property
    def image_shape(self) -> Shape:
        shape = self.shape
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(f"the model takes arrays of shape {shape}, not images. Give an .npz that holds them as x.")
        return shape

    def select(self, columns: Mapping[str, Any]) -> tuple["pl.DataFrame", Flags]:
        """All the rows' cells, and which rows are chosen."""
        import polars as pl  # Training on arrays starts sooner without it.

        cells = pl.DataFrame(columns)
        return cells, self.choose(cells) if self.choose else np.ones(len(cells), bool)

    def among(self, columns: Mapping[str, Any], values: Tensor) -> tuple["pl.DataFrame", Tensor]:
        """The chosen rows' cells and values."""
        cells, chosen = self.select(columns)
        return (cells, values) if chosen.all() else (cells.filter(chosen), values[np.flatnonzero(chosen)])


class Source(ABC):
    """A kind of data. An instance is made from a `DataSpec` and a `Site`, and holds that site's rows."""

    # The newest format of an encoding of this kind.
    format = 1
    # Whether `read` applies --folds and --validation-share, as it must if an encoding is fitted on training rows.
    splits_itself = False
    layout = Layout()
    # How many rows a site has, if that is known before they are summarised.
    rows = 0

    @classmethod
    @abstractmethod
    def read(cls, spec: DataSpec) -> Dataset:
        """Rows that are all the data."""

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        raise InputError(f"a trained model cannot read {new.path.name}. Save its rows as x in an .npz.")

    @abstractmethod
    def summarise(self, survey: Survey) -> Summary:
        """Split the rows, and return what may be told of them. Only the labels' counts are still exact."""

    @abstractmethod
    def encode(self, schema: Schema) -> Dataset:
        """The rows as the model's inputs, still in the classes of their own summary."""

    def findings(self, known: Sequence[Encoding]) -> list[str]:
        """Return what a site's dry run finds odd in the summarised rows. `known` are the study's columns, if any."""
        return []

    @classmethod
    def pooling(cls) -> type["Pooling"]:
        """Return the way in which sources of this kind that lie apart agree."""
        from fedminimax.data.summaries.pooling import Pooling  # It imports polars.

        return Pooling


def with_targets(summary: Summary, targets: NDArray[np.float64], spec: DataSpec, column: str = "") -> Summary:
    """Add what a site tells of its training rows' `targets`. `column` is the label, if the rows are a table's."""
    from fedminimax.data.summaries.targets import MOST_TARGETS, by_name  # It imports polars.

    if (count := targets[0].size) > MOST_TARGETS:
        raise InputError(f"a row has {count:,} targets, and sites agree on at most {MOST_TARGETS:,}. Keep fewer.")
    return spec.summariser.with_targets(summary, by_name(targets, column))


class ArraySource(Source):
    """Rows that need no fitted encoding, such as arrays, folders of images and logs."""

    def __init__(self, spec: DataSpec, site: Site) -> None:
        data = self._dataset = site.read(spec)
        self._spec, train = spec, data.train
        if train.parts or train.fields.keys() - {TARGET} or data.lacks_labels or train.dtype == torch.int64:
            raise InputError(
                "sites agree on rows of floats or pixels with a label each. Simulate integer or named inputs, "
                "weights, further fields and rows without a label."
            )
        if data.has_targets and spec.columns.needs.label != "number":
            # Each site would decide by its own labels, and one whose numbers are all whole would find classes.
            raise InputError(
                'the labels are numbers, and sites must all know that. Give the task label_kind = "number".'
            )
        self.rows = len(train) + len(data.validation or ()) + len(data.test)
        is_pixels = train.dtype == torch.uint8
        self.layout = Layout(shape=train.shape, is_pixels=is_pixels, target_shape=tuple(train.targets.shape[1:]))

    def summarise(self, survey: Survey) -> Summary:
        data = self._dataset
        parts = [part.labels.numpy() if part else np.empty(0, int) for part in (data.train, data.validation, data.test)]
        labelled = Labelled(np.concatenate(parts), data.classes, data.multilabel)
        summary = Summary.of(labelled, np.repeat(ROLES, list(map(len, parts))))
        if self._spec.fits_scale:
            from fedminimax.data.summaries.inputs import InputColumns  # It imports polars.

            columns = InputColumns(data.train.shape, self._spec)
            summary = columns.added_to(summary, data.train, np.arange(len(data.train)))
        return with_targets(summary, data.train.targets.numpy(), self._spec) if data.has_targets else summary

    def encode(self, schema: Schema) -> Dataset:
        return self._dataset
