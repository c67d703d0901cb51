"""Sites that write their years with two digits agree with those that write them in full. The rows are synthetic."""

from datetime import date, timedelta
from pathlib import Path

import pytest

from fedminimax.config.starting import facts_of
from tests.data.tabular.support import write
from tests.sites.support import NAMES, UNMASKED, assert_alike, invite, simulate


def write_births(folder, forms):
    for number, (site, form) in enumerate(zip(NAMES, forms, strict=True)):
        births = [date(1935 + 10 * number, 1, 13) + timedelta(days=97 * row) for row in range(120)]
        write({"dob": [f"{day:{form}}" for day in births], "ill": [0, 1] * 60}, f"{folder}/{site}.csv")


@pytest.mark.slow
def test_a_study_has_the_encoding_of_the_years_in_full(programs):
    write_births("data", ["%m/%d/%y", "%d-%b-%y", "%F"])
    write_births("clean", ["%F"] * 3)
    invite(*NAMES)
    programs.serve("--rounds", 1, *UNMASKED)
    for site in NAMES:
        programs.join(site)
    programs.finish()

    runs = ("run", simulate("--rounds", 1, dataset="clean"))
    study, clean = (facts_of(Path(run, "model.safetensors"))["encoding"] for run in runs)
    assert study["centuries"] == "nearest"
    assert_alike(study["columns"], clean["columns"])
