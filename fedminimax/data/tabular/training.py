"""A table, or a folder of them, as a dataset. The rows are split first, so the encoding sees training rows only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.data_kinds import GIVEN_AS_OBJECTS
from fedminimax.config.spellings import name_key
from fedminimax.config.starting import inputs_of
from fedminimax.config.user_code import load
from fedminimax.data.dataset import Dataset, Indices, Samples
from fedminimax.data.images.decoding import Shape
from fedminimax.data.labels import Labelled
from fedminimax.data.schema import RARE_GROUP, Layout, Schema, Summary, Survey
from fedminimax.data.source import Flags, Inputs, NewRows, Site, Source, with_targets
from fedminimax.data.specs import DataSpec, Reading
from fedminimax.data.splitting import TEST, TRAIN, Names, by_role
from fedminimax.data.summaries.columns import fit_by_site, fit_pooled
from fedminimax.data.summaries.plain import PlainSummariser
from fedminimax.data.summaries.summariser import Members, Summariser
from fedminimax.data.summaries.targets import moments_by_site
from fedminimax.data.tabular import description, frames, kept, listed_images, missing, splits, subgroups
from fedminimax.data.tabular.checks.all_checks import (
    findings_at_site,
    findings_in,
    first_few,
    name_wild_cells,
    oddities,
    targets_of,
)
from fedminimax.data.tabular.codes.column import uncoded_warnings
from fedminimax.data.tabular.encoding import FORMAT_WITH_CODES, Encoding, encode
from fedminimax.data.tabular.features import (
    Cells,
    Column,
    Features,
    Fitted,
    column_under,
    features_of,
    features_under,
    how_to_keep,
    infer_column,
    infer_quantity,
    read_column,
    values_under,
)
from fedminimax.data.tabular.files import read_tables, short_names
from fedminimax.data.tabular.group_names import name_digests
from fedminimax.data.tabular.harmonising import (
    lacking_in,
    recoded,
    recodings_in,
    unused_recodings,
    with_blank,
    without_columns,
)
from fedminimax.data.tabular.joined import Rows, check_columns, check_no_others, matched, usual_columns
from fedminimax.data.tabular.labels import (
    UNLABELLED,
    all_alike,
    check_answers,
    check_files_agree,
    label_warnings,
    labels_of,
    named_classes,
    spellings_of,
    strata_to_generate,
    wild_target_warnings,
)
from fedminimax.data.tabular.new_rows import encoded_rows, listed_rows
from fedminimax.data.tabular.parsing import SETTING
from fedminimax.data.tabular.purposes import Purposes, check_columns_of_init, purposes_of
from fedminimax.data.tabular.table import Table, doubting_code_pages
from fedminimax.data.tabular.table_pooling import (
    TablePooling,
    check_width_to_generate,
    encoding_of,
    fit_columns,
    with_columns,
    with_description,
)
from fedminimax.data.tabular.times import Times, times_in
from fedminimax.errors import InputError
from fedminimax.utils.text import counted, quoted, shown, some


class TableSource(Source):
    """The one table of a site, or without a site the tables that are all the data."""

    format, splits_itself = FORMAT_WITH_CODES, True
    _times: Times | None

    def __init__(self, spec: DataSpec, site: Site | None = None) -> None:
        is_given = spec.dataset in GIVEN_AS_OBJECTS
        tables = frames.tables_of(load(spec.dataset)) if is_given else read_tables(Path(spec.dataset), spec.reading)
        if site:
            tables = [_without(site.hidden, *tables)]
        self._spec, self._tables, self._site = spec, tables, site.name if site else ""
        self._first_rows = site.first_rows if site else 0
        self._usual, names = usual_columns(tables, spec.columns.drop_columns)
        self.layout, self.rows = Layout(names, self._usual.has_header), sum(map(len, tables))

    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        source = cls(spec)
        with doubting_code_pages(source._tables):
            return source._pooled()

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        return encoded_rows(new, new.encoding) if new.encoding and "image" not in new.encoding else listed_rows(new)

    @classmethod
    def pooling(cls) -> type[TablePooling]:
        return TablePooling

    def summarise(self, survey: Survey) -> Summary:
        spec = self._spec
        with doubting_code_pages(self._tables):
            self._match(survey.layout, survey.elsewhere, "the study")
        rows, purposes = self._rows, self._purposes
        if purposes.generates:  # The label is a column like any other, so the study is told no classes.
            self._labelled, strata = all_alike(len(rows)), self._strata_to_generate().strata
        else:
            self._labelled, strata = spellings_of(rows, purposes, spec.columns)
        labelled = np.flatnonzero(strata != UNLABELLED)
        if 0 < self._first_rows < len(labelled):
            self._tables, self._first_rows = [self._tables[0].head(labelled[self._first_rows])], 0
            return self.summarise(survey)
        split = self._split_rows(strata, np.full(len(rows), self._site))
        self._split = splits.thinned(split, self._labelled, spec.imratio, spec.columns.positive)
        summary = Summary.of(self._labelled, self._split.roles)
        used, training = self._split.used, self._split.training
        if purposes.subgroups:
            names, places = self._subgroups_in(used)
            self._subgroups = np.array(names)[places.numpy()]
            summary = spec.summariser.with_groups(summary, self._subgroups[training[used]], self._labelled.classes)
        self._check_patients(None)
        if purposes.image:
            self._own_images = self._images(spec.images.image_size)
            summary = replace(summary, shape=self._own_images[0].shape[1:])
            if spec.fits_scale:
                images = self._labelled.samples(self._own_images[0], used)
                summary = TablePooling(spec, survey).inputs.added_to(summary, images, np.flatnonzero(training[used]))
        else:
            summary = with_columns(summary, self._columns(), purposes, spec.summariser)
        if numbers := self._labelled.numbers:
            return with_targets(summary, numbers.targets[training], spec, purposes.label)
        return summary

    def encode(self, schema: Schema) -> Dataset:
        assert schema.encoding is not None
        columns, used = schema.encoding["columns"], self._split.used
        if not self._purposes.image:
            features = Features(columns, [values_under(column, self._rows, used) for column in columns])
            inputs, notes = self._inputs(features)
            if not self._purposes.generates:
                notes += findings_at_site(
                    list(zip(columns, features.values, strict=True)), self._targets(), self._may_be_blank()
                )
        elif self._own_images[0].shape[1:] == schema.shape:
            inputs, notes = self._own_images
        else:
            channels, height, width = schema.shape
            inputs, notes = self._images((channels, height, width))
        groups = None if self._groups is None else self._groups[used]
        samples = self._labelled.samples(inputs, used, groups=groups)
        if self._purposes.subgroups:
            places = {name: place for place, name in enumerate(schema.subgroups)}
            names = subgroups.respelt(self._subgroups.tolist(), schema.subgroups)
            own = [places.get(name, places[RARE_GROUP]) for name in names]
            samples = replace(samples, subgroups=torch.tensor(own), subgroup_names=np.array(names))
        return replace(self._dataset(samples, schema.encoding, notes), subgroups=[*schema.subgroups])

    def findings(self, known: Sequence[Encoding]) -> list[str]:
        known = known or (self._spec.encoding_of_init("table") or {}).get("columns", ())
        by_name, found = {column["name"]: column for column in known}, self._rows.warnings()
        for cells in () if self._purposes.image else self._columns():
            name = cells.column.name
            found += oddities(by_name.get(name, {"name": name}), cells.seen, self._may_be_blank())
        return first_few(found)

    def _pooled(self) -> Dataset:
        spec, usual, names = self._spec, self._usual, list(self.layout.names)
        sites = self._tables = [matched(table, names, usual.has_header, [names]) for table in self._tables]
        self._match(self.layout, sorted({name for table in sites for name in table.columns} - set(names)), usual.name)
        rows, purposes = self._rows, self._purposes
        self._labelled = self._strata_to_generate() if purposes.generates else labels_of(rows, purposes, spec.columns)
        labels, classes, multilabel, numbers = self._labelled
        if spec.columns.has_sides and not multilabel:
            positive = named_classes(classes, spec.columns.positive)
            check_files_agree(labels, rows.files, [table.name for table in rows.tables], classes, positive)
        if spec.strict and not (multilabel or purposes.generates):
            check_answers(purposes.label, classes, named_classes(classes, spec.columns.positive))
        owners, test_has_owners = _owners(spec, rows, len(sites), purposes.client)
        split = self._split = self._split_rows(self._labelled.strata, owners)
        used = split.used
        self._check_patients(owners)
        subgroup_names, places = self._subgroups_in(used) if purposes.subgroups else ([], None)

        lent = spec.summariser.inherited("table")
        if purposes.image:
            inputs, notes = self._images(spec.images.image_size)
            identifiers = listed_images.identifiers_beside(rows, purposes.image, purposes.candidates, used)
            features = Features(identifiers=identifiers)
        elif purposes.generates:
            lent = spec.encoding_of_init("table")
            features = self._coded(owners, lent)
            inputs, notes = self._inputs(features)
        else:
            features, inputs, notes = self._fitted(owners, lent)
            start = spec.encoding_of_init("table")
            if start and inputs_of(start) != inputs_of({"columns": features.encodings}):
                # As with one site's rows under its study's model: they lack some categories, or have no gaps.
                features, inputs, notes = self._fitted(owners, lent := start)
        encoding = encoding_of(self.layout, purposes.label, purposes.image, {}, features.encodings, spec)
        encoding |= {"format": lent["format"]} if lent and not purposes.image else {}
        owners, groups = (None if column is None else column[used] for column in (owners, self._groups))
        times = {self._times.field: torch.from_numpy(self._times.values[used])} if self._times else {}
        samples = self._labelled.samples(inputs, used, owners=owners, groups=groups, subgroups=places, fields=times)
        if split.own_test and not test_has_owners:
            owners = None
        notes += [] if multilabel or numbers or purposes.generates else label_warnings(labels, split.training, classes)
        notes += splits.leaks(split.roles[used], owners, groups, features.identifiers, purposes.group)
        if len(usual.columns) > len(names) and not spec.columns.label:
            notes.append(f"the last column of {usual.name} is empty, so {quoted(purposes.label)} is the label.")
        if owners is not None and (count := int((owners == splits.NO_CLIENT).sum())):
            notes.append(f"{quoted(purposes.client)} is missing in {counted(count, 'row')}, which form one client.")
        dataset = replace(self._dataset(samples, encoding, notes), subgroups=subgroup_names)
        if numbers and self._takes_numbers_by_site():
            targets, files = numbers.targets[split.training], rows.files[split.training]
            dataset = replace(dataset, target_moments=moments_by_site(targets, files, spec.summary.fewest_rows))
        if owners is None:
            dataset = replace(dataset, test=replace(dataset.test, owners=None))

        file_count = f", {len(sites):,} files" if len(sites) > 1 else ""
        source = f"{shown(Path(spec.dataset).name, 80)}{file_count}{'' if usual.has_header else ', no header'}"
        unlabelled = int((labels == UNLABELLED).sum())
        first = description.describe_rows(source, dataset, unlabelled, int((~used).sum()) - unlabelled)
        return with_description(dataset, first, purposes.withheld | features.dropped, spec.columns.positive)

    def _match(self, layout: Layout, elsewhere: Sequence[str], whose: str) -> None:
        """Name the columns as in `layout`, which is `whose`, and add the rows of --test-data."""
        spec, tables = self._spec, self._tables
        names = self._names = list(layout.names)
        if self._site:
            tables = [matched(table, names, layout.has_header, [names]) for table in tables]
        purposes = self._purposes = purposes_of(spec.columns, names, elsewhere)
        if purposes.generates:
            check_width_to_generate(purposes)
        reading = missing.by_column(spec.reading, [*names, *elsewhere], tables)
        self._lacking = [lacking_in(table, purposes.optional, {*names, *purposes.withheld}) for table in tables]
        tables = list(map(with_blank, tables, self._lacking))
        for table in tables:
            special = filter(None, (purposes.client, purposes.group, purposes.split))
            check_columns(table, dict.fromkeys([*purposes.needed, *special]), f"{whose} has")
            if not (purposes.image or self._site):  # Of a site's table, the coordinator judges this.
                check_no_others(table, {*names, *purposes.withheld}, self._usual)
        usual = replace(self._usual, has_header=layout.has_header)
        lacked = [name for each in self._lacking for name in each]
        every_table = tables + _test_tables(spec, reading, usual, names, purposes, lacked)
        self._recodings = recodings_in(reading.recode, [*names, *elsewhere])
        self._rows = Rows([recoded(table, self._recodings) for table in every_table], reading)
        self._rows.notes += unused_recodings(every_table, self._recodings)
        self._is_test = self._rows.files >= len(tables)

    def _split_rows(self, strata: Indices, owners: Names) -> splits.Split:
        rows, purposes = self._rows, self._purposes
        self._groups = splits.groups_in(rows.known(purposes.group)) if purposes.group else None
        if (numbers := self._labelled.numbers) and owners is not None and self._takes_numbers_by_site():
            sites = np.unique(owners, return_inverse=True)[1]
            strata = splits.strata_within_sites(numbers.targets, sites, self._groups)
        given, self._times = _own_split(rows, purposes.split, strata, self._is_test), None
        if purposes.time:
            labelled = strata != UNLABELLED
            self._times = times_in(rows, purposes.time, labelled, self._spec.columns)
            given = splits.roles_by_time(self._times.values, labelled, self._spec.split.validation_share)
        split = splits.split_rows(self._spec.split, strata, owners, self._groups, given)
        return kept.of_table(self._spec, split, rows, purposes, self._labelled, self._groups)

    def _takes_numbers_by_site(self) -> bool:
        """Whether labels that are numbers are split and scaled as in a study, whose sites see only their own rows."""
        columns = self._spec.columns
        files_are_sites = len(self._tables) > 1 and not columns.client_column
        return bool(self._site) or (files_are_sites and columns.conventions > 2)

    def _columns(self) -> Iterator[Cells]:
        """Yield the columns that may become inputs. A stray word among numbers is refused here."""
        start = self._spec.encoding_of_init("table") or {}
        earlier = {column["name"]: column for column in start.get("columns", ())}
        for name in self._purposes.candidates:
            yield Cells(self._column(name, earlier), self._split.training, self._purposes.forced(name), self._rows)

    def _column(self, name: str, earlier: Mapping[str, Encoding]) -> Column:
        """`earlier` has the columns of --init, whose weights expect the units that they were trained on."""
        spec, rows, used, forced = self._spec, self._rows, self._split.used, self._purposes.forced(name)
        if "unit" in earlier.get(name, ()):
            return column_under(earlier[name], rows, used)
        may_have_unit = spec.reading.cell_rules > 1 and not earlier and forced != "category"
        if may_have_unit and (column := infer_quantity(rows, name, used, bool(forced), spec.summary.fewest_rows)):
            return column
        if not forced:
            return infer_column(rows, name, used, earlier.get(name))
        column, stray = read_column(rows, name, forced)
        if (stray & used).any() and np.isnan(np.asarray(column.values)[used]).all():
            first = rows.cell(int((stray & used).argmax()), name)
            rows.notes.append(f"{first} is no number, and nor is any other cell there, so --numeric leaves it empty.")
        return column

    def _subgroups_in(self, used: np.ndarray) -> tuple[list[str], Tensor]:
        found = splits.subgroups_in(self._rows, self._purposes.subgroups, used, self._spec.summariser.spelt)
        return splits.by_label(*found, self._labelled, used) if self._spec.columns.needs.protected_columns else found

    def _check_patients(self, owners: Names) -> None:
        purposes = self._purposes
        if self._spec.strict and not (purposes.group or self._split.own_test):
            others = [name for name in self._names if name not in (purposes.label, purposes.client)]
            splits.check_patients(self._rows, others, purposes.image, owners, self._split.roles)

    def _images(self, shape: Shape | int) -> tuple[Tensor, list[str]]:
        rows, column, spec = self._rows, self._purposes.image, self._spec
        images, notes = listed_images.read_listed(rows, column, self._split.used, spec.images, shape)
        return images, notes + listed_images.doubts(rows, column, spec.columns)

    def _inputs(self, features: Features) -> tuple[Tensor, list[str]]:
        used = self._split.used
        inputs = encode(features.encodings, features.values, int(used.sum()))
        if self._purposes.generates:
            return inputs, uncoded_warnings(features.encodings, inputs.numpy())
        is_robust = self._spec.summary.scaling == "robust"
        return inputs, name_wild_cells(self._rows, used, features.encodings, features.values) if is_robust else []

    def _targets(self) -> dict[str, Indices]:
        labelled = self._labelled
        strata = labelled.strata[self._split.used]
        if labelled.multilabel:
            return {name: np.array(marks)[strata] for name, marks in labelled.multilabel.items()}
        return {self._purposes.label: targets_of(strata, labelled.stratum_names, self._spec.columns.positive)}

    def _fitted(self, owners: Names, lent: Encoding | None) -> tuple[Features, Tensor, list[str]]:
        """The encoding that these rows give, the rows in it, and warnings."""
        spec, rows, purposes = self._spec, self._rows, self._purposes
        used = self._split.used
        exact = features_of(self._columns(), used, self._fit)
        notes = list(filter(None, [listed_images.hint_at_images(rows, list(exact.dropped))]))
        if not exact.encodings:
            reasons = some(f"{shown(name)} ({reason})" for name, reason in exact.dropped.items())
            fix = notes[0] if notes else how_to_keep(exact.dropped.values())
            raise InputError(f"no column is left to learn from: {reasons}. {fix}")
        inputs, wild = self._inputs(exact)
        own = None if owners is None else owners[used]
        notes += wild + _checked(
            exact, self._targets(), inputs, own, int(self._is_test[used].sum()), self._may_be_blank()
        )

        # Where they are replaced, the exact features have served the checks, which only the rows' owner sees.
        if lent:
            check_columns_of_init(lent, purposes)
            fitted: Fitted = {column["name"]: column for column in lent["columns"]}
        else:
            fitted = spec.summariser.shareable(exact.fitted, self._fit_as_study, self._members(owners))
            if fitted == exact.fitted:
                return exact, inputs, notes
        features = replace(features_under(fitted, rows, used), identifiers=exact.identifiers)
        notes += () if lent else spec.summariser.losses(exact, features)
        return features, encode(features.encodings, features.values, int(used.sum())), notes

    def _strata_to_generate(self) -> Labelled:
        spec = self._spec
        if not spec.split.stratified:
            return all_alike(len(self._rows))
        return strata_to_generate(self._rows, self._purposes, spec.summary.fewest_rows)

    def _coded(self, owners: Names, lent: Encoding | None) -> Features:
        """Return a generator's columns. Files that stand for sites tell no more of their rows than real sites would."""
        spec, purposes, used = self._spec, self._purposes, self._split.used
        columns = list(self._columns())
        identifiers = features_of(columns, used, self._fit).identifiers
        if lent:
            check_columns_of_init(lent, purposes)
            fitted: Fitted = {column["name"]: column for column in lent["columns"]}
        else:
            sites = self._rows.files * (not purposes.client)
            summaries = [
                self._summary_of_site(columns, sites == site) for site in np.unique(sites[self._split.training])
            ]
            exact = fit_columns(summaries, purposes, PlainSummariser(spec))
            fitted = spec.summariser.shareable(exact, self._fit_as_study, self._members(owners))
        return replace(features_under(fitted, self._rows, used), identifiers=identifiers)

    def _summary_of_site(self, columns: Sequence[Cells], is_own: Flags) -> Summary:
        own = (replace(cells, training=cells.training & is_own) for cells in columns)
        summary = Summary.of(self._labelled, np.where(is_own, self._split.roles, TEST))
        return with_columns(summary, own, self._purposes, PlainSummariser(self._spec))

    def _fit(self, cells: Cells) -> Encoding | str:
        summary = self._spec.summary
        if cells.column.kind == "date" and splits.is_by_time(self._split, np.asarray(cells.column.values)):
            summary = replace(summary, date_levels=False)
        # Files that stand for sites tell no more of their rows than real sites would.
        if len(self._tables) > 1 and not self._purposes.client:
            return fit_by_site([len(site) for site in self._tables], summary, cells)
        return fit_by_site([len(self._rows)], summary, cells) if summary.scaling != "exact" else fit_pooled(cells)

    def _fit_as_study(self, summariser: Summariser) -> Fitted:
        """Return the fit of a study whose only site has these rows."""
        purposes, summary = self._purposes, Summary.of(self._labelled, self._split.roles)
        summary = with_columns(summary, self._columns(), purposes, summariser)
        return fit_columns([summary], purposes, summariser)

    def _members(self, owners: Names) -> Members:
        training = self._split.training
        owners, groups = (None if each is None else each[training] for each in (owners, self._groups))
        return Members(self._labelled.strata[training], owners, groups)

    def _without_groups(self) -> list[str]:
        group = self._purposes.group
        lacking = [table.name for table in self._rows.tables if group and group not in table.columns]
        return [f"{name} has no column {quoted(group)}, so its rows count as independent." for name in lacking]

    def _harmonised(self) -> Encoding:
        """Return what new rows from the same source will need too."""
        found = {"recode": self._recodings, "lacks": sorted({name for each in self._lacking for name in each})}
        return {name: value for name, value in found.items() if value}

    def _may_be_blank(self) -> set[str]:
        """Return the columns of which it is known already that a site may have no value."""
        return {*self._rows.reading.missing_in, *(name for each in self._lacking for name in each)}

    def _dataset(self, samples: Samples, encoding: Encoding, notes: list[str]) -> Dataset:
        split, labelled = self._split, self._labelled
        if group := self._purposes.group:
            samples = replace(samples, group_names=name_digests(self._rows.known(group))[split.used])
        train, validation, test = by_role(samples, split.roles[split.used])
        encoding = encoding | {"reading": _how_written(self._rows, self._usual, self._spec) | self._harmonised()}
        if labelled.numbers:
            notes = notes + wild_target_warnings(self._rows, self._purposes.label, labelled.numbers.targets)
        warnings = (*self._rows.warnings(), *split.warnings, *notes, *self._without_groups())
        dataset = Dataset(train, test, labelled.classes, validation, split.own_test, encoding, warnings=warnings)
        dataset = replace(
            dataset, multilabel=labelled.multilabel, deciles=labelled.decile_names, may_flatter=split.may_flatter
        )
        times = description.describe_times(self._purposes.time, self._times, split.roles) if self._times else {}
        return replace(dataset, group_column=group, description=description.described(times))


