"""A site's table. It is split, summarised and encoded as its file is in the simulation of a folder."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

from fedminimax.config import Config
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.settings import adapted
from fedminimax.data import Dataset, Samples
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION, by_role
from fedminimax.data.tabular import splits, training
from fedminimax.data.tabular.checks.all_checks import findings_at_site, targets_of
from fedminimax.data.tabular.encoding import Encoding, encode
from fedminimax.data.tabular.features import column_of, name_wild_cells
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.joined import Rows, check_columns, matched, usual_columns
from fedminimax.data.tabular.labels import UNLABELLED, label_keys
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.data.tabular.missing import by_column
from fedminimax.data.tabular.noisy import tallies_of, values_under
from fedminimax.data.tabular.purposes import purposes_of
from fedminimax.data.tabular.summaries import summarise
from fedminimax.data.tabular.table import Reading, find_column
from fedminimax.data.tabular.words import by_value, tidied
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.site.rows import check_size, class_codes, label_counts
from fedminimax.utils.text import quoted

# Labels are named however rare they are. With more rare ones than this, the column holds something else.
MOST_RARE_LABELS = 10


class TableRows:
    def __init__(self, config: Config, own: Config, site: str) -> None:
        self._config, self._site, self._reading = adapted(config, dataset=own.dataset), site, Reading.of(config)
        (table,) = read_tables(Path(own.dataset), self._reading)
        hidden = {find_column(typed, list(table.columns), "--drop-columns") for typed in own.drop_columns}
        self._table = replace(table, columns={name: c for name, c in table.columns.items() if name not in hidden})
        if len(self._table.columns) < 2:
            raise InputError(f"{table.name} has no label and feature apart. Check --dataset, or give --delimiter.")
        self.layout = pb.Layout(names=usual_columns([self._table])[1], has_header=table.has_header)

    def summary(self, survey: pb.Survey) -> pb.Summary:
        config, names, named = self._config, list(survey.layout.names), survey.layout.has_header
        table, purposes = matched(self._table, names, named, [names]), purposes_of(config, names, survey.elsewhere)
        check_columns(table, dict.fromkeys([*purposes.candidates, purposes.label]), "the study has")
        tests = training.read_test_tables(config, self._reading, replace(table, has_header=named), names, purposes)
        self._rows = rows = Rows([table, *tests], by_column(self._reading, [*names, *survey.elsewhere], [table]))

        keys = label_keys(rows.known(purposes.label), self._reading.missing)
        strata = keys.rank("dense").cast(pl.Int64).fill_null(0).to_numpy() + UNLABELLED
        spellings = by_value(rows.text(purposes.label), tidied).set(keys.is_null(), None)
        self._labels = spellings.drop_nulls().unique().sort().to_list()
        self._codes = spellings.rank("dense").cast(pl.Int64).fill_null(0).to_numpy() + UNLABELLED
        self._check_labels(purposes.label)
        groups = splits.groups_in(rows.known(purposes.group)) if purposes.group else None
        given = training.own_split(rows, purposes.split, strata, rows.files > 0)
        self._split = splits.split_rows(config, strata, np.full(len(rows), self._site), groups, given)
        roles = self._split.roles
        check_size(int((roles == TRAIN).sum()), int((roles == TEST).sum()), config)

        counts = (
            np.bincount(self._codes[roles == role], minlength=len(self._labels)) for role in (TRAIN, VALIDATION, TEST)
        )
        summary = pb.Summary(labels=label_counts(self._labels, np.stack(list(counts)), config))
        if covers_statistics(config):
            for name in purposes.candidates:  # A stray word among numbers is refused, as in any study.
                column_of(rows, name, roles != splits.UNUSED, purposes.categorical, purposes.numeric)
            weights = np.ones(int((roles == TRAIN).sum()))
            for name, tally in tallies_of(rows, purposes, roles == TRAIN, weights, config).items():
                summary.columns.add(name=name, tally=vars(tally) | {"sums": tally.sums.flatten()})
            return summary
        for name in purposes.candidates:
            column, forced = column_of(rows, name, roles != splits.UNUSED, purposes.categorical, purposes.numeric)
            told = summarise(column, roles == TRAIN, forced, config)
            fields = vars(told) | {"bins": [each._asdict() for each in told.bins]}
            summary.columns.add(name=name, kind=column.kind if told.present else "", **fields)
        return summary

    def dataset(self, classes: tuple[str, ...], encoding: Encoding | None) -> Dataset:
        assert encoding is not None
        rows, used = self._rows, self._split.roles != splits.UNUSED
        values = [values_under(column, rows, used) for column in encoding["columns"]]
        inputs = encode(encoding["columns"], values, int(used.sum()))
        labels = torch.from_numpy(class_codes(self._labels, classes, is_table=True)[self._codes[used]])
        train, validation, test = by_role(Samples(inputs, labels), self._split.roles[used])
        encoding = encoding | {"reading": training.how_written(rows, self._table, self._config)}
        warnings = (*rows.warnings(), *self._split.warnings)
        if self._config.scaling == "robust":
            warnings += tuple(name_wild_cells(rows, used, encoding["columns"], values))
        targets = {encoding["label"]: targets_of(labels.numpy(), classes, self._config.positive)}
        warnings += tuple(findings_at_site(list(zip(encoding["columns"], values, strict=True)), targets))
        return Dataset(train, test, classes, validation, self._split.own_test, encoding, warnings=warnings)

    def _check_labels(self, column: str) -> None:
        counts = np.bincount(self._codes[self._codes != UNLABELLED])
        if not 0 < len(counts) <= MOST_CLASSES or (counts < self._config.fewest_rows).sum() > MOST_RARE_LABELS:
            raise RefusalError(
                f"the study's label is {quoted(column)}, which holds no classes at this site, so its values are not "
                "told. Have the coordinator name another with --label."
            )
