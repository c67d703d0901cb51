"""From cells to codes and back, with no network between them."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedminimax import Config
from fedminimax.data.summaries.for_generators import capped
from fedminimax.data.tabular.codes.writing import table_of
from fedminimax.training.build import read_data

ROWS = 400
RNG = np.random.default_rng(0)
MOMENTS = np.datetime64("2021-01-01T00:00:00") + RNG.integers(0, 10**8, ROWS).astype("timedelta64[s]")


def round_trip(cells, as_text=True, **flags):
    """Return the column's encoding, and a cell for the code of each training row."""
    pl.DataFrame({"value": cells, "label": ["a", "b"] * (len(cells) // 2)}).write_csv("rows.csv")
    dataset = read_data(Config(task="gan", dataset="rows.csv", **flags))
    columns, codes = dataset.encoding["columns"], dataset.train.values.long().numpy()
    return columns[0], table_of(columns, codes, np.random.default_rng(1).random(codes.shape), [], as_text)["value"]


def dates(pattern):
    return [moment.strftime(pattern) for moment in MOMENTS.tolist()]


@pytest.mark.parametrize(
    ("cells", "pattern", "dtype"),
    [
        ([f"{x}" for x in RNG.integers(-50, 5000, ROWS)], r"-?\d{1,4}", pl.Int64),
        ([f"{x}.0" for x in RNG.integers(20, 80, ROWS)], r"\d\d\.0", pl.Float64),
        ([f"{x:.2f}" for x in RNG.gamma(2, 30, ROWS)], r"\d+\.\d\d", pl.Float64),
        ([f"{x:.3f}".rstrip("0").rstrip(".") for x in RNG.random(ROWS)], r"0(\.\d{0,2}[1-9])?", pl.Float64),
        ([f"{x:.2f}".replace(".", ",") for x in RNG.gamma(2, 30, ROWS)], r"\d+\.\d\d", pl.Float64),
        ([f"{25 * x}" for x in RNG.integers(100, 260, ROWS)], r"\d\d(00|25|50|75)", pl.Int64),
        ([f"{x / 2:g}" for x in RNG.integers(1, 400, ROWS)], r"\d+(\.5)?", pl.Float64),
        ([f"{x:,}" for x in RNG.integers(500, 9_000_000, ROWS)], r"\d{3,7}", pl.Int64),
        ([f"{x:,}".replace(",", "\u202f") for x in RNG.integers(500, 9_000_000, ROWS)], r"\d{3,7}", pl.Int64),
        ([f"{x:.4E}" for x in RNG.integers(100, 999, ROWS) / 10], r"\d\d(\.\d)?", pl.Float64),
        ([f"{x:.3e}" for x in RNG.lognormal(-20, 1, ROWS)], r"0\.0{6}\d+", pl.Float64),
        ([f"€{x:.2f}" for x in RNG.gamma(2, 30, ROWS)], r"€\d+\.\d\d", pl.String),
        ([f"{x:.1f}%" for x in RNG.uniform(10, 99, ROWS)], r"\d\d\.\d%", pl.String),
        ([f"{x} m2" for x in RNG.integers(20, 200, ROWS)], r"\d+ m2", pl.String),
        ([f"{x} months" for x in RNG.integers(2, 99, ROWS)], r"\d\d? months", pl.String),
        (dates("%H:%M:%S"), r"[012]\d:[0-5]\d:[0-5]\d", pl.String),
        (dates("%Y-%m-%d"), r"202\d-\d\d-\d\d", pl.Date),
        (dates("%-m/%-d/%Y"), r"[1-9]\d?/[1-9]\d?/202\d", pl.Date),
        (dates("%d-%b-%y"), r"\d\d-[A-Z][a-z]{2}-2\d", pl.Date),
        (dates("%-d-%b-%y"), r"[1-9]\d?-[A-Z][a-z]{2}-2\d", pl.Date),
        ([f"${x}.99" if x < 50 else "0" for x in RNG.integers(1, 150, ROWS)], r"\$\d+(\.\d+)?", pl.String),
        (dates("%Y-%m-%dT%H:%M:%SZ"), r"202\d-\d\d-\d\dT\d\d:\d\d:\d\dZ", pl.Datetime),
        (["true", "false"] * (ROWS // 2), "true|false", pl.Boolean),
        (["New York", "new york", "New York", "ÅRHUS"] * (ROWS // 4), "New York|ÅRHUS", pl.String),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_cells_come_back_in_their_notation_and_type(cells, pattern, dtype):
    _, written = round_trip(cells)
    assert written.filter(~written.str.contains(f"^(?:{pattern})$")).to_list() == []
    assert written.n_unique() > min(len(set(cells)), 60) / 2
    assert round_trip(cells, as_text=False)[1].dtype == dtype


@pytest.mark.parametrize("blank", ["NA", "?", "", "-999"])
def test_missing_cells_keep_their_share_and_their_spelling(blank):
    cells = [blank if row % 5 == 0 else str(row % 37) for row in range(ROWS)]
    _, written = round_trip([cell or None for cell in cells], missing=["-999"])
    assert (written.fill_null("") == blank).mean() == pytest.approx(0.2, abs=0.04)
    assert round_trip([cell or None for cell in cells], as_text=False, missing=["-999"])[1].null_count() > 40


@settings(max_examples=25)
@given(
    st.sampled_from(["normal", "lognormal", "uniform", "standard_cauchy"]),
    st.integers(-3, 5),
    st.sampled_from([0, 0, 2000, -7]),
    st.integers(0, 4),
    st.sampled_from([30, 400]),
)
def test_numbers_stay_within_the_real_range_and_on_its_grid(shape, power, offset, decimals, rows):
    values = (getattr(np.random.default_rng(rows), shape)(size=rows) * 10.0**power + offset).round(decimals)
    _, numbers = round_trip(
        [f"{value:.{decimals}f}" for value in values], as_text=False, numeric=["value"], decimal="point"
    )
    assert values.min() <= numbers.min() <= numbers.max() <= values.max()
    assert (numbers.to_numpy().round(decimals) == numbers.to_numpy()).all()
    assert np.quantile(values, 0.2) <= numbers.median() <= np.quantile(values, 0.8)


def test_a_value_that_rows_share_comes_back_exactly():
    cells = np.where(np.arange(ROWS) % 10 == 0, 15_024, RNG.integers(1000, 99_000, ROWS))
    assert (round_trip(cells, as_text=False)[1] == 15_024).mean() == pytest.approx(0.1, abs=0.03)


def test_no_range_runs_across_the_values_that_rows_share():
    cells = RNG.normal(10, 2.8, 4000).round(1)
    column, _ = round_trip(cells)
    assert (
        max(
            ((low <= cells) & (cells <= high)).mean() for low, high in zip(column["lows"], column["highs"], strict=True)
        )
        < 0.1
    )


def test_nothing_in_the_encoding_is_of_fewer_than_five_rows():
    salaries = np.append(RNG.integers(20_000, 90_000, ROWS - 4), [7_654_321] * 4)
    column, _ = round_trip(salaries)
    assert max(column["highs"]) < 90_000
    assert round_trip(["nurse", "clerk"] * 198 + ["Astronaut"] * 4)[0]["spellings"] == ["clerk", "nurse"]


@given(st.lists(st.floats(-1e9, 1e9, allow_subnormal=False), min_size=10, max_size=60))
def test_capped_ends_rest_on_enough_rows_and_move_few(values):
    values = np.array(values)
    ends = capped(values, 5)
    assert min((ends == ends.min()).sum(), (ends == ends.max()).sum()) >= 5
    assert (ends != values).sum() <= 2 * 9