def _without(hidden: Sequence[str], table: Table) -> Table:
    table = without_columns(hidden, table)
    if len(table.columns) < 2:
        raise InputError(f"{table.name} has no label and feature apart. Check --dataset, or give --delimiter.")
    return table


def _test_tables(
    spec: DataSpec, reading: Reading, usual: Table, names: list[str], purposes: Purposes, lacked: list[str]
) -> list[Table]:
    """`lacked` are the columns that some of the training files lack."""
    tables = frames.tables_of(load(spec.dataset), "test") if spec.dataset in GIVEN_AS_OBJECTS else []
    if spec.test_data:
        if Path(spec.dataset).exists() and Path(spec.test_data).samefile(spec.dataset):
            raise InputError("--test-data is the training data itself. Name other rows, or leave it out.")
        tables += read_tables(Path(spec.test_data), replace(reading, known_names={name_key(name) for name in names}))
    tables = [with_blank(matched(table, names, usual.has_header, [names]), lacked) for table in tables]
    for table in tables:
        check_columns(table, dict.fromkeys(purposes.needed), f"{usual.name} has")
    return tables


def _checked(
    features: Features, targets: dict[str, Indices], inputs: Tensor, owners: Names, others: int, may_be_blank: set[str]
) -> list[str]:
    """The last so many rows are `others`: those of --test-data, which need not belong to a site."""
    end = len(inputs) - others
    columns = [(column, values[:end]) for column, values in zip(features.encodings, features.values, strict=True)]
    targets = {name: marks[:end] for name, marks in targets.items()}
    return findings_in(columns, targets, inputs[:end], None if owners is None else owners[:end], may_be_blank)


