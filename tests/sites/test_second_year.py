"""What each site keeps and is told, the pages for a board, and a second year that is killed or began long ago."""

import html
import json
import re
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest

from fedminimax import load
from fedminimax.cli import main
from fedminimax.version import __version__
from tests.sites.consortium import first_study, hold, patients, read_json, records, write_year
from tests.sites.support import NAMES, children, invite, log
from tests.sites.test_stored_studies import SITES, STORED, fill_in_keys
from tests.support import gap, wait_until, weights


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", Path(page).read_text())).split())


def test_each_site_has_its_own_threshold_and_the_board_its_pages(programs):
    Path("data").mkdir()
    ages = {"east": -12, "north": 0, "west": 12}
    for seed, site in enumerate(NAMES):
        patients(seed, 1500, shift=-1, older=ages[site]).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    first_study(programs, "--max-fpr", 0.1, "--validation-share", 0.5, "--rounds", 10)

    shared = {}
    for seed, site in enumerate(NAMES):
        new = patients(10 + seed, 5000, shift=-1, older=ages[site])
        negatives = new.filter(ill=0)
        shared[site] = (load(f"runs/{site}/model.safetensors").predict(negatives)["prediction"] == "1").mean()
        own = load(f"runs/{site}").predict(negatives)
        assert (own["prediction"] == "1").mean() == pytest.approx(0.1, abs=0.045)
    assert shared["east"] < 0.04 < 0.17 < shared["west"]
    assert main(["export", "runs/west", "--out", "west.onnx"]) == 0
    session = onnxruntime.InferenceSession("west.onnx")
    feed = {
        each.name: negatives[each.name].to_numpy().astype(object if "string" in each.type else float)
        for each in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(["probability"], feed)[0], own["probability"], atol=1e-5)

    assert main(["card", "run"]) == 0
    card = text_of("card.html")
    for fact in (
        "whether 'ill' is '1'",
        "east, north, west",
        time.strftime("finished on %Y"),
        f"fedminimax {__version__}",
    ):
        assert fact in card
    assert "worst site not known here, since masks hide" in card
    assert "from the model: stay --drop-columns" in card
    sent = [json.loads(line) for line in Path("runs/east/sent.jsonl").read_text().splitlines()]
    page, replies = text_of("runs/east/sent.html"), sum("reply" in each for each in sent)
    assert f"sent {len(sent)} messages" in page
    assert f"model updates or gradients {replies} {replies} " in page
    assert "surgery" not in page


@pytest.mark.parametrize("has_masks", [True, False])
def test_sites_that_differ_are_told_in_a_study(has_masks, programs):
    def change(site, rows):
        if site == "east":
            return rows.with_columns(pl.col("sex").str.head(1))
        if site == "south":
            return rows.head(150).with_columns(ill=1 - pl.col("ill"))
        return rows.drop("dose") if site == "north" else rows

    sites = (*NAMES, "south")
    write_year(sites, change=change)
    invite(*sites)
    first_study(programs, "--secure-aggregation", has_masks, "--rounds", 10, sites=sites)
    assert ["--recode sex:f=female,m=male" in log(site) for site in sites] == [True, False, False, False]
    assert ["seems reversed" in log(site) for site in sites] == [False, False, False, True]
    assert "north has no column 'dose'" in log("serve")
    assert main(["predict", "runs/north", "data/north.csv"]) == 0
    assert main(["card", "run"]) == 0
    assert "north has no column 'dose'" in text_of("card.html")
    assert ("worst site south" in text_of("card.html")) == (not has_masks)
    assert ("surgery (" in text_of("runs/west/sent.html")) == (not has_masks)

    programs.serve("--init", "run", out="second")
    pl.read_csv("data/east.csv").with_columns(age=None).write_csv("blank.csv")
    programs.join("east", "--dry-run", file="blank.csv")
    assert programs.status("east") == 0
    said = log("east").rpartition("Connected to")[2]
    assert "--recode sex:f=female,m=male" in said
    assert "'age' is blank in every row here" in said


def test_a_small_private_study_says_so_first_and_still_has_a_threshold(programs):
    write_year(rows=700, shift=-2)
    invite(*NAMES)
    first_study(programs, "--dp", "example", "--epsilon", 3, "--privacy-seed", "1", "--max-fpr", 0.2, "--rounds", 20)
    said = " ".join(log("serve").split())
    assert said.index("test rows of each class") < said.index("The sites have 2,100 rows") < said.index("rarer side")
    assert "undefined positive" not in said
    assert "test rows of each class" in " ".join(log("east").split())
    report, new = read_json("run/report.json"), patients(9, 5000, shift=-2)
    assert report["estimated"]
    assert report["test"]["auc_range"][0] < report["test"]["auc_range"][1]
    table = load("run").predict(new)
    assert table["probability"].mean() == pytest.approx(new["ill"].mean(), rel=0.6)
    assert (table.filter(ill="0")["prediction"] == "1").mean() == pytest.approx(0.2, abs=0.12)
    assert Path("runs/east/private/own-threshold.json").exists()
    assert not Path("runs/east/own-threshold.json").exists()
    assert "so only rough" in log("east")
    assert "findings" not in read_json("runs/east/status.json")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["validation", "retraining"])
