"""A site's own rows: their source, what may be told of its summary, and the dataset that they become under the plan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedminimax.config.catalog import SOURCES, TASKS
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset, Samples
from fedminimax.data.schema import Schema, Summary, Survey
from fedminimax.data.source import Site, Source
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.classes import without_rare_labels
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import survey_of
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.summaries import as_message, summary_in
from fedminimax.sites.wire import MalformedError
from fedminimax.tasks import Task
from fedminimax.utils.text import quoted, some


class OwnRows:
    def __init__(self, spec: DataSpec, site: str, hidden: Sequence[str] = ()) -> None:
        """`hidden` are the columns that the site keeps to itself."""
        self._spec = spec
        self._source: Source = SOURCES.load(kind_of(spec.dataset))(spec, Site(site, hidden, _read))
        self.count, self.findings = self._source.rows, self._source.findings
        self.layout = pb.Layout(**vars(self._source.layout))
        # Until the study's survey comes, it is that of sites which are all laid out like this one.
        self.pooling = self._source.pooling()(spec, Survey(self._source.layout))

    def summary(self, survey: pb.Survey) -> pb.Summary:
        if not self.pooling.has_fixed_columns and survey.layout != self.layout:
            raise MalformedError("a survey of other samples than this site's")
        self.pooling = self._source.pooling()(self._spec, survey_of(survey))
        self._exact = self._source.summarise(self.pooling.survey)
        self._check(self._exact)
        return as_message(self._spec.summariser.of_labels(self._exact))

    def without_rare_labels(self, noisy: pb.Summary) -> pb.Summary:
        return as_message(without_rare_labels(summary_in(noisy), self._exact, self._spec))

    def dataset(self, schema: Schema) -> Dataset:
        labels, is_multilabel = list(self._exact.labels), self._exact.is_multilabel
        codes = [] if is_multilabel else self.pooling.places_of(labels, schema.classes)
        unknown = [place for place, code in enumerate(codes) if code is None]
        for place in unknown:  # Under masks, the coordinator cannot tell a site that comes late.
            if self._exact.counts[:, place].sum() >= self._spec.summary.fewest_rows:
                label, known = quoted(labels[place]), some(map(quoted, schema.classes))
                raise InputError(
                    f"this site has the label {label}, and the study has {known}. Write its labels as these."
                )
        if list(schema.multilabel or ()) != (labels if is_multilabel else []):
            raise MalformedError("a plan that lacks one of this site's labels")
        if len(schema.target_moments) != len(self.pooling.targets) or not np.isfinite(schema.target_moments).all():
            raise MalformedError("a plan for other targets than this site's")
        dataset = _without_labels(self._source.encode(schema), unknown)
        return schema.relabelled(dataset, [code or 0 for code in codes])

    def _check(self, summary: Summary) -> None:
        label, fewest_rows = self._spec.columns.label, self._spec.summary.fewest_rows
        train, _, test = summary.sizes
        if not self.pooling.holds_classes(summary):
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
