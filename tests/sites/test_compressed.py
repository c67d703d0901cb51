"""Compressed replies at real sites, and a user's code that a site has not named. The rows are synthetic."""

import json
import os
from pathlib import Path

import pytest

from fedminimax import Config
from fedminimax.sites import terms
from fedminimax.sites.site.consent import RefusalError, config_for
from tests.sites.support import NAMES, UNMASKED, children, invite, simulate, write_sites
from tests.support import CHECKOUT, TO_ROUNDING, gap, metrics, weights

OWN = f"{CHECKOUT}/examples/compressor.py:TopSigns"


@pytest.mark.slow
@pytest.mark.parametrize("compress", ["randk:0.1", OWN], ids=["rand-k", "own"])
def test_a_study_equals_its_simulation_and_counts_the_bytes_on_the_wire(compress, programs):
    invite(*NAMES)
    write_sites()
    words = ["--compress", compress, "--primal-lr", 0.2, "--local-steps", 3, "--rounds", 3]
    programs.serve(*words, *UNMASKED)
    for site in NAMES:
        programs.join(site, *["--compress", OWN] * (compress == OWN), changes=[children.weighing_replies])
    programs.finish()
    assert gap(weights("run"), weights(simulate(*words))) < TO_ROUNDING
    sent = sum(int(line) for path in Path().glob("weighed-*") for line in path.read_text().split())
    assert metrics("run")[-1]["bytes_up"] == pytest.approx(sent, rel=0.05)


@pytest.mark.parametrize("setting", ["compress", "aggregator", "attack", "partition", "metrics"])
def test_a_site_imports_nothing_on_the_coordinators_word(setting):
    Path("planted.py").write_text(f"import os; os.mkdir({os.fspath(Path.cwd() / 'imported')!r})")
    study = terms.study_of(Config(dataset="table-at-sites"))
    study.settings[setting] = json.dumps(["planted:Part"] if setting == "metrics" else "planted:Part")
    with pytest.raises(RefusalError):
        config_for(study, Config(), "table")
    assert not Path("imported").exists()
