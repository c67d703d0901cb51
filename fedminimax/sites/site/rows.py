"""A site's own rows: their source, what may be told of its summary, and the dataset that they become under the plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedminimax.config.catalog import SOURCES, TABULAR, TASKS
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset, Samples
from fedminimax.data.pooling import targets_in
from fedminimax.data.schema import Schema, Summary
from fedminimax.data.source import Site, Source
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.labels import classes_of
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.data.tabular.purposes import purposes_of
from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import with_earlier_rows
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import layout_of
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.site.shared_summary import Holdings
from fedminimax.sites.summaries import as_message
from fedminimax.sites.wire import MalformedError
from fedminimax.tasks import Task
from fedminimax.utils.text import quoted, some

# With more rare labels than this, the column holds something else.
MOST_RARE_LABELS = 10


class OwnRows:
    def __init__(self, spec: DataSpec, site: str, hidden: Sequence[str] = ()) -> None:
        """`hidden` are the columns that the site keeps to itself."""
        self._spec, self._kind = spec, kind_of(spec.dataset)
        self._source: Source = SOURCES.load(self._kind)(with_earlier_rows(spec), Site(site, hidden, _read))
        self.layout = pb.Layout(**vars(self._source.layout))

    def summary(self, survey: pb.Survey) -> pb.Summary:
        if self._kind != "table" and survey.layout != self.layout:
            raise MalformedError("a survey of other samples than this site's")
        self._exact = summary = self._source.summarise(layout_of(survey.layout), list(survey.elsewhere))
        self._check(summary)
        if self._spec.noise:
            return as_message(summary.with_noise(self._spec.privacy.for_labels()))
        return as_message(summary.without_small_counts(self._spec.summary.fewest_rows))

    def holdings(self, summary: Summary, survey: pb.Survey) -> Holdings:
        """`summary` is the one that the site has made for this survey."""
        spec, layout, is_table = self._spec, layout_of(survey.layout), self._kind == "table"
        purposes = purposes_of(spec.columns, list(layout.names), survey.elsewhere) if is_table else None
        return Holdings(
            summary,
            folds_labels=self._kind in TABULAR,
            has_fixed_columns=is_table,
            targets=targets_in(layout, purposes, spec),
            positive=spec.columns.positive,
            fewest_rows=spec.summary.fewest_rows,
        )

    def dataset(self, schema: Schema) -> Dataset:
        labels, is_multilabel = list(self._exact.labels), self._exact.is_multilabel
        codes = [] if is_multilabel else classes_of(labels, schema.classes, self._kind in TABULAR)
        unknown = [place for place, code in enumerate(codes) if code is None]
        for place in unknown:  # Under masks, the coordinator cannot tell a site that comes late.
            if self._exact.counts[:, place].sum() >= self._spec.summary.fewest_rows:
                label, known = quoted(labels[place]), some(map(quoted, schema.classes))
                raise InputError(
                    f"this site has the label {label}, and the study has {known}. Write its labels as these."
                )
        if list(schema.multilabel or ()) != (labels if is_multilabel else []):
            raise MalformedError("a plan that lacks one of this site's labels")
        has_numbers = self._spec.columns.needs.label == "number"
        targets = math.prod(self.layout.target_shape) if has_numbers else 0
        if len(schema.target_moments) != targets or not np.isfinite(schema.target_moments).all():
            raise MalformedError("a plan for other targets than this site's")
        dataset = _without_labels(self._source.encode(schema), unknown)
        return schema.relabelled(dataset, [code or 0 for code in codes])

    def _check(self, summary: Summary) -> None:
        label, fewest_rows = self._spec.columns.label, self._spec.summary.fewest_rows
        train, _, test = summary.sizes
        rare = (summary.counts.sum(0) < fewest_rows).sum()
        has_classes = len(summary.labels) <= MOST_CLASSES and rare <= MOST_RARE_LABELS
        if self._kind in TABULAR and not (summary.is_multilabel or has_classes):
            raise RefusalError(
                f"the study's label is {quoted(label or 'the usual column')}, which holds no classes at this "
                "site, so its values are not told. Have the coordinator name another with --label."
            )
        if train < fewest_rows or not test:
            raise InputError(
                f"the site has {train} training and {test} test rows. It needs a test row, and {fewest_rows} "
                "training rows (--fewest-rows) to hide each among. Add rows."
            )


def _without_labels(dataset: Dataset, places: Sequence[int]) -> Dataset:
    """Leave out the few rows whose labels the study has no class for."""
    if not places:
        return dataset

    def kept(part: Samples) -> Samples:
        return part.select(np.flatnonzero(~np.isin(part.labels.numpy(), places)))

    train, test = kept(dataset.train), kept(dataset.test)
    validation = dataset.validation and kept(dataset.validation)
    labels = some(quoted(dataset.classes[place]) for place in places)
    if not (train and test):
        raise InputError(f"the study has no class {labels}, and this site has too few other rows. Check its labels.")
    warnings = (*dataset.warnings, f"the study has no class {labels}, so those rows are left out.")
    return replace(dataset, train=train, validation=validation or None, test=test, warnings=warnings)


def _read(spec: DataSpec) -> Dataset:
    return load_class(TASKS, spec.columns.task, Task).read(spec)
