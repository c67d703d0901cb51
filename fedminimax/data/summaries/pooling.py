"""How sources that lie apart agree: on their layout, on what their summaries hold, and on what those add up to."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedminimax.config.catalog import SOURCES
from fedminimax.data.dataset import Dataset, Indices, Moments
from fedminimax.data.schema import RARE_GROUP, Layout, Summary, Survey
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries import classes, group_sketch
from fedminimax.data.summaries.columns import RARE
from fedminimax.data.summaries.descriptions import Asked, Description
from fedminimax.data.summaries.inputs import LISTED_SHAPE, InputColumns
from fedminimax.data.summaries.summariser import Summariser
from fedminimax.data.summaries.tallies import HIDDEN
from fedminimax.data.summaries.targets import moments_in, target_names
from fedminimax.data.tabular import subgroups
from fedminimax.data.tabular.checks.all_checks import findings_in_summaries, first_few
from fedminimax.data.tabular.checks.spellings import unlike_sites
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.features import Fitted, kept_and_dropped
from fedminimax.data.tabular.labels import classes_of
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.errors import InputError
from fedminimax.utils.text import shown, some

# With more rare labels than this, the column holds something else.
MOST_RARE_LABELS = 10
# Stands for the sum of the other sites, beside one site's own summary.
OTHERS = "the rest of the study"


@dataclass(frozen=True)
class Pooled:
    """What the sites' summaries add up to."""

    classes: Sequence[str]
    # For each source, [roles, classes].
    counts: dict[str, Indices]
    # The names of several labels.
    labels: Sequence[str]
    # The encoding of each column that is kept, and the reason for each that is not. Of arrays or images, their scale.
    columns: list[Encoding]
    dropped: dict[str, str]
    # The shape in which the images that a table lists are read.
    shape: Sequence[int]
    subgroups: Mapping[str, int]
    target_moments: Sequence[Moments]
    warnings: list[str]


