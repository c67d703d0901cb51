"""A site's own rows: their source, what may be told of its summary, and the dataset that they become under the plan."""

import math
from collections.abc import Sequence

import numpy as np

from fedminimax.config.catalog import SOURCES, TABULAR, TASKS
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset
from fedminimax.data.schema import Schema, Summary
from fedminimax.data.source import Site, Source
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.labels import classes_of
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import with_earlier_rows
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import layout_of
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.summaries import as_message
from fedminimax.sites.wire import MalformedError
from fedminimax.tasks import Task
from fedminimax.utils.text import quoted, some

# Labels are named however rare they are. With more rare ones than this, the column holds something else.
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

    def dataset(self, schema: Schema) -> Dataset:
        labels, is_multilabel = list(self._exact.labels), self._exact.is_multilabel
        codes = [] if is_multilabel else classes_of(labels, schema.classes, self._kind in TABULAR)
        if None in codes:  # Under masks, the coordinator cannot tell a site that comes late.
            label, known = quoted(labels[codes.index(None)]), some(map(quoted, schema.classes))
            raise InputError(f"this site has the label {label}, and the study has {known}. Write its labels as these.")
        if list(schema.multilabel or ()) != (labels if is_multilabel else []):
            raise MalformedError("a plan that lacks one of this site's labels")
        has_numbers = self._spec.columns.needs.label == "number"
        targets = math.prod(self.layout.target_shape) if has_numbers else 0
        if len(schema.target_moments) != targets or not np.isfinite(schema.target_moments).all():
            raise MalformedError("a plan for other targets than this site's")
        return schema.relabelled(self._source.encode(schema), [code for code in codes if code is not None])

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


def _read(spec: DataSpec) -> Dataset:
    return load_class(TASKS, spec.columns.task, Task).read(spec)
