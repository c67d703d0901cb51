"""How sites agree on the columns of their tables, which are matched by name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.data.dataset import Dataset
from fedminimax.data.schema import Layout, Summary, Survey
from fedminimax.data.sources.image_folder import ImageFolderSource
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.for_generators import with_companions
from fedminimax.data.summaries.pooling import Pooling, check_some_are_kept
from fedminimax.data.summaries.summariser import Summariser
from fedminimax.data.tabular import description, missing
from fedminimax.data.tabular.centuries import has_dates
from fedminimax.data.tabular.codes.fitting import fit_codes
from fedminimax.data.tabular.encoding import (
    FORMAT_WITH_CODES,
    FORMAT_WITH_UNITS,
    FORMATS,
    Encoding,
    Scaling,
    has_codes,
    width,
)
from fedminimax.data.tabular.features import Cells, Fitted, how_to_keep, kept_and_dropped
from fedminimax.data.tabular.harmonising import describe_lacking, lacking_in, with_blank
from fedminimax.data.tabular.joined import check_columns, check_no_others, matched, usual_columns, with_further_columns
from fedminimax.data.tabular.limits import MOST_COLUMNS, MOST_GENERATED_COLUMNS
from fedminimax.data.tabular.purposes import Purposes, check_columns_of_init, purposes_of
from fedminimax.data.tabular.table import Table
from fedminimax.errors import InputError
from fedminimax.utils.text import shown, some


class TablePooling(Pooling):
    has_columns = has_fixed_columns = True

    @classmethod
    def check_site(cls, dataset: str) -> None:
        if Path(dataset).is_dir():
            raise InputError(f"{dataset} is a folder, whose tables would each be a site. Give this site's one file.")

    @classmethod
    def can_have(cls, layout: Layout) -> bool:
        return 2 <= len(set(layout.names)) == len(layout.names) <= MOST_COLUMNS and not layout.is_pixels

    @classmethod
    def survey_of(cls, layouts: Mapping[str, Layout], spec: DataSpec) -> tuple[str, Survey]:
        # A header counts for more than none, but not that of one site with the wrong file.
        count = Counter(len(layout.names) for layout in layouts.values()).most_common(1)[0][0]
        alike = [_as_table(site, layout) for site, layout in layouts.items() if len(layout.names) == count]
        tables = [_as_table(site, layout) for site, layout in layouts.items()]
        table, names = usual_columns(alike)
        if (wider := with_further_columns(table, tables, spec.columns.drop_columns)) is not table:
            table, names = wider, list(wider.columns)
        named = {name for layout in layouts.values() if layout.has_header for name in layout.names}
        usual, elsewhere = table.path.name, sorted(named - set(names))
        try:
            withheld = purposes_of(spec.columns, names, elsewhere).withheld
            missing.by_column(spec.reading, [*names, *elsewhere], tables=())
        except InputError as error:
            raise InputError(f"at {usual}, {error}") from None
        return usual, Survey(layouts[usual], [name for name in elsewhere if name in withheld])

    @cached_property
    def _purposes(self) -> Purposes:
        return purposes_of(self.spec.columns, list(self.survey.layout.names), self.survey.elsewhere)

    @property
    def label(self) -> str:
        return self._purposes.label

    @property
    def image(self) -> str:
        return self._purposes.image

    @property
    def withheld(self) -> dict[str, str]:
        return {} if self.image else self._purposes.withheld

    def describe_label(self) -> str:
        return f"the label is {self.spec.columns.label or 'the last column'}"

    def describe_layout(self) -> str:
        return "the columns' names" + " and the images' shape" * bool(self.spec.columns.image_column)

    def describe_outline(self) -> str:
        return "the columns' names, kinds and units"

    def show_layout(self) -> str:
        return description.described({"columns": some(map(shown, self.survey.layout.names), description.MOST_LISTED)})

    def mismatch(self, site: str, layout: Layout, usual: str) -> str:
        wanted, purposes = self.survey.layout, self._purposes
        needed = filter(None, (*purposes.needed, purposes.group, purposes.split, *purposes.subgroups))
        try:
            table = matched(_as_table(site, layout), wanted.names, wanted.has_header, [wanted.names])
            check_columns(with_blank(table, self._lacking(table)), dict.fromkeys(needed), f"{usual} has")
            if not self.image:
                check_no_others(table, {*wanted.names, *purposes.withheld}, _as_table(usual, wanted))
        except InputError as error:
            return str(error)
        return super().mismatch(site, layout, usual)

    def layout_warnings(self, layouts: Mapping[str, Layout]) -> list[str]:
        wanted = self.survey.layout
        tables = (
            matched(_as_table(*each), wanted.names, wanted.has_header, [wanted.names]) for each in layouts.items()
        )
        return [describe_lacking(table.name, lacking) for table in tables if (lacking := self._lacking(table))]

    def _lacking(self, table: Table) -> list[str]:
        return lacking_in(table, self._purposes.optional, {*self.survey.layout.names, *self._purposes.withheld})

    def columns_asked(self, told: Iterable[str]) -> list[str]:
        if self._purposes.generates:
            return with_companions(self._purposes.candidates)
        return [*(self.input_names if self.image else self._purposes.candidates), *self.targets]

    def fit(self, summaries: Mapping[str, Summary]) -> Fitted:
        return {} if self.image else fit_columns(list(summaries.values()), self._purposes, self.spec.summariser)

    def columns_of_init(self, own: list[Encoding]) -> list[Encoding]:
        start = self.spec.encoding_of_init("table")
        if not start:
            return []
        return [
            column if column["kind"] == "category" or has_codes(column) else column | Scaling.of(column).stored()
            for column in start["columns"]
        ]

    def trial_columns(self) -> list[Encoding] | None:
        if self.image:
            return None
        check_columns_of_init(self.spec.encoding_of_init("table") or {}, self._purposes)
        if self._purposes.generates:
            check_width_to_generate(self._purposes)
            return None
        return [{"name": name, "kind": "number", **Scaling().stored()} for name in self._purposes.candidates]

    def encoding(self, columns: list[Encoding], label: str, image: str) -> tuple[Encoding, tuple[int, ...]]:
        spec, layout = self.spec, self.survey.layout
        # Sites may write their files in different ways, so only what a flag has settled is remembered.
        ways = {name: getattr(spec.reading, name) for name in ("decimal", "date_order", "text_encoding", "sheet")}
        reading: Encoding = {name: "" if way == "auto" else way for name, way in ways.items()}
        reading |= missing.stored(missing.by_column(spec.reading, layout.names)) | {"delimiter": ""}
        return encoding_of(layout, label, image, reading, columns, spec), (sum(map(width, columns)),)

    def with_description(self, dataset: Dataset, source: str, dropped: Mapping[str, str]) -> Dataset:
        rows = description.describe_rows(source, dataset, 0, 0)
        return with_description(dataset, rows, dropped, self.spec.columns.positive)


def fit_columns(summaries: Sequence[Summary], purposes: Purposes, summariser: Summariser) -> Fitted:
    def fit(name: str) -> Encoding | str:
        if not purposes.generates:
            return summariser.fit(name, summaries, purposes.forced(name))
        counts = summariser.counts(name, summaries, purposes.forced(name))
        is_lenient = bool(purposes.forced(name) or summariser.noted)  # The noise may hide words among numbers.
        return counts if isinstance(counts, str) else fit_codes(name, counts, is_lenient, len(purposes.candidates))

    fitted = {name: fit(name) for name in purposes.candidates}
    _, dropped = kept_and_dropped(fitted)
    check_some_are_kept(fitted, summariser, how_to_keep(list(dropped.values())))
    return fitted


def with_columns(summary: Summary, columns: Iterable[Cells], purposes: Purposes, summariser: Summariser) -> Summary:
    """Return the summary with all that the task needs to know of these columns."""
    add = summariser.with_columns_to_generate if purposes.generates else summariser.with_columns
    return add(summary, columns, len(purposes.candidates))


def check_width_to_generate(purposes: Purposes) -> None:
    if (count := len(purposes.candidates)) > MOST_GENERATED_COLUMNS:
        raise InputError(
            f"a generator makes at most {MOST_GENERATED_COLUMNS} columns, and the table has {count:,}. Leave some out "
            "with --drop-columns, or save the numbers as x in an .npz."
        )


def encoding_of(
    layout: Layout, label: str, image: str, reading: Encoding, columns: list[Encoding], spec: DataSpec
) -> Encoding:
    number = FORMAT_WITH_UNITS if any("unit" in column for column in columns) else FORMATS[spec.summary.scaling]
    number = FORMAT_WITH_CODES if any(map(has_codes, columns)) else number
    encoding = {"kind": "table", "format": number, "names": list(layout.names)}
    encoding |= {"header": layout.has_header, "label": label, "reading": reading, "columns": columns}
    encoding |= spec.summariser.noted
    if spec.reading.centuries == "nearest" and has_dates(encoding):
        encoding["centuries"] = "nearest"
    return encoding | ({"kind": "images", "format": ImageFolderSource.format, "image": image} if image else {})


def with_description(
    dataset: Dataset, first: str, dropped: Mapping[str, str], positive: Sequence[str | int]
) -> Dataset:
    """`first` describes the rows. What the dataset says of itself comes last."""
    encoding, lines = dataset.encoding, {"table": first}
    assert encoding is not None
    if "image" in encoding:
        lines["images"] = f"listed in {shown(encoding['image'])}; the model sees no other column"
    else:
        lines |= description.describe_columns(encoding["columns"], dropped)
    if encoding["format"] != FORMAT_WITH_CODES:
        lines |= description.describe_labels(encoding["label"], dataset, positive)
    said = filter(None, (description.described(lines), dataset.description))
    return replace(dataset, description="\n".join(said))


def _as_table(site: str, layout: Layout) -> Table:
    return Table(Path(site), dict.fromkeys(layout.names, pl.Series(["?"])), np.ones(1, np.int64), layout.has_header)