class Pooling:
    """All that a study needs to know of a kind of data. This class serves rows that need no fitted encoding."""

    # Whether the rows are cells as people write them, to which an encoding is fitted.
    has_columns: ClassVar[bool] = False
    # Whether every site has the same columns. Otherwise a site names only those that it has.
    has_fixed_columns: ClassVar[bool] = False

    def __init__(self, spec: DataSpec, survey: Survey) -> None:
        self.spec, self.survey = spec, survey

    @classmethod
    def check_site(cls, dataset: str) -> None:
        """Refuse a --dataset of this kind that cannot be the rows of one site."""

    @classmethod
    def can_have(cls, layout: Layout) -> bool:
        """Whether any data of this kind has this layout."""
        return bool(layout.shape)

    @classmethod
    def survey_of(cls, layouts: Mapping[str, Layout], spec: DataSpec) -> tuple[str, Survey]:
        """Return a site whose layout is that of most, and the survey that goes by it."""
        usual = commonest(layouts)
        return usual, Survey(layouts[usual])

    @property
    def label(self) -> str:
        """The column that holds the label, if the rows have named columns."""
        return ""

    @property
    def image(self) -> str:
        """The column that lists images, if any."""
        return ""

    @property
    def withheld(self) -> dict[str, str]:
        """The columns that the settings keep from the model, each with the reason."""
        return {}

    @property
    def targets(self) -> list[str]:
        """The names of the targets in every summary. There are none unless the labels are numbers."""
        is_number = self.spec.columns.needs.label == "number"
        return target_names(self.survey.layout.target_shape, self.label) if is_number else []

    @property
    def inputs(self) -> InputColumns:
        """The columns that stand for arrays or images, where the study fits their scale."""
        return InputColumns(LISTED_SHAPE if self.image else self.survey.layout.shape, self.spec)

    @property
    def input_names(self) -> list[str]:
        return self.inputs.names if self.spec.fits_scale else []

    def describe_label(self) -> str:
        """Say which label a study has chosen, if it has a choice. The descriptions need no survey."""
        return ""

    def describe_layout(self) -> str:
        """Say what a site tells before its summary."""
        return "the shape of a sample"

    def describe_outline(self) -> str:
        """Say what no mask hides of a site's summary, beside the size of each split."""
        return "the shape of a sample"

    def describe_summary(self, has_masks: bool) -> list[Description]:
        spec = self.spec
        asked = Asked(
            needs=spec.columns.needs,
            has_columns=self.has_columns and not spec.columns.image_column,
            has_fixed_columns=self.has_fixed_columns,
            fits_scale=spec.fits_scale,
            may_have_several_labels="," in spec.columns.label or not self.has_fixed_columns,
            scaling=spec.summary.scaling,
            fewest_rows=spec.summary.fewest_rows,
            has_masks=has_masks,
        )
        return spec.summariser.describe(asked)

    def show_layout(self) -> str:
        """Return the lines that show a site the names that it is about to tell."""
        return ""

    def mismatch(self, site: str, layout: Layout, usual: str) -> str:
        """Say how a site's layout does not fit the survey, which goes by `usual`. It is empty if it fits."""
        wanted = self.survey.layout
        if layout.target_shape != wanted.target_shape:
            own, theirs = (str(("rows", *each.target_shape)).replace("'", "") for each in (layout, wanted))
            return f"{site} has y of shape {own}, and {usual} of {theirs}. Prepare them alike."
        own, theirs = (f"{'uint8' if each.is_pixels else 'float'} {tuple(each.shape)}" for each in (layout, wanted))
        return f"{site} has samples of {own}, and {usual} of {theirs}. Prepare them alike." if own != theirs else ""

    def layout_warnings(self, layouts: Mapping[str, Layout]) -> list[str]:
        """Say what the sites lack whose layouts fit the survey."""
        return []

    def is_feature(self, name: str) -> bool:
        """Whether a summary may have this column though no layout names it."""
        return False

    def columns_asked(self, told: Iterable[str]) -> list[str]:
        """Return the columns and targets that a summary must have, given those that it has."""
        return [*filter(self.is_feature, dict.fromkeys(told)), *self.input_names, *self.targets]

    def holds_classes(self, summary: Summary) -> bool:
        """Whether a site's labels are classes, and not values that would give its rows away."""
        rare = (summary.counts.sum(0) < self.spec.summary.fewest_rows).sum()
        are_few = len(summary.labels) <= MOST_CLASSES and rare <= MOST_RARE_LABELS
        return are_few or summary.is_multilabel or not self.has_columns

    def places_of(self, labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
        """Return the class of each of a site's labels, or None."""
        return classes_of(labels, classes, self.has_columns)

    def counts_in(self, summary: Summary, names: Sequence[str]) -> Indices:
        """Return a site's rows as [roles, classes], without those of any other class."""
        own, counts = classes.by_class(summary), np.zeros((len(summary.counts), len(names)), np.int64)
        places = classes_of(own.labels, names, self.has_columns and not summary.is_multilabel)
        for place, rows in zip(places, own.counts.T, strict=True):
            if place is not None:
                counts[:, place] += rows
        return counts

    def common_shape(self, summaries: Sequence[Summary]) -> list[int]:
        """Return the shape in which all sites read the images that they list, if they list any."""
        if not self.image:
            return []
        sizes, side = {tuple(each.shape[1:]) for each in summaries}, self.spec.images.fallback_side
        return [max(each.shape[0] for each in summaries), *(sizes.pop() if len(sizes) == 1 else (side, side))]

    def fit(self, summaries: Mapping[str, Summary]) -> Fitted:
        """Return the encoding of each column, or why it is left out."""
        return {}

    def added_up(self, summaries: Mapping[str, Summary]) -> Pooled:
        """`summaries` are by the sites' names."""
        targets = self.targets
        moments = [moments_in(list(summaries.values()), name) for name in targets]
        summaries = {site: _without(targets, summary) for site, summary in summaries.items()}
        told = list(summaries.values())
        columns, dropped = kept_and_dropped(self.fit(summaries))

        labels = Counter(map(classes.several_labels, told)).most_common(1)[0][0]
        for site, summary in summaries.items():
            if mismatch := classes.other_labels(site, summary, labels):
                raise InputError(mismatch)
        classed = {site: classes.by_class(summary) for site, summary in summaries.items()}
        is_written, label = self.has_columns and not (labels or targets), self.label or "the first field"
        is_written &= not self.spec.columns.needs.generates
        names = classes.written_classes(label, classed, self.spec) if is_written else classes.joined_classes(classed)
        counts = {site: self.counts_in(summary, names) for site, summary in summaries.items()}

        warnings = list(classes.spelling_warnings(label, names, counts)) if is_written else []
        warnings += _column_warnings(columns, summaries)
        groups = subgroups.added_up(each.subgroups for each in told)
        if sketches := [each.group_sketch for each in told if each.group_sketch]:
            groups = group_sketch.sizes_from(sketches, groups)
        groups = groups and {RARE_GROUP: 0, **groups}
        shape = self.common_shape(told)
        if self.spec.fits_scale:
            columns = self.inputs.fit(told)[: shape[0] if shape else None]
        return Pooled(names, counts, labels, columns, dropped, shape, groups, moments, warnings)

    def columns_of_init(self, own: list[Encoding]) -> list[Encoding]:
        """Return the columns of the model that --init names, if they are to take the place of `own`."""
        return []

    def with_inputs_of_init(self, pooled: Pooled) -> Pooled:
        if not (columns := self.columns_of_init(pooled.columns)):
            return pooled
        names = {column["name"] for column in columns}
        unused = {column["name"]: "no input of --init" for column in pooled.columns}
        dropped = {name: reason for name, reason in (pooled.dropped | unused).items() if name not in names}
        known = {column["name"]: column.get("values", ()) for column in columns}
        for column in pooled.columns:
            new = [value for value in column.get("values", ()) if value not in known.get(column["name"], [value])]
            if new:
                dropped[f"{column['name']}: {some(new, 3)}"] = "new since --init, which has no input for it"
        return replace(pooled, columns=columns, dropped=dropped)

    def trial_columns(self) -> list[Encoding] | None:
        """Return made-up columns on which to try a model, or None if only the summaries tell its inputs' size."""
        return [] if self.survey.layout.shape else None

    def encoding(self, columns: list[Encoding], label: str, image: str) -> tuple[Encoding | None, tuple[int, ...]]:
        """Return the encoding of a study that has agreed on these columns, and the shape of a row under it."""
        return None, tuple(self.survey.layout.shape)

    def with_description(self, dataset: Dataset, source: str, dropped: Mapping[str, str]) -> Dataset:
        """Add the lines that a coordinator prints of its sites' data."""
        return dataset


def pooling_for(kind: str) -> type[Pooling]:
    return SOURCES.load(kind).pooling()


def commonest(values: Mapping[str, Hashable]) -> str:
    """Return the first site with the commonest value."""
    counts = Counter(values.values())
    return max(values, key=lambda site: counts[values[site]])


def check_some_are_kept(fitted: Fitted, summariser: Summariser, how_to_keep: str = "") -> None:
    """`how_to_keep` is the advice for columns that were left out for another reason than too few rows."""
    kept, dropped = kept_and_dropped(fitted)
    if not kept:
        reasons = some(f"{shown(name)} ({reason})" for name, reason in dropped.items()) or "none is common"
        lacks_rows = not how_to_keep or {RARE, HIDDEN} & set(dropped.values())
        fix = summariser.advice if lacks_rows else how_to_keep
        raise InputError(f"no column is left to learn from: {reasons}. {fix}")


def _without(names: Sequence[str], summary: Summary) -> Summary:
    columns = {name: column for name, column in summary.columns.items() if name not in names}
    tallies = {name: tally for name, tally in summary.tallies.items() if name not in names}
    return replace(summary, columns=columns, tallies=tallies)


def _column_warnings(columns: Sequence[Encoding], summaries: Mapping[str, Summary]) -> list[str]:
    """Warn of sites that seem to write a column in other units, or with a number for no value."""
    found: list[str] = []
    for column in columns:
        told = {name: own.columns.get(column["name"]) for name, own in summaries.items()}
        found += findings_in_summaries(column, {name: own.bins for name, own in told.items() if own})
        if OTHERS not in told:  # A masked site goes by the model's categories, since the sum lacks its own.
            found += unlike_sites(column["name"], {name: own.categories for name, own in told.items() if own})
    return first_few(found)
