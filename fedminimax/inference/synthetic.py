"""A generator's rows, as a data frame or a file."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.tabular.codes.writing import Held, held_in, table_of
from fedminimax.data.tabular.limits import check_cells
from fedminimax.errors import InputError
from fedminimax.inference.writing import as_csv, check_target
from fedminimax.models.row_sampler import ROWS_PER_PASS, RowSampler
from fedminimax.utils.files import result_file
from fedminimax.utils.meter import metered
from fedminimax.utils.outputs import check_replaceable
from fedminimax.utils.randomness import stream
from fedminimax.utils.text import shown

MOST_SAMPLES = 1_000_000
# Rows are drawn until enough have the held cells. After the first so many, it is clear whether that will end in time.
FIRST_DRAWS, MOST_DRAWS = 100_000, 20_000_000
NO_COLUMNS = "only a table's generator has columns to hold. Leave --hold out."


def synthetic_rows(
    sampler: RowSampler, count: int, seed: int, hold: Mapping[str, object], as_text: bool
) -> pl.DataFrame:
    columns = [dict(column) for column in sampler.codebook.columns]
    check_cells("the synthetic table", count, len(columns))
    held = held_in(columns, hold)
    codes = _codes_with(held, sampler, count, seed)
    return table_of(columns, codes, stream(seed, "places").random(codes.shape), held, as_text)


def write_rows(sampler: RowSampler, count: int, seed: int, hold: Sequence[str], out: Path, cache: Path) -> None:
    """Synthetic rows look just like real ones, so a file is replaced only if the `cache` has a note of it."""
    suffix = out.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise InputError(f"--out {out.name}: a table's rows go to a .csv or a .parquet file.")
    check_target(out, suffix)
    check_replaceable(out, "sample", lambda path: _note_of(path, cache).exists())
    rows = synthetic_rows(sampler, count, seed, _cells(hold, sampler), as_text=suffix == ".csv")
    with result_file(out) as file:
        if suffix == ".csv":
            as_csv(rows, file)
        else:
            rows.write_parquet(file)
    with suppress(OSError):  # Without a note, the file is only kept safe from the next command.
        note = _note_of(out, cache)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _cells(words: Sequence[str], sampler: RowSampler) -> dict[str, str]:
    """Read words such as COLUMN=VALUE, in which either side may have an equals sign of its own."""
    names, cells = [column["name"] for column in sampler.codebook.columns], {}
    for word in words:
        name = max((name for name in names if word.startswith(f"{name}=")), key=len, default=word.partition("=")[0])
        if "=" not in word or name in cells:
            raise InputError(f"--hold {shown(word)}: write COLUMN=VALUE, and name each column once.")
        cells[name] = word[len(name) + 1 :]
    return cells


def _note_of(path: Path, cache: Path) -> Path:
    with path.open("rb") as file:
        return cache / "sampled" / hashlib.file_digest(file, "sha256").hexdigest()


def _codes_with(held: Sequence[Held], sampler: RowSampler, count: int, seed: int) -> Indices:
    """Keeping the rows that have the held cells gives the other columns exactly as they go with those."""
    places, wanted = [each.place for each in held], [each.code for each in held]

    def pieces() -> Iterator[Tensor]:
        found = drawn = 0
        while found < count:
            codes = sampler.piece(seed, drawn // ROWS_PER_PASS)
            kept = codes[(codes[:, places].numpy() == wanted).all(1)][: count - found]
            found, drawn = found + len(kept), drawn + ROWS_PER_PASS
            if found < count and drawn >= FIRST_DRAWS and found * MOST_DRAWS < count * drawn:
                raise InputError(
                    f"only {found:,} of {drawn:,} generated rows have the held cells, so {count:,} would take over "
                    f"{MOST_DRAWS:,} draws. Lower --count, or hold commoner values."
                )
            yield kept

    return np.concatenate(list(metered(pieces(), "Drawing rows", count, "rows")))
