"""Keeping the split of --init for tables and LIBSVM files, whose rows are split before they are encoded."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.kept_split import SplitRows, kept_roles
from fedminimax.data.labels import Labelled
from fedminimax.data.seen_rows import SeenRows, input_digests
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import Names
from fedminimax.data.tabular.encoding import Encoding, encode
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.listed_images import read_listed
from fedminimax.data.tabular.noisy import values_under
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.splits import Split


def of_table(spec: DataSpec, split: Split, rows: Rows, purposes: Purposes, labelled: Labelled, groups: Names) -> Split:
    def digests_under(run: SeenRows) -> Indices | None:
        if purposes.image and len(run.shape) == 3 and run.shape[0] in (1, 3):
            return input_digests(read_listed(rows, purposes.image, split.used, spec.images, run.shape)[0])
        columns = (run.encoding or {}).get("columns")
        if not columns or any(column["name"] not in rows.tables[0].columns for column in columns):
            return None
        values = (values_under(column, rows, split.used) for column in columns)
        return input_digests(encode(columns, values, int(split.used.sum())))

    return _kept(spec, split, labelled, groups, digests_under)


def of_libsvm(spec: DataSpec, split: Split, labelled: Labelled, inputs_under: Callable[[Encoding], Tensor]) -> Split:
    def digests_under(run: SeenRows) -> Indices | None:
        if not run.encoding or run.encoding["kind"] != "libsvm":
            return None
        return input_digests(inputs_under(run.encoding))[split.used]

    return _kept(spec, split, labelled, None, digests_under)


def _kept(
    spec: DataSpec, split: Split, labelled: Labelled, groups: Names, digests_under: Callable[[SeenRows], Indices | None]
) -> Split:
    if not spec.earlier:
        return split
    rows = SplitRows(split.roles, split.own_test, labelled.labels, labelled.classes, groups, digests_under)
    roles, warnings = kept_roles(spec, rows)
    return replace(split, roles=roles, warnings=split.warnings + warnings)
