"""Synthetic rows from real sites."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import load
from fedminimax.cli import main
from tests.generators.tables import FLAGS, admissions
from tests.privacy import planted
from tests.sites.support import NAMES, UNMASKED, invite, log, simulate
from tests.support import TO_ROUNDING, gap, metrics, status, weights


def hold_study(programs, *words, suffix="csv", compare=()):
    invite(*NAMES)
    programs.serve(*FLAGS, *words)
    for site in NAMES:
        programs.join(site, file=f"data/{site}.{suffix}", compare=site in compare)
    programs.finish()


def write_admissions(change=lambda site, rows: rows):
    Path("data").mkdir()
    for seed, site in enumerate(NAMES):
        change(site, admissions(500, seed)).write_csv(f"data/{site}.csv")


def test_a_study_without_masks_is_its_simulation(programs):
    write_admissions()
    hold_study(programs, *UNMASKED, compare=["east"])
    simulated = simulate(*FLAGS)
    assert planted.facts_of("run")["encoding"]["columns"] == planted.facts_of(simulated)["encoding"]["columns"]
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    ours, theirs = metrics("run")[0], metrics(simulated)[0]
    assert ours["test_loss"] == pytest.approx(theirs["test_loss"], rel=1e-5)
    assert ours["utility_auc"] == pytest.approx(theirs["utility_auc"], abs=0.003)
    assert ours["column_distance"] == pytest.approx(theirs["column_distance"], abs=0.04)
    assert "utility_auc on this site's test rows" in log("east")


def test_a_tail_is_kept_beyond_the_last_value_that_masked_sites_share(programs):
    Path("data").mkdir()
    for seed, site in enumerate(NAMES):
        rng = np.random.default_rng(seed)
        weights = np.where(rng.random(900) < 0.1, 85, rng.normal(75 + seed, 12, 900).round(2))
        pl.DataFrame({"weight": weights, "ill": rng.integers(2, size=900)}).write_csv(f"data/{site}.csv")
    hold_study(programs, "--rounds", 2)
    assert (load("run").sample(5000)["weight"] > 90).mean() == pytest.approx(0.9 * 0.122, abs=0.04)


def test_masked_sites_keep_the_bounds_that_they_share_and_their_constant_columns(programs):
    Path("data").mkdir()
    for seed, site in enumerate(NAMES):
        rng = np.random.default_rng(seed)
        ago = pl.Series(rng.exponential(300, 600).astype(int))
        rows = pl.DataFrame({"ago": ago, "free": rng.triangular(0, 365, 365, 600).round(1), "ill": ago % 2})
        seen = date(2024, 12, 28 - seed) - pl.duration(days="ago")
        rows.select(seen=seen, free="free", country=pl.lit("Canada"), licence=None, ill="ill").write_csv(
            f"data/{site}.csv"
        )
    hold_study(programs, "--rounds", 2)
    rows = load("run").sample(5000)
    assert date(2024, 12, 1) < rows["seen"].max() <= date(2024, 12, 31)
    assert 355 < rows["free"].max() <= 370
    assert (set(rows["country"]), set(rows["licence"])) == ({"Canada"}, {None})


def test_masked_sites_make_a_table_that_none_of_them_has(programs):
    def own_part(site, rows):
        """Each site lacks one ward, and writes the outcomes in its own way."""
        lacking = dict(zip(NAMES, ["Surgery", "ICU", "Day Clinic"], strict=True))[site]
        rows = rows.filter(pl.col("ward") != lacking)
        return rows.with_columns(pl.col("outcome").str.to_uppercase()) if site == "west" else rows

    write_admissions(own_part)
    hold_study(programs, "--rounds", 16, "--eval-every", 8, "--score-samples", 1000)
    rows = load("runs/east").sample(2000)
    assert rows.equals(load(f"run/{status('run')['model']}").sample(2000))
    assert (set(rows["ward"]), set(rows["outcome"])) == ({"Surgery", "ICU", "Day Clinic"}, {"Ill", "Well"})
    assert rows["fee"].str.contains(r"^\$\d+\.\d\d$").all()
    real = (
        pl.concat(admissions(500, seed) for seed in range(3))["weight"]
        .str.strip_suffix(" kg")
        .cast(float, strict=False)
    )
    made = rows["weight"].str.strip_suffix(" kg").cast(float)
    assert [made.quantile(q) for q in (0.02, 0.5, 0.97)] == pytest.approx(
        [real.quantile(q) for q in (0.02, 0.5, 0.97)], abs=4
    )
    assert metrics("run")[-1]["utility_auc"] > 0.85
    assert metrics("run")[-1]["copies"] < 0.05
    screen = " ".join(log("east").split())
    told = ("any holder can draw", "spellings and notations", "pairs of columns", "beside a training row")
    assert all(words in screen for words in told)
    assert main(["card", "run", "--out", "card.html"]) == main(["card", "runs/east", "--out", "east.html"]) == 0


def assert_no_trace(run, files):
    rows = load(run).sample(50_000)
    assert not planted.traces_in(files)
    assert set(rows["ward"]) == {"surgery", "cardiology", "oncology"}
    assert rows["dose"].max() < 1000
    assert all(rows[name].null_count() == len(rows) for name in {"assay", "remark"} & {*rows.columns})
    assert "pair_distance" not in metrics(run)[-1]
    assert 0 < metrics(run)[-1]["column_distance"] < 0.2


PRIVATE = [*planted.FLAGS[:8], "--rounds", 4]


def test_a_planted_row_is_in_no_sample_or_file_of_a_private_study(programs):
    Path("data").mkdir()
    for seed, site in enumerate(NAMES):
        planted.patients(3000, seed, planted=site == "east").write_csv(f"data/{site}.csv")
    hold_study(programs, *PRIVATE)
    assert_no_trace("run", [*planted.shareable("run"), *planted.shareable("runs"), Path("serve.log")])
    assert 5.9 < metrics("runs/east/private")[-1]["epsilon"] <= 6


@pytest.mark.parametrize("model", ["table-chain", "dense-gan"])
def test_nor_of_a_private_simulation(model):
    planted.patients(6000).write_csv("rows.csv")
    run = simulate(*FLAGS, *PRIVATE, "--clients", 2, "--model", model, dataset="rows.csv")
    assert main(["card", run, "--out", f"{run}/card.html"]) == 0
    assert_no_trace(run, planted.shareable(run))
    assert json.loads(Path(run, "report.json").read_text()).keys() == {"format", "round", "likeness", "figures"}


def test_masked_sites_agree_on_the_scale_of_their_signals(programs):
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        signals = np.random.default_rng(number).normal([[100 + number], [-3]], [[9], [0.1]], (200, 2, 12))
        np.savez(f"data/{site}.npz", x=signals)
    hold_study(programs, suffix="npz")
    moments = planted.facts_of("run")["moments"]
    assert moments == {"means": pytest.approx([101, -3], rel=0.01), "deviations": pytest.approx([9, 0.1], rel=0.05)}
    assert load("runs/west").sample(3).shape == (3, 2, 12)
    assert 0 < metrics("run")[-1]["pair_distance"] <= 1
