"""A private study counts a group's rows at every site, also where they are too few to be named."""

import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax.data.summaries.group_sketch import LENGTH, sizes_from, sketch_of
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.privacy.secret import Secret
from tests.sites.conftest import programs  # noqa: F401
from tests.sites.support import NAMES, UNMASKED, invite


def sketches(sites, deviation):
    return [sketch_of(rows, Mechanism(Secret(str(place)), deviation)) for place, rows in enumerate(sites)]


def test_a_row_moves_the_sketch_by_a_length_of_one():
    with_it, without = (np.array(*sketches([{"a": 50, "b": rows}], 1e-9))[:LENGTH] for rows in (1, 0))
    assert np.linalg.norm(with_it - without) == pytest.approx(1)


@pytest.mark.parametrize("others", [0, 600])
def test_the_sizes_are_those_of_all_the_sites_but_for_the_noise(others):
    sites = [{"a": 3000, "b": 120}, *[{"a": 3000, "b": 40}] * 3]
    sites[0] = sites[0] | {f"rare {place}": 10 for place in range(others // 10)}
    sizes = sizes_from(sketches(sites, 5), {"a": 12_000, "b": 120, "(rare)": 120 + others})
    assert sizes == pytest.approx({"a": 12_000, "b": 240, "(rare)": others}, abs=4 * 5 * math.sqrt(4 * 2))
    assert bool(sizes["(rare)"]) == bool(others)
    assert sum(sizes.values()) == 12_240 + others


def test_with_more_names_than_the_sketch_has_sums_the_told_counts_decide():
    told = {str(place): 100 + place for place in range(LENGTH + 100)}
    assert sizes_from(sketches([told], 1), told) == pytest.approx(told | {"(rare)": 0}, abs=15)


def without_noise():
    """A name still needs the count that the noise would call for."""
    Mechanism.noisy = lambda self, purpose, exact: exact


@pytest.mark.parametrize("masks", [(), UNMASKED], ids=["masked", "unmasked"])
def test_a_study_counts_a_group_that_only_one_site_names(masks, programs):  # noqa: F811
    Path("data").mkdir()
    for seed, (site, few) in enumerate(zip(NAMES, (150, 20, 20), strict=True)):
        x = np.random.default_rng(seed).normal(size=1100)
        split, ward = ["train"] * 1000 + ["test"] * 100, ["small"] * few + ["large"] * (1100 - few)
        pl.DataFrame({"x": x, "ward": ward, "split": split, "y": x > 0}).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    private = ["--dp", "example", "--epsilon", 3, "--validation-share", 0]
    fair = ["--task", "fair", "--fair-groups", "ward", "--split-column", "split", "--model", "linear", "--rounds", 1]
    programs.serve(*private, *fair, *masks)
    for site in NAMES:
        programs.join(site, "--epsilon", 3, changes=[without_noise])
    programs.finish()
    sizes = json.loads(Path("run/agreement.json").read_text())["plan"]["subgroups"]
    assert sizes == pytest.approx({"large": 2810, "small": 190, "(rare)": 0}, abs=1)
