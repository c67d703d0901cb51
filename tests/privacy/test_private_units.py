"""A private run learns a column's unit from noisy counts, as it does a category. The rows are synthetic."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Config
from fedminimax.data.specs import SummarySpec
from fedminimax.data.summaries.tallies import SQUARED_LENGTH, Tally
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.privacy.secret import Secret
from tests.data.tabular.support import read, write

PRIVATE = {"dp": "example", "epsilon": 6, "privacy_seed": 1}
ROWS = 4000


def tally_of(values, unit, mechanism):
    nothing, words = np.full(len(values), np.nan), pl.Series([f"{value} {unit}" for value in values])
    amounts = np.array(values), np.full(len(values), unit, object)
    return Tally.of("x", nothing, nothing, words, np.ones(len(values)), mechanism, amounts)


@given(st.floats(-1e90, 1e90))
def test_no_amount_has_a_longer_part_in_a_tally_than_the_noise_allows_for(value):
    class Silent(Mechanism):
        def common(self, purpose, exact, most_values):
            assert len(exact) <= most_values
            return dict(exact)

    tally = tally_of([value], "kg", Silent(Secret("1"), deviation=0))
    assert len(tally.words) == 2
    assert np.square([*tally.sums.flat, *tally.words.values()]).sum() <= SQUARED_LENGTH + 1e-5


def test_sites_with_other_units_are_not_pooled():
    rng, mechanism = np.random.default_rng(0), Mechanism(Secret("1"), deviation=3, threshold_delta=1e-6)
    tallies = [tally_of(rng.normal(90, 9, 500), unit, mechanism) for unit in ("kg", "lb")]
    reason = Tally.added(tallies).encoding("x", "", SummarySpec.of(Config()))
    assert reason in ("in several units: kg, lb", "in several units: lb, kg")


def test_common_units_are_read_and_codes_stay_categories():
    rng = np.random.default_rng(0)
    counts, minutes = rng.integers(40, 300, ROWS), rng.integers(1440, size=ROWS)
    columns = {
        "power": [f"{count} bhp" for count in counts],
        "takes": [f"{count // 60}h {count % 60}m" for count in counts],
        "leaves": [f"{each // 60:02}:{each % 60:02}" for each in minutes],
        "network": rng.choice(["3G", "4G", "5G"], ROWS),
        "seen": [f"{count} times" for count in counts],
    }
    path = write(columns | {"y": minutes % 2})
    dataset = read(path, **PRIVATE)
    power, takes, leaves, network = dataset.encoding["columns"]
    assert (power["unit"], takes["unit"], leaves["cycles"]) == ("bhp", "seconds", [86_400])
    assert (power["mean"], power["scale"]) == pytest.approx((counts.mean(), counts.std()), rel=0.2)
    assert network["values"] == ["3g", "4g", "5g"]
    assert any(warning.endswith("Give --numeric seen.") for warning in dataset.warnings)
    assert read(path, numeric="seen", **PRIVATE).encoding["columns"][-1]["unit"] == "time"


@pytest.mark.parametrize("numeric", [(), "dose"])
def test_the_unit_of_a_few_rows_is_not_in_the_encoding(numeric):
    path = write({"dose": ["7 mg", "9 mg", *[""] * 398], "age": np.arange(400) % 50, "y": [0, 1] * 200})
    assert "mg" not in str(read(path, numeric=numeric, **PRIVATE).encoding)
