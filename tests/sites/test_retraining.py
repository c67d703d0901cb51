"""`serve --init`, when the data has grown."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from fedminimax import load
from fedminimax.data.splitting import TEST
from fedminimax.runs.storage.row_record import history_of
from tests.privacy.planted import facts_of
from tests.sites.consortium import first_study, hold, patients, read_json, write_year
from tests.sites.support import NAMES, invite, log
from tests.support import gap, weights

EVERYONE = (*NAMES, "south")


def roles(folder):
    """Return each row's role, in the order of the site's file."""
    return history_of(str(Path(folder, "model.safetensors").absolute()), "").runs[0].roles


def test_a_grown_consortium_retrains_from_the_coordinators_model(programs):
    write_year()
    invite(*NAMES)
    first_study(programs, "--max-fpr", 0.2)

    def with_new_ward(site, rows):
        return rows.with_columns(ward=pl.when(pl.col("dose") > 5.5).then(pl.lit("stroke unit")).otherwise("ward"))

    write_year(EVERYONE, 2025, with_new_ward, older=15)
    invite("south")
    hold(programs, "--init", "run", "--rounds", 4, sites=EVERYONE, out="second")

    assert facts_of("second")["encoding"]["columns"] == facts_of("run")["encoding"]["columns"]
    assert "stroke unit (new since --init" in " ".join(log("serve").split())
    assert "As in run: --label, --drop-columns, --max-fpr." in log("serve")
    assert gap(weights("runs/south"), weights("runs/east-2")) == 0
    tests = []
    for site in EVERYONE:
        folder = "runs/south" if site == "south" else f"runs/{site}-2"
        if site in NAMES:
            assert np.array_equal(roles(folder)[:400] == TEST, roles(f"runs/{site}") == TEST)
        table = load("run").predict(f"data/{site}.csv").filter(roles(folder) == TEST)
        own = read_json(f"{folder}/report.json")["earlier_model"]
        assert own["auc"] == pytest.approx(roc_auc_score(table["ill"].cast(int), table["score"]), abs=1e-6)
        tests.append(table)
    table, earlier = pl.concat(tests), read_json("second/report.json")["earlier_model"]
    assert earlier["auc"] == pytest.approx(roc_auc_score(table["ill"].cast(int), table["score"]), abs=0.003)
    assert earlier["sensitivity"] == pytest.approx((table.filter(ill="1")["prediction"] == "1").mean(), abs=0.02)
    assert "earlier model" in log("serve")
    assert "flatter" not in log("serve") + log("east")

    hold(programs, "--validate", "second", "--resamples", 100, sites=EVERYONE, out="validation")
    drift = read_json("validation/evaluation.json")["drift"]
    assert (drift["columns"], drift["not_compared"], list(drift["without_input"])) == ({}, [], ["ward"])


def test_a_site_without_its_earlier_folder_is_told_where_to_point(programs):
    write_year()
    invite(*NAMES)
    first_study(programs)
    shutil.move("runs/east", "archive")
    write_year(year=2025)
    programs.serve("--init", "run", "--rounds", 2, out="second")
    for site in NAMES:
        programs.join(site)
    assert programs.status("east") == 2
    assert "Give join that study's folder as --init" in log("east")
    programs.join("east", "--init", "archive")
    programs.finish()
    assert np.array_equal(roles("runs/east")[:400] == TEST, roles("archive") == TEST)
    assert Path("second/report.json").exists()


def test_both_ends_say_if_the_test_rows_may_have_been_trained_on(programs):
    write_year()
    invite(*NAMES)
    first_study(programs)
    shutil.rmtree("runs/east")
    hold(programs, "--init", "run", "--rounds", 2, "--keep-split", "false", out="second")
    for folder, name in (("second", "serve"), ("runs/east", "east")):
        assert read_json(f"{folder}/report.json")["may_flatter"]
        assert "may flatter the model" in log(name)


def test_a_private_study_keeps_its_split_by_the_rows_places_or_is_refused(programs):
    private = ["--dp", "example", "--epsilon", 8, "--privacy-seed", "1"]
    write_year(rows=1000)
    invite(*NAMES)
    first_study(programs, *private)
    write_year(year=2025)
    grown = pl.read_csv("data/east.csv")
    grown.reverse().write_csv("reversed.csv")
    programs.serve("--init", "run", "--rounds", 2, *private, out="second")
    for site in NAMES:
        programs.join(site, "--total-epsilon", 16, file="reversed.csv" if site == "east" else None)
    assert programs.status("east") == 2
    assert "give the new rows alone" in log("east")
    programs.join("east", "--total-epsilon", 16)
    programs.finish()
    for site in NAMES:
        assert np.array_equal(roles(f"runs/{site}-2")[:1000], roles(f"runs/{site}"))


def test_a_private_study_finds_several_earlier_files_in_one(programs):
    private = ["--dp", "example", "--epsilon", 8, "--privacy-seed", "1"]
    write_year()
    invite(*NAMES)
    first_study(programs, *private)
    years = {site: [pl.read_csv(f"data/{site}.csv")] for site in NAMES}
    for year, start, out in ((2025, "run", "second"), (2026, "second", "third")):
        for seed, (site, files) in enumerate(years.items()):
            files.append(patients(seed, year=year))
            pl.concat(files if out == "third" else files[1:]).write_csv(f"data/{site}.csv")
        hold(programs, "--init", start, "--rounds", 2, *private, out=out, of_site=lambda _: ["--total-epsilon", 30])
    assert np.array_equal(roles("runs/east-3")[:800], np.concatenate([roles("runs/east"), roles("runs/east-2")]))
    assert "may have learnt" not in log("east")