def test_a_kill_at_each_step_loses_nothing(job, programs):
    """The coordinator and a site each die once before and once after every kind of message."""
    write_year(rows=200)
    invite(*NAMES)
    first_study(programs)
    write_year(year=2025, rows=200)
    words = (
        ["--validate", "run", "--by", "sex", "--resamples", 100]
        if job == "validation"
        else ["--init", "run", "--rounds", 2]
    )
    words += ["--join-time", "3s"]
    hold(programs, *words, out="unbroken")

    listen = programs.address
    starts = {site: partial(programs.join, site, "--out", f"again/{site}", address=listen) for site in NAMES}
    starts["east"] = partial(starts["east"], changes=[children.site_dying_at_each_step])
    starts["serve"] = partial(
        programs.start,
        "serve",
        "serve",
        "--listen",
        listen,
        "--out",
        "killed",
        "--charts",
        "false",
        *words,
        changes=[children.coordinator_dying_at_each_step],
    )
    for start in starts.values():
        start()

    def restart_the_dead():
        for name, process in list(programs.running.items()):
            if process.exitcode is not None:
                assert programs.status(name) in (0, -9), log(name)
                if process.exitcode:
                    starts[name]()
        return not programs.running

    wait_until(restart_the_dead)
    deaths = Path("deaths").read_text().splitlines()
    assert len([each for each in deaths if each.startswith("site")]) >= 8
    assert len(deaths) >= 16
    if job == "validation":
        assert records("killed") == records("unbroken")
        assert records("again/east") == records("runs/east-2")
    else:
        assert gap(weights("killed"), weights("unbroken")) == gap(weights("again/east"), weights("unbroken")) == 0
        assert read_json("killed/report.json") == read_json("unbroken/report.json")
        assert read_json("again/east/own-threshold.json") == read_json("runs/east-2/own-threshold.json")


def test_a_stored_validation_goes_on_and_a_stored_threshold_is_used(programs):
    """The validation was stopped before its figures were written."""
    for stored in (STORED, STORED.with_name("format-3")):
        shutil.copytree(stored, ".", dirs_exist_ok=True)
    table = load("runs/east").predict("data/east.csv")
    expected = 1 / (1 + np.exp(-(1.8864527238754003 * table["score"].to_numpy() + 0.7380878459597707)))
    np.testing.assert_allclose(table["probability"], expected)
    assert (table["prediction"] == "yes").to_list() == (expected >= 0.2844370146003613).tolist()

    fill_in_keys(Path("federation"))
    study = read_json("validation/agreement.json")["study"]["id"]
    hold(programs, "--validate", "run", "--resamples", 100, sites=SITES, out="validation")
    assert read_json("runs/east-2/agreement.json")["study"]["id"] == study
    assert next(iter(records("validation").values()))["rows"] == 280


def test_a_stored_model_that_is_fetched_again_predicts_as_it_did(programs):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    fill_in_keys(Path("federation"))
    before = load("runs/east").predict("data/east.csv")
    hold(programs, "--join-time", "1m", sites=SITES)
    assert Path("runs/east/sent.html").exists()
    assert load("runs/east").predict("data/east.csv").equals(before)


def test_a_study_of_the_first_release_is_validated_and_retrained_on_grown_files(programs):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    fill_in_keys(Path("federation"))
    for site in SITES:
        rows = pl.read_csv(f"data/{site}.csv")
        pl.concat([rows, rows.head(50).with_columns(pl.col("age") + 7, pl.col("patient") + "-new")]).write_csv(
            f"data/{site}.csv"
        )
    before = load("runs/east").predict("data/east.csv")
    hold(programs, "--validate", "run", "--resamples", 100, sites=SITES, out="validation")
    sizes = {key[1]: each["rows"] for key, each in records("validation").items()}
    tested = read_json("run/report.json")["test"]["rows"]
    assert (sizes["(all)"], sizes["trained on"]) == (380, 280 - tested)
    hold(programs, "--init", "run", "--rounds", 2, sites=SITES, out="second")
    assert "earlier_model" in read_json("second/report.json")
    assert load("runs/east").predict("data/east.csv").equals(before)
    for folder in ("run", "runs/east", "validation", "second", "runs/east-3"):
        assert main(["card", folder]) == 0
