"""A study with --group-column gives no interval that takes a patient's rows to be independent."""

import json
from pathlib import Path

import pytest

from tests.sites.support import NAMES, invite, log
from tests.tasks.test_grouped_rows import COPIES, widths, write_patients

SITES = NAMES[:2]


@pytest.mark.slow
def test_the_sites_intervals_go_by_patients_and_the_pooled_counts_give_none(programs):
    Path("data").mkdir()
    invite(*SITES)
    programs.serve("--rounds", 2, "--model", "linear", "--split-column", "split", "--group-column", "patient")
    for seed, site in enumerate(SITES):
        write_patients(f"data/{site}.csv", COPIES, seed=seed)
        programs.join(site)
    programs.finish()

    pooled = json.loads(Path("run/report.json").read_text())
    own = [json.loads(Path("runs", site, "report.json").read_text())["test"] for site in SITES]
    assert all(0.6 < widths(test)[0] < 1.5 for test in own)
    assert [pooled["clients"][site]["auc_interval"] for site in SITES] == [test["auc_interval"] for test in own]
    assert pooled["test"]["auc_interval"] is None
    assert "The pooled AUC has no interval" in log("serve")
