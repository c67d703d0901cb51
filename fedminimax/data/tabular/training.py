"""A table, or a folder of them, as a dataset. The rows are split first, so the encoding sees training rows only."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.privacy import covers_statistics
from fedminimax.data.dataset import Dataset, Indices, Samples
from fedminimax.data.noisy_labels import weights_as_dealt
from fedminimax.data.splitting import TEST, TRAIN, Names, by_role
from fedminimax.data.tabular import description, listed_images, missing, noisy, splits
from fedminimax.data.tabular.checks.all_checks import findings_in, targets_of
from fedminimax.data.tabular.encoding import FORMATS, Encoding, encode
from fedminimax.data.tabular.features import Features, Fitting, choose_features, fit_pooled, name_wild_cells
from fedminimax.data.tabular.files import read_tables, short_names
from fedminimax.data.tabular.joined import Rows, check_columns, check_no_others, matched, usual_columns
from fedminimax.data.tabular.label_columns import describe_labels, labels_of
from fedminimax.data.tabular.labels import UNLABELLED, check_answers, check_files_agree, label_warnings
from fedminimax.data.tabular.parsing import SETTING
from fedminimax.data.tabular.patients import check_patients
from fedminimax.data.tabular.purposes import Purposes, purposes_of
from fedminimax.data.tabular.summaries import fit_by_site
from fedminimax.data.tabular.table import Reading, Table
from fedminimax.data.tabular.words import name_key
from fedminimax.errors import InputError
from fedminimax.utils.text import counted, quoted, shown, some


def read_table(config: Config) -> Dataset:
    reading = Reading.of(config)
    sites = read_tables(Path(config.dataset), reading)
    usual, names = usual_columns(sites)
    sites = [matched(table, names, usual.has_header, [names]) for table in sites]
    elsewhere = sorted({name for table in sites for name in table.columns} - set(names))
    purposes = purposes_of(config, names, elsewhere)
    reading = missing.by_column(reading, [*names, *elsewhere], sites)
    for table in sites:
        special = filter(None, (purposes.client, purposes.group, purposes.split))
        check_columns(table, dict.fromkeys([*purposes.needed, *special]), f"{usual.name} has")
        check_no_others(table, {*names, *purposes.withheld, *(elsewhere if purposes.image else ())}, usual)
    rows = Rows(sites + read_test_tables(config, reading, usual, names, purposes), reading)
    is_test = rows.files >= len(sites)

    labels, classes, multilabel = labels_of(rows, purposes, config)
    if (config.task == "auc" or config.positive) and not multilabel:
        positive = description.named_classes(classes, config.positive)
        check_files_agree(labels, rows.files, [table.name for table in rows.tables], classes, positive)
    if config.strict and not multilabel:
        check_answers(purposes.label, classes, description.named_classes(classes, config.positive))
    owners, test_has_owners = _owners(config, rows, len(sites), purposes.client)
    groups = splits.groups_in(rows.known(purposes.group)) if purposes.group else None
    split = splits.split_rows(config, labels, owners, groups, own_split(rows, purposes.split, labels, is_test))
    used, training = split.roles != splits.UNUSED, split.roles == TRAIN
    if config.strict and not (purposes.group or split.own_test):
        others = [name for name in names if name not in (purposes.label, purposes.client)]
        check_patients(rows, others, purposes.image, owners, split.roles)
    subgroups, places = splits.subgroups_in(rows, purposes.subgroup, used) if purposes.subgroup else ([], None)

    lent = noisy.inherited(config, "table")
    if purposes.image:
        inputs, notes = listed_images.read_listed(rows, purposes.image, used, config, config.image_size)
        notes += listed_images.doubts(rows, purposes.image, config)
        identifiers = listed_images.identifiers_beside(rows, purposes.image, purposes.candidates, used)
        features = Features(identifiers=identifiers)
    else:
        fitting = _fitting(config, sites, len(rows), purposes.client)
        kinds = (purposes.categorical, purposes.numeric)
        features = choose_features(rows, purposes.candidates, used, training, *kinds, fitting)
        notes = list(filter(None, [listed_images.hint_at_images(rows, list(features.dropped))]))
        if not features.encodings:
            reasons = some(f"{shown(name)} ({reason})" for name, reason in features.dropped.items())
            fix = notes[0] if notes else "Keep some with --categorical or --numeric."
            raise InputError(f"no column is left to learn from: {reasons}. {fix}")
        inputs = encode(features.encodings, features.values, int(used.sum()))
        if config.scaling == "robust":
            notes += name_wild_cells(rows, used, features.encodings, features.values)
        targets = {name: np.array(marks)[labels[used]] for name, marks in (multilabel or {}).items()}
        targets = targets or {purposes.label: targets_of(labels[used], classes, config.positive)}
        notes += _checked(features, targets, inputs, None if owners is None else owners[used], int(is_test[used].sum()))
        # The exact features have served the checks, which only the rows' owner sees.
        if lent or covers_statistics(config):
            if lent:
                columns = {column["name"]: column for column in lent["columns"]}
                for name in sorted(columns.keys() - {*purposes.candidates}):
                    raise InputError(f"--init was trained on the column {quoted(name)}. Keep it, or leave --init out.")
            else:
                members = (None if each is None else each[training] for each in (owners, groups))
                tallies = noisy.tallies_of(
                    rows, purposes, training, weights_as_dealt(config, labels[training], *members), config
                )
                columns = {name: noisy.fit_tally(name, tallies[name], purposes, config.scaling) for name in tallies}
            exact, features = (
                features,
                replace(noisy.features_under(columns, rows, used), identifiers=features.identifiers),
            )
            inputs = encode(features.encodings, features.values, int(used.sum()))
            notes += () if lent else noisy.noise_warnings(exact, features)
    owners, groups = (None if column is None else column[used] for column in (owners, groups))
    train, validation, test = by_role(
        Samples(inputs, torch.from_numpy(labels[used]), owners, groups, places), split.roles[used]
    )
    if split.own_test and not test_has_owners:
        test, owners = replace(test, owners=None), None
    encoding = {"kind": "table", "format": FORMATS[config.scaling], "names": names, "header": usual.has_header}
    encoding |= {"label": purposes.label, "reading": how_written(rows, usual, config)}
    encoding |= {"columns": features.encodings} | ({"noisy": True} if covers_statistics(config) else {})
    encoding |= {"format": lent["format"]} if lent else {}
    if purposes.image:
        encoding |= {"kind": "images", "format": listed_images.FORMAT, "image": purposes.image}
    warnings = rows.warnings() + split.warnings + notes
    warnings += [] if multilabel else label_warnings(labels, training, classes)
    warnings += splits.leaks(split.roles[used], owners, groups, features.identifiers, purposes.group)
    if len(usual.columns) > len(names) and not config.label:
        warnings.append(f"the last column of {usual.name} is empty, so {quoted(purposes.label)} is the label.")
    if owners is not None and (count := int((owners == splits.NO_CLIENT).sum())):
        warnings.append(f"{quoted(purposes.client)} is missing in {counted(count, 'row')}, which form one client.")
    dataset = Dataset(train, test, classes, validation, split.own_test, encoding, warnings=tuple(warnings))
    dataset = replace(dataset, multilabel=multilabel, subgroups=subgroups)

    unlabelled = int((labels == UNLABELLED).sum())
    source = _source(config, sites, usual)
    lines = {"table": description.describe_rows(source, dataset, unlabelled, int((~used).sum()) - unlabelled)}
    if purposes.image:
        lines["images"] = f"listed in {shown(purposes.image)}; the model sees no other column"
    else:
        lines |= description.describe_columns(features.encodings, purposes.withheld | features.dropped)
    lines |= describe_labels(purposes.label, dataset, config.positive)
    return replace(dataset, description=description.described(lines))


def read_test_tables(
    config: Config, reading: Reading, usual: Table, names: list[str], purposes: Purposes
) -> list[Table]:
    if not config.test_data:
        return []
    if Path(config.test_data).samefile(config.dataset):
        raise InputError("--test-data is the training data itself. Name other rows, or leave it out.")
    reading = replace(reading, known_names={name_key(name) for name in names})
    tables = [
        matched(table, names, usual.has_header, [names]) for table in read_tables(Path(config.test_data), reading)
    ]
    for table in tables:
        check_columns(table, dict.fromkeys(purposes.needed), f"{usual.name} has")
    return tables


def _fitting(config: Config, sites: list[Table], rows: int, client_column: str) -> Fitting:
    # Files that stand for sites tell no more of their rows than real sites would.
    if len(sites) > 1 and not client_column:
        return partial(fit_by_site, [len(site) for site in sites], config)
    return partial(fit_by_site, [rows], config) if config.scaling != "exact" else fit_pooled


def _checked(features: Features, targets: dict[str, Indices], inputs: Tensor, owners: Names, others: int) -> list[str]:
    """The last so many rows are `others`: those of --test-data, which need not belong to a site."""
    end = len(inputs) - others
    columns = [(column, values[:end]) for column, values in zip(features.encodings, features.values, strict=True)]
    targets = {name: marks[:end] for name, marks in targets.items()}
    return findings_in(columns, targets, inputs[:end], None if owners is None else owners[:end])


def _owners(config: Config, rows: Rows, sites: int, column: str) -> tuple[Names, bool]:
    """Each row's client, and whether that is also known for the rows of --test-data."""
    if column:
        return splits.clients_in(rows.known(column)), all(column in table.columns for table in rows.tables)
    if sites == 1:
        return None, False
    names, test_names = (
        short_names([table.path for table in part]) for part in (rows.tables[:sites], rows.tables[sites:])
    )
    if {splits.SPELLINGS.get(name.lower()) for name in names} >= {TRAIN, TEST}:
        raise InputError(
            f"each table in {config.dataset} would be a client, but they are named like splits: {some(names)}. "
            "Give the training file as --dataset and the test file as --test-data."
        )
    # A test file belongs to the client whose file has its name.
    by_file = {table.path.name: name for table, name in zip(rows.tables, names, strict=False)}
    test_names = [
        by_file.get(table.path.name, name) for table, name in zip(rows.tables[sites:], test_names, strict=True)
    ]
    return np.array(names + test_names)[rows.files], set(test_names) <= set(names)


def own_split(rows: Rows, column: str, labels: Indices, is_test: np.ndarray) -> Indices | None:
    if column:
        return np.where(is_test, TEST, splits.roles_in(rows, column, (labels != UNLABELLED) & ~is_test))
    return np.where(is_test, TEST, TRAIN) if is_test.any() else None


def how_written(rows: Rows, usual: Table, config: Config) -> Encoding:
    reading = rows.reading
    written = missing.stored(reading) | {"delimiter": usual.delimiter}
    for kind, setting in SETTING.items():
        ways = {getattr(reading, setting)} - {"auto"} or {way for parser in rows.parsers for way in parser.proven[kind]}
        if covers_statistics(config) and getattr(reading, setting) == "auto":
            ways -= {"point"}  # Among whole numbers, one row's fraction would show.
        written[setting] = ways.pop() if len(ways) == 1 else ""
    return written | {"text_encoding": reading.text_encoding, "sheet": reading.sheet}


def _source(config: Config, sites: list[Table], usual: Table) -> str:
    files = f", {len(sites):,} files" if len(sites) > 1 else ""
    return f"{shown(Path(config.dataset).name, 80)}{files}{'' if usual.has_header else ', no header'}"
