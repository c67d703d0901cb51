"""A site's own rows: their source, what may be told of its summary, and the dataset that they become under the plan."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.config import Config
from fedminimax.config.catalog import TASKS
from fedminimax.config.data_kinds import TABULAR, kind_of
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset
from fedminimax.data.schema import ArraySource, Schema, Source, Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.labels import classes_of
from fedminimax.data.tabular.libsvm import LibsvmSource
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.data.tabular.table import find_column
from fedminimax.data.tabular.training import TableSource
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import as_labels, layout_of
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.wire import MalformedError
from fedminimax.tasks import Task
from fedminimax.training.build import data_spec
from fedminimax.utils.text import quoted

# Labels are named however rare they are. With more rare ones than this, the column holds something else.
MOST_RARE_LABELS = 10


class OwnRows:
    def __init__(self, config: Config, own: Config, site: str, key: str) -> None:
        """`key` is that of a private study's noise."""
        self._config, self._kind = config, kind_of(own.dataset)
        spec = self._spec = replace(data_spec(config, key), dataset=own.dataset)
        if config.image_column and self._kind != "table":
            raise RefusalError("the study has --image-column, and the site's data is no table. Check its --dataset.")
        self._source: Source
        if self._kind == "table":
            self._source = _table(spec, own, site)
        elif self._kind == "libsvm":
            self._source = LibsvmSource(spec, site)
        else:
            self._source = ArraySource(load_class(TASKS, config.task, Task).read(spec))
        self.layout = pb.Layout(**vars(self._source.layout))

    def summary(self, survey: pb.Survey) -> pb.Summary:
        config = self._config
        if self._kind != "table" and survey.layout != self.layout:
            raise MalformedError("a survey of other samples than this site's")
        self._exact = summary = self._source.summarise(layout_of(survey.layout), list(survey.elsewhere))
        self._check(summary)
        if covers_statistics(config):
            summary = summary.with_noise(self._spec.privacy.for_labels())
        else:
            summary = summary.without_small_counts(config.fewest_rows)
        told = pb.Summary(shape=summary.shape, subgroups=summary.subgroups)
        for name, fields in summary.columns.items():
            told.columns.add(name=name, **fields)
        if summary.is_multilabel:
            told.labels.extend(as_labels([""], np.array(summary.sizes)[:, None]))
            told.negatives.extend(as_labels(summary.labels, summary.counts[..., 0]))
            told.positives.extend(as_labels(summary.labels, summary.counts[..., 1]))
        else:
            told.labels.extend(as_labels(summary.labels, summary.counts))
        return told

    def dataset(self, schema: Schema) -> Dataset:
        labels, is_multilabel = list(self._exact.labels), self._exact.is_multilabel
        codes = [] if is_multilabel else classes_of(labels, schema.classes, self._kind in TABULAR)
        if None in codes or list(schema.multilabel or ()) != (labels if is_multilabel else []):
            raise MalformedError("a plan that lacks one of this site's labels")
        return schema.relabelled(self._source.encode(schema), [code for code in codes if code is not None])

    def _check(self, summary: Summary) -> None:
        config, (train, _, test) = self._config, summary.sizes
        rare = (summary.counts.sum(0) < config.fewest_rows).sum()
        has_classes = len(summary.labels) <= MOST_CLASSES and rare <= MOST_RARE_LABELS
        if self._kind in TABULAR and not (summary.is_multilabel or has_classes):
            raise RefusalError(
                f"the study's label is {quoted(config.label or 'the usual column')}, which holds no classes at this "
                "site, so its values are not told. Have the coordinator name another with --label."
            )
        if train < config.fewest_rows or not test:
            raise InputError(
                f"the site has {train} training and {test} test rows. It needs a test row, and {config.fewest_rows} "
                "training rows (--fewest-rows) to hide each among. Add rows."
            )


def _table(spec: DataSpec, own: Config, site: str) -> TableSource:
    """Without the columns that the site keeps to itself."""
    (table,) = read_tables(Path(own.dataset), spec.reading)
    hidden = {find_column(typed, list(table.columns), "--drop-columns") for typed in own.drop_columns}
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in hidden})
    if len(table.columns) < 2:
        raise InputError(f"{table.name} has no label and feature apart. Check --dataset, or give --delimiter.")
    return TableSource(spec, [table], site)