def _owners(spec: DataSpec, rows: Rows, sites: int, column: str) -> tuple[Names, bool]:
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
            f"each table in {spec.dataset} would be a client, but they are named like splits: {some(names)}. "
            "Give the training file as --dataset and the test file as --test-data."
        )
    # A test file belongs to the client whose file has its name.
    by_file = {table.path.name: name for table, name in zip(rows.tables, names, strict=False)}
    test_names = [
        by_file.get(table.path.name, name) for table, name in zip(rows.tables[sites:], test_names, strict=True)
    ]
    return np.array(names + test_names)[rows.files], set(test_names) <= set(names)


def _own_split(rows: Rows, column: str, labels: Indices, is_test: np.ndarray) -> Indices | None:
    if column:
        return np.where(is_test, TEST, splits.roles_in(rows, column, (labels != UNLABELLED) & ~is_test))
    return np.where(is_test, TEST, TRAIN) if is_test.any() else None


def _how_written(rows: Rows, usual: Table, spec: DataSpec) -> Encoding:
    reading = rows.reading
    written = missing.stored(reading) | {"delimiter": usual.delimiter}
    for kind, setting in SETTING.items():
        proven = {way for parser in rows.parsers for way in parser.proven[kind]}
        ways = {getattr(reading, setting)} - {"auto"} or spec.summariser.notations(proven)
        written[setting] = ways.pop() if len(ways) == 1 else ""
    return written | {"text_encoding": reading.text_encoding, "sheet": reading.sheet}
