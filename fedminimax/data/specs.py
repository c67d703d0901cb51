"""What the settings say of the data. They stand together here, since the readers are imported only when used."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedminimax.config.catalog import TASKS, is_hub_name
from fedminimax.config.input_scaling import fits_scale, may_be_points
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.specs import Spec
from fedminimax.config.starting import facts_of
from fedminimax.config.user_code import load_part
from fedminimax.data.needs import RowNeeds
from fedminimax.privacy.mechanism import PrivacySpec

if TYPE_CHECKING:
    from fedminimax.data.seen_notes import Gap
    from fedminimax.data.seen_rows import SeenRows
    from fedminimax.data.summaries.summariser import Summariser

DEFAULT_SIDE, TIMM_SIDE = 64, 224


@dataclass(frozen=True, kw_only=True)
class Reading(Spec):
    """The flags that say how files are written, and what other files have shown."""

    missing: Sequence[str]
    recode: Sequence[str]
    header: str
    delimiter: str
    decimal: str
    date_order: str
    centuries: str
    cell_rules: int
    text_encoding: str
    sheet: str
    whole_files: bool
    # Keys of the column names to expect, and folded values that are known to be no names.
    known_names: Collection[str] = ()
    known_values: Collection[str] = ()
    # How the training file was written. It counts only where neither a flag nor the file itself decides.
    remembered: Mapping[str, Any] = field(default_factory=dict)
    # What means missing in one column only, by the column's name.
    missing_in: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ColumnSpec(Spec):
    """What the columns are for: what the user has typed, and what the task needs."""

    label: str
    positive: Sequence[str | int]
    client_column: str
    group_column: str
    split_column: str
    image_column: str
    drop_columns: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    task: str
    needs: RowNeeds
    time_column: str
    time_format: str
    conventions: int

    @classmethod
    def of(cls, config: Any, **resolved: Any) -> Self:
        return super().of(config, needs=load_part(TASKS, config.task).row_needs(config), **resolved)

    @property
    def has_sides(self) -> bool:
        """Whether the classes are divided into positive and negative."""
        return self.needs.has_sides or bool(self.positive)


@dataclass(frozen=True, kw_only=True)
class SummarySpec(Spec):
    fewest_rows: int
    scaling: str
    # Whether the date of an event is an input itself. Under a split by time, every test row's is later than training's.
    date_levels: bool = False
    # Whether a histogram counts every value that enough rows share by itself, and not only those that fill a cell.
    tells_repeats: bool = False

    @classmethod
    def of(cls, config: Any, **resolved: Any) -> Self:
        return super().of(config, date_levels=config.cell_rules > 1 and not config.time_column, **resolved)


@dataclass(frozen=True, kw_only=True)
class ImageSpec(Spec):
    image_size: int
    image_root: str
    pixel_range: Sequence[float]
    whole_files: bool
    cache_dir: str
    model: str | Callable[..., Any]
    # Whether to refuse a range that no file can honour. One that an earlier run brings along is only a default.
    insists_on_range: bool = False

    @property
    def fallback_side(self) -> int:
        """For images that are large or differ in size."""
        return TIMM_SIDE if is_hub_name(self.model) else DEFAULT_SIDE


@dataclass(frozen=True, kw_only=True)
class SplitSpec(Spec):
    folds: int | str
    fold: int
    validation_share: float
    dp: str
    statistics_epsilon: float

    @property
    def stratified(self) -> bool:
        """A private run's split is blind to labels, or one row's label would move other rows."""
        return not covers_statistics(self)


@dataclass(frozen=True, kw_only=True)
class DealSpec(Spec):
    partition: str
    partition_seed: int
    clients: int
    clients_per_round: int
    similarity: float
    concentration: float
    classes_per_client: int
    # The data may overrule a default, but not these settings.
    given: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class DataSpec(Spec):
    """What a source is opened with. It hands each step of its work that step's own spec."""

    dataset: str
    data_dir: str
    test_data: str
    imratio: float
    window: int
    train_rows: int
    standardise: bool
    # Whether a scale is fitted to the arrays or images, which the network then applies.
    fits_scale: bool
    strict: bool
    init: str
    keep_split: bool
    secure_aggregation: bool
    # The rows of the runs that --init goes back to.
    earlier: Sequence["SeenRows"] = ()
    # Whether their test rows stay test rows even where the usual split tests on nothing that was learnt.
    keeps_test_rows: bool = False
    # Those that have gone into --init without a record.
    gaps: Sequence["Gap"] = ()
    given: frozenset[str]
    reading: Reading
    columns: ColumnSpec
    summary: SummarySpec
    images: ImageSpec
    split: SplitSpec
    deal: DealSpec
    privacy: PrivacySpec

    @classmethod
    def of(cls, config: Any, **resolved: Any) -> Self:
        generates = load_part(TASKS, config.task).row_needs(config).generates
        fits = fits_scale(vars(config)) or (generates and may_be_points(vars(config)))
        return super().of(config, **{"fits_scale": fits} | resolved)

    @property
    def summariser(self) -> "Summariser":
        """The rule for what may be learnt from the training rows outside the training."""
        # Both bring polars, without which training on arrays starts sooner.
        from fedminimax.data.summaries.noisy import NoisySummariser
        from fedminimax.data.summaries.plain import PlainSummariser

        return NoisySummariser(self) if covers_statistics(self.privacy) else PlainSummariser(self)

    @property
    def scales_weights(self) -> bool:
        """Whether the rows' weights are divided by their mean. Under --dp, that would tell of all the rows."""
        return self.privacy.dp == "none"

    def for_a_new_run(self) -> Self:
        """Return the spec that also refuses a given setting whose fault shows only once the files are opened."""
        return replace(self, images=replace(self.images, insists_on_range="pixel_range" in self.given))

    def encoding_of_init(self, kind: str) -> dict[str, Any] | None:
        """Return the encoding of the model that --init names, if it is of this kind of data."""
        if not self.init or is_hub_name(self.init):
            return None
        encoding = facts_of(Path(self.init)).get("encoding") or {}
        return encoding if encoding.get("kind") == kind else None
