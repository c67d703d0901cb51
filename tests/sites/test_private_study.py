"""What leaves the sites of a private study."""

import json
from pathlib import Path

import pytest

from fedminimax.cli import main
from tests.privacy.planted import FLAGS, SITES, facts_of, patients, shareable, traces_in, traces_in_encoding
from tests.sites.support import NAMES, invite, log, simulate, write_sites
from tests.support import TO_ROUNDING, gap, metrics, weights


@pytest.mark.parametrize("has_masks", [True, False])
def test_one_patients_values_are_in_no_message_and_no_file_that_may_be_shared(has_masks, programs):
    Path("data").mkdir()
    for seed, site in enumerate(SITES):
        patients(3000, seed, planted=site == "east").write_csv(f"data/{site}.csv")
    invite(*SITES)
    programs.serve(*FLAGS, "--rounds", 12, "--eval-every", 6, "--secure-aggregation", has_masks)
    for site in SITES:
        programs.join(site, "--epsilon", 6, compare=site == "east")
    programs.finish()

    assert not traces_in([*shareable("run"), *shareable("runs"), Path("serve.log")])
    assert not traces_in_encoding(facts_of("run")["encoding"])
    assert not Path("run/private").exists()
    assert facts_of("runs/east")["encoding"]["columns"] == facts_of("run")["encoding"]["columns"]
    assert gap(weights("runs/east"), weights("run")) == 0

    sent = [json.loads(line) for line in Path("runs/east/sent.jsonl").read_text().splitlines()]
    columns = [column for entry in sent for column in entry.get("summary", {}).get("columns", ())]
    assert {tuple(column) for column in columns} == (set() if has_masks else {("name", "tally")})
    figures = [entry["figures"] for entry in sent if "figures" in entry]
    assert {name for each in figures for name in each} == (set() if has_masks else {"rows", "sums"})
    assert [sorted(each["sums"]) for each in figures if "sums" in each] == [["test", "validation", "variance"]] * (
        not has_masks
    )
    private = {path.name for path in Path("runs/east/private").iterdir()}
    assert private >= {"alone", "baselines.csv", "metrics.csv", "report.json", "DO-NOT-SHARE.txt"}
    assert not {"alone", "baselines.csv", "metrics.csv", "report.json"} & {p.name for p in Path("runs/east").iterdir()}
    assert not {"data", "summary"} & json.loads(Path("runs/east/status.json").read_text()).keys()

    exact = [metrics(f"runs/{site}/private")[-1] for site in SITES]
    assert all(5.98 < row["epsilon"] <= 6 for row in exact)
    assert metrics("run")[-1]["auc"] == pytest.approx(sum(row["auc"] for row in exact) / 3, abs=0.04)
    assert metrics("run")[-1]["auc"] > 0.8
    assert "with noise, within the same ε" in " ".join(log("east").split())
    assert main(["predict", "runs/east", "data/east.csv", "--out", "scores.csv"]) == 0
    assert "probability" in Path("scores.csv").read_text()

    own_auc = f"{json.loads(Path('runs/east/private/report.json').read_text())['test']['auc']:.3f}"
    assert main(["card", "runs/east", "--out", "shared.html"]) == 0
    assert main(["card", "runs/east/private", "--out", "exact.html"]) == 0
    shared, exact_card = Path("shared.html").read_text(), Path("exact.html").read_text()
    assert own_auc in exact_card
    assert "This page has exact figures" in exact_card
    assert own_auc not in shared
    assert "only the card of its private/ has them" in shared


WHOLE_SITES = ["--dp", "client", "--epsilon", 3, "--statistics-epsilon", 0, "--local-steps", 2, "--rounds", 3]


@pytest.mark.parametrize("has_masks", [True, False])
def test_client_privacy_equals_its_simulation_and_under_masks_its_noise_is_shared(has_masks, programs):
    write_sites()
    invite(*NAMES)
    # Under masks the mean of the sites' positive shares is blurred, so only the pooled share is a simulation's.
    flags = [*WHOLE_SITES, "--privacy-seed", "known", *["--recipe", "published"] * has_masks]
    programs.serve(*flags, "--secure-aggregation", has_masks)
    for site in NAMES:
        programs.join(site)
    simulated = simulate(*flags, "--study", not has_masks)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    assert 2.99 < metrics("runs/east")[-1]["epsilon"] == metrics(simulated)[-1]["epsilon"] <= 3
