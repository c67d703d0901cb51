"""A private site does not name a label that only a few of its rows have. The rows are synthetic."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import load
from tests.sites.support import NAMES, UNMASKED, invite, log


@pytest.mark.slow
@pytest.mark.parametrize("masks", [(), UNMASKED], ids=["masked", "unmasked"])
def test_the_coordinator_of_a_private_study_never_reads_a_label_of_two_rows(masks, programs):
    Path("data").mkdir()
    # The second site has as few rows of a label that the others name.
    rare = (["quokka"] * 2 + ["c"] * 60, ["c"] * 2, ["c"] * 60)
    for seed, (site, own) in enumerate(zip(NAMES, rare, strict=True)):
        y = [*own, *["a", "b"] * 300]
        pl.DataFrame({"x": np.random.default_rng(seed).normal(size=len(y)), "y": y}).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    programs.serve("--task", "classify", "--dp", "example", "--epsilon", 8, "--rounds", 2, *masks)
    for site in NAMES:
        programs.join(site, "--epsilon", 8)
    programs.finish()
    assert list(load("run").classes) == ["a", "b", "c"]
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"quokka" in path.read_bytes()]
    assert "no class 'quokka', so those rows are left out" in log(NAMES[0])
    assert "left out" not in log(NAMES[1])
