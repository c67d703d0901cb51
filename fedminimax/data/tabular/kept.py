"""Keeping the split of --init for tables and LIBSVM files, whose rows are split before they are encoded."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedminimax.data.group_matching import Groups
from fedminimax.data.kept_split import Encoded, SplitRows, kept_roles
from fedminimax.data.labels import Labelled
from fedminimax.data.seen_rows import SeenRows, sketched
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import Names
from fedminimax.data.tabular.centuries import reading_for
from fedminimax.data.tabular.encoding import Encoding, encode
from fedminimax.data.tabular.features import values_under
from fedminimax.data.tabular.group_names import group_column_of, name_digests
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.listed_images import read_listed
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.splits import Split


def of_table(spec: DataSpec, split: Split, rows: Rows, purposes: Purposes, labelled: Labelled, groups: Names) -> Split:
    def inputs_under(run: SeenRows) -> Tensor | None:
        if purposes.image and len(run.shape) == 3 and run.shape[0] in (1, 3):
            return read_listed(rows, purposes.image, split.used, spec.images, run.shape)[0]
        columns = (run.encoding or {}).get("columns")
        if not (run.encoding and columns) or any(column["name"] not in rows.tables[0].columns for column in columns):
            return None
        as_in_run = Rows(rows.tables, reading_for(run.encoding, rows.reading))
        values = (values_under(column, as_in_run, split.used) for column in columns)
        return encode(columns, values, int(split.used.sum()))

    def encoded_as_by(run: SeenRows) -> Encoded | None:
        if (inputs := inputs_under(run)) is None:
            return None
        column = group_column_of(run, list(rows.tables[0].columns)) or purposes.group
        named = Groups.of(name_digests(rows.known(column))[split.used], inputs) if column else None
        return sketched(inputs), named

    return _kept(spec, split, labelled, groups, encoded_as_by)


def of_libsvm(spec: DataSpec, split: Split, labelled: Labelled, inputs_under: Callable[[Encoding], Tensor]) -> Split:
    def encoded_as_by(run: SeenRows) -> Encoded | None:
        if not run.encoding or run.encoding["kind"] != "libsvm":
            return None
        return sketched(inputs_under(run.encoding)[torch.from_numpy(split.used)]), None

    return _kept(spec, split, labelled, None, encoded_as_by)


def _kept(
    spec: DataSpec, split: Split, labelled: Labelled, groups: Names, encoded_as_by: Callable[[SeenRows], Encoded | None]
) -> Split:
    if not spec.earlier:
        return split
    rows = SplitRows(split.roles, split.own_test, labelled.strata, labelled.stratum_names, groups, encoded_as_by)
    kept = kept_roles(spec, rows)
    return replace(split, roles=kept.roles, warnings=split.warnings + kept.warnings, may_flatter=kept.may_flatter)
