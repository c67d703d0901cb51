"""Sites agree on a column's unit, or are told that they do not. The rows are synthetic."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax.config.starting import facts_of
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.differences import kind_mismatches
from tests.data.tabular.support import write
from tests.sites.support import NAMES, assert_alike, invite, simulate


def write_site(site, unit):
    rng = np.random.default_rng(NAMES.index(site))
    counts, minutes = rng.integers(64, 256, 200), rng.integers(1440, size=200)
    clock = "{0}:{1:02}" if site == "east" else "{0:02}:{1:02}:00"
    columns = {
        "weight": [f"{count} {unit}" for count in counts],
        "seen": [clock.format(*divmod(m, 60)) for m in minutes],
    }
    write(columns | {"ill": [0, 1] * 100}, f"data/{site}.csv")


@pytest.mark.parametrize(
    ("units", "odd"),
    [(["kg", "lb", "kg"], ["north"]), (["", "", "kg"], ["west"]), (["", "$", ""], []), (["", "$", "€"], ["west"])],
)
def test_which_sites_differ_in_their_unit(units, odd):
    columns = [{"x": ColumnSummary(9, 0, kind="number", unit=unit)} for unit in units]
    summaries = {site: Summary([""], np.ones((3, 1)), own) for site, own in zip(NAMES, columns, strict=True)}
    assert list(kind_mismatches(summaries)) == odd


@pytest.mark.slow
def test_a_site_with_another_unit_is_refused_under_masks_and_joins_once_it_has_converted(programs):
    for site, unit in zip(NAMES, ("kg", "lbs", "Kg"), strict=True):
        write_site(site, unit)
    invite(*NAMES)
    programs.serve("--rounds", 1)
    for site in NAMES:
        programs.join(site)
    programs.wait_for("north", "'weight' holds numbers in lb at north, and in kg at")
    assert programs.status("north")

    write_site("north", "kilos")
    programs.join("north")
    programs.finish()
    study, simulated = (
        facts_of(Path(run, "model.safetensors"))["encoding"] for run in ("run", simulate("--rounds", 1))
    )
    assert [(column["unit"], column["cycles"]) for column in study["columns"]] == [("kg", []), ("seconds", [86_400])]
    assert_alike(study["columns"], simulated["columns"])
