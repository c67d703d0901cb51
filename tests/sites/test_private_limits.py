"""Groups and limits on their rates at the real sites of a private study."""

import json
from pathlib import Path

import polars as pl
import pytest

from tests.privacy.planted import WARD, facts_of, shareable, traces_in
from tests.privacy.test_groups import gap_and_error, people, releases, report
from tests.sites.support import NAMES, invite, log
from tests.support import metrics

FLAGS = ["--label", "y", "--split-column", "split", "--model", "linear", "--dp", "example", "--epsilon", 6]
FLAGS += ["--batch-size", 9000, "--local-steps", 1, "--rounds", 2, "--eval-every", 1]
# Two rounds do not close a gap, so these studies fall short.
pytestmark = pytest.mark.filterwarnings("ignore:the model of round")
LIMITED = ["--task", "constrained", "--constraint", "demographic_parity", "--protected", "ward", "--slack", 0.1]


def study(programs, *words):
    Path("data").mkdir()
    tables = [people(seed=seed) for seed in range(len(NAMES))]
    for site, table in zip(NAMES, tables, strict=True):
        table.write_csv(f"data/{site}.csv")
    invite(*NAMES)
    programs.serve(*FLAGS, *words)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    return pl.concat(tables)


def sent(site):
    return [json.loads(line) for line in Path(f"runs/{site}/sent.jsonl").read_text().splitlines()]


def consent(site):
    return " ".join(log(site).split())


def test_masked_sites_count_their_training_rows_once_and_with_noise(programs):
    table = study(programs, *LIMITED, "--primal-lr", 2)
    assert not traces_in([*shareable("run"), *shareable("runs"), Path("serve.log")])
    assert {entry["round"] for entry in sent("east") if "training_sums" in entry} == {2}
    (release,) = releases("runs/east")
    correction, limits = facts_of("run")["correction"], report()["constraint"]
    assert facts_of("runs/east")["correction"] == correction
    # Three sites' noise adds up, a row is in two counts, and running sums over 64 buckets have 2.39 times the noise.
    assert correction["noise"][0] == pytest.approx(release[-1] * (3 * 2) ** 0.5 * 2.39, rel=0.01)
    assert limits["training_gap"] == pytest.approx(gap_and_error(table, "train")[0], abs=5 * limits["training_noise"])
    assert limits["test_noise"] > 0
    assert metrics("run")[-1]["accuracy"] == pytest.approx(1 - gap_and_error(table, "test")[1], abs=0.08)
    assert 5.98 < metrics("runs/east/private")[-1]["epsilon"] <= 6
    assert "the groups of --protected that are too common to be one row's" in consent("east")
    assert "of the training rows, how many of each side and of each named group score above" in consent("east")


def test_a_site_without_masks_names_no_rare_group_either(programs):
    study(programs, "--task", "fair", "--fair-groups", "ward", "--secure-aggregation", "false")
    (told,) = (entry["summary"]["subgroups"] for entry in sent("east") if "summary" in entry)
    assert told.keys() == {"(rare)", "north", "south"}
    assert WARD not in Path("runs/east/sent.jsonl").read_text()
    assert all(0 < group["noise"] < 0.05 for group in report()["groups"].values())


def test_sites_whose_epsilon_covers_only_the_weights_count_no_training_rows(programs):
    table = study(programs, *LIMITED, "--statistics-epsilon", 0, "--primal-lr", 2)
    assert not any("training_sums" in entry for entry in sent("east"))
    assert "lie above some thresholds" not in consent("east")
    assert "was not checked on the training rows. On the test rows, the largest gap is" in log("serve")
    # Two rounds leave the gap that the wards have by nature.
    assert gap_and_error(table, "test")[0] > 0.2
    assert "it breaks its limit on the positive rate of 'North'" in facts_of("run")["shortfall"]
