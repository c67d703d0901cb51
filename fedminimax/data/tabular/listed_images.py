"""Images that a table lists by their paths.

The encoding that is saved with the model, in format 1, is a table's with no `columns`:

    kind, format                    "images", 1
    names, header, label, reading   as for a table
    image                           the column of paths
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.config.spellings import name_key
from fedminimax.data.images.decoding import Shape
from fedminimax.data.images.files import UnreadableImagesError, read_images
from fedminimax.data.specs import ColumnSpec, ImageSpec
from fedminimax.data.tabular.features import Column
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted, quoted, shown

MOST_LISTED = 20
PERSON = re.compile(r"(patient|subject|participant|person|case|lesion)-?(id|code|no|number)?|mrn|pid")
PERSON_IN_PATH = r"(?i)\b((?:patient|subject|sub)[-_]?\d+)"


def read_listed(
    rows: Rows, column: str, wanted: NDArray[np.bool_], spec: ImageSpec, shape: Shape | int
) -> tuple[Tensor, list[str]]:
    """The images of the `wanted` rows, and warnings. Every row whose file is missing or unreadable is named."""
    if column.lower().endswith(IMAGE_SUFFIXES):
        raise InputError(f"the first image, {quoted(column)}, was taken for a column's name. Give --header none.")
    paths = {row: _located(rows, row, cell, spec.image_root) for row, cell in _cells(rows, column, wanted)}
    faults = {row: "no such file" for row, path in paths.items() if path is None}
    if len(faults) > len(paths) / 2:
        raise _not_found(rows, column, list(faults), len(paths), spec.image_root)
    found = {row: path for row, path in paths.items() if path}
    try:
        images, warnings = read_images(list(found.values()), spec, shape)
    except UnreadableImagesError as error:
        faults |= {row: error.faults[path] for row, path in found.items() if path in error.faults}
    if faults:
        lines = [f"{_place(rows, row, column)} ({fault})" for row, fault in sorted(faults.items())]
        raise InputError(
            f"cannot read {len(faults):,} of the {len(paths):,} listed images. Replace the files, or remove their "
            f"rows:{_listing(lines, Path(spec.cache_dir))}"
        )
    return images, list(warnings)


def has_images_in(root: str, rows: Rows, column: str) -> bool:
    return any(_located(rows, row, cell, root) for row, cell in _cells(rows, column, np.arange(len(rows)) < 100))


def identifiers_beside(rows: Rows, column: str, others: Sequence[str], used: NDArray[np.bool_]) -> list[Column]:
    """The columns whose values should not be in two splits: the paths, and those named like a patient's number."""
    names = [column, *(name for name in others if PERSON.fullmatch(name_key(name)))]
    return [Column(name, "category", categories(rows.text(name)).filter(used)) for name in names]


def doubts(rows: Rows, column: str, spec: ColumnSpec) -> list[str]:
    """Where the defaults are likely wrong for a table of scans."""
    warnings = []
    people = rows.text(column).str.extract(PERSON_IN_PATH).drop_nulls()
    if not (spec.group_column or spec.split_column) and (repeated := people.filter(people.is_duplicated())).len():
        warnings.append(
            f"the paths name patients with several images, such as {quoted(repeated[0])}, and the split may part "
            "them. Put the patient into a column, and give it as --group-column."
        )
    return warnings


def hint_at_images(rows: Rows, names: Sequence[str]) -> str:
    """A sentence if one of these columns holds the paths of images, else nothing."""
    for name in names:
        if (cells := rows.text(name).drop_nulls().head(5)).len() and all(
            cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells
        ):
            return f"{quoted(name)} lists images. To learn from them, give --image-column {as_typed(name)}."
    return ""


def _cells(rows: Rows, column: str, wanted: NDArray[np.bool_]) -> list[tuple[int, str]]:
    return list(zip(np.flatnonzero(wanted).tolist(), rows.text(column).filter(wanted).fill_null(""), strict=True))


def _located(rows: Rows, row: int, cell: str, root: str) -> Path | None:
    """Also with Windows' separators, and for a name without its extension where only one file has it."""
    folder = root or rows.tables[rows.files[row]].path.parent
    for name in (cell, cell.replace("\\", "/")):
        if cell and os.path.isfile(path := Path(folder, name)):  # noqa: PTH113 - never raises
            return path
    stem = Path(folder, cell.replace("\\", "/"))
    completed = [name for suffix in IMAGE_SUFFIXES if cell and os.path.isfile(name := f"{stem}{suffix}")]  # noqa: PTH113
    return Path(completed[0]) if len(completed) == 1 else None


def _place(rows: Rows, row: int, column: str) -> str:
    """As `Rows.cell`, with the path in full."""
    table, own = rows.tables[rows.files[row]], row - int(np.searchsorted(rows.files, rows.files[row]))
    path = shown(table.text(column)[own] or "an empty cell", 300)
    return f"{table.name}, {'line' if table.delimiter else 'row'} {table.lines[own]}: {path}"


def _not_found(rows: Rows, column: str, missing: list[int], total: int, root: str) -> InputError:
    folder = root or rows.tables[rows.files[missing[0]]].path.parent
    return InputError(
        f"{counted(len(missing), 'image')} of the {total:,} in {quoted(column)} cannot be found from {folder}, such as "
        f"{_place(rows, missing[0], column)}. Give the folder that the paths start from with --image-root, or check "
        "--image-column."
    )


def _listing(lines: list[str], cache_dir: Path) -> str:
    rest = [f"and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    with suppress(OSError):
        if rest:
            (whole := cache_dir / "unreadable.fedminimax.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
            rest[0] += f", all listed in {whole}"
    return "".join(f"\n  {line}" for line in lines[:MOST_LISTED] + rest)
