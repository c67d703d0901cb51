"""`serve --validate`, held against `evaluate` on the pooled rows."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.inference.evaluation_report import false_alerts_beyond
from tests.sites.consortium import evaluated_pooled, first_study, hold, patients, read_json, records, write_year
from tests.sites.support import NAMES, UNMASKED, invite, log

FAST = ["--resamples", 400]
# These go by calls and sums, and so lose nothing in buckets.
EXACT = {"rows", "positives", "sensitivity", "specificity", "ppv", "npv", "threshold", "accuracy", "balanced_accuracy"}
EXACT |= {"log_loss", "rms_error", "absolute_error", "r2", "mean_error"}


def trained(label="ill", rows=None, **settings):
    """Return a model of other rows than the sites have."""
    (patients(99, 1500) if rows is None else rows).write_csv("elsewhere.csv")
    dropped = [name for name in ("seen", "stay", "grade", "ill") if name not in label.split(",")]
    quick = {"rounds": 6, "model": "linear", "charts": False, "quiet": True, "clients": 2}
    train(Config(dataset="elsewhere.csv", label=label, drop_columns=dropped, out="model", **quick | settings))
    return "model"


def assert_alike(found, expected):
    for key, record in expected.items():
        for name, value in record.items():
            if name in EXACT and value is not None and name in found[key]:
                assert found[key][name] == pytest.approx(value, rel=1e-6, abs=1e-8), (key, name)
            elif name in ("auc", "average_precision", "brier_score"):
                assert found[key][name] == pytest.approx(value, abs=0.003 if name == "auc" else 0.01), (key, name)
            elif name.endswith(("_low", "_high")) and found[key].get(name) is not None and value is not None:
                figure = name.rsplit("_", 1)[0]
                chance = 0.15 * (record[f"{figure}_high"] - record[f"{figure}_low"])  # Both are ends of resamples.
                assert found[key][name] == pytest.approx(value, rel=0.05, abs=max(0.04, chance)), (key, name)
        assert record.keys() - found[key].keys() == set(), key


@pytest.mark.parametrize("masks", [[], UNMASKED], ids=["masked", "unmasked"])
def test_old_and_new_sites_give_the_figures_of_the_pooled_rows(masks, programs):
    everyone = (*NAMES, "south")
    write_year()
    invite(*NAMES)
    first_study(programs)
    model = Path("run/model.safetensors").read_bytes()
    write_year(everyone, 2025, older=8)
    invite("south")
    slices = ["--by", "sex,age:50:70", "--time-column", "seen"]
    hold(programs, "--validate", "run", *slices, *FAST, *masks, sites=everyone, out="second")

    found = records("second")
    assert_alike(found, evaluated_pooled("run", *slices))
    assert len([key for key in found if key[0] == "(period)"]) == 8
    assert Path("run/model.safetensors").read_bytes() == model
    assert {"evaluation.csv", "calibration.png"} <= {path.name for path in Path("second").iterdir()}
    # A fifth of the first year was tested on. A new row may pass for a learnt one that has its values.
    assert found["(training)", "trained on", "1"]["rows"] == pytest.approx(3 * 320, abs=5)
    evaluation = read_json("second/evaluation.json")
    assert list(evaluation["drift"]["columns"]) == ["age"]
    assert evaluation["drift"]["not_compared"] == []
    assert {key[1] for key in found if key[0] == "(site)"} == (set(everyone) if masks else set())

    for site, folder in (("east", "runs/east-2"), ("south", "runs/south")):
        table = load("run").predict(f"data/{site}.csv")
        own = records(folder)["(all)", "(all)", "1"]
        assert own["auc"] == pytest.approx(roc_auc_score(table["ill"].cast(int), table["score"]), abs=1e-6)
        assert load(folder).predict(f"data/{site}.csv")["prediction"].equals(table["prediction"])
    if not masks:
        sent = [json.loads(line) for line in Path("runs/east-2/sent.jsonl").read_text().splitlines()]
        assert not any(each.get("figures") or each.get("summary") for each in sent)
    for folder in ("second", "runs/east-2", "runs/south"):
        assert main(["card", folder]) == 0
        assert "Drift since training" in Path("card.html").read_text()


@pytest.mark.parametrize(
    ("label", "task"), [("grade", "classify"), ("stay", "regress"), ("ill,again", "auc"), ("ill", "fair")]
)
def test_every_kind_of_label_gives_the_figures_of_the_pooled_rows(label, task, programs):
    def with_second_label(site, rows):
        again = pl.when(pl.int_range(pl.len()) % 7 > 0).then((pl.col("stay") > 4.5).cast(int))
        return rows.with_columns(again=again) if "," in label else rows

    model = trained(label, with_second_label("", patients(99, 1500)), task=task)
    write_year(change=with_second_label)
    invite(*NAMES)
    hold(programs, "--validate", model, "--by", "ward", *FAST)
    assert_alike(records("run"), evaluated_pooled(model, "--by", "ward"))
    assert read_json("run/evaluation.json")["drift"]["columns"] == {}


def test_sites_that_differ_learn_so_and_what_one_alone_has_stays_there(programs):
    def change(site, rows):
        rows = rows.with_columns(hospital=pl.lit(f"secret-{site}"))
        if site == "east":
            return rows.with_columns(pl.col("sex").str.head(1))
        return rows.drop("hospital", "dose") if site == "north" else rows.with_columns(ill=1 - pl.col("ill"))

    model = trained()
    write_year(change=change)
    invite(*NAMES)
    hold(programs, "--validate", model, "--by", "hospital,age", *FAST)
    assert "--recode sex:f=female,m=male" in log("east")
    assert "has no column 'dose'" in log("north")
    assert ["seems reversed" in log(site) for site in NAMES] == [False, False, True]
    assert set(read_json("run/evaluation.json")["drift"]["columns"]) == {"sex", "dose"}
    assert "no figures by 'hospital'" in log("serve")
    assert not any(b"secret-" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    # Ages have a mean of 60 and a deviation of 12, so each range holds about a quarter of the rows.
    ages = [each["rows"] for key, each in records("run").items() if key[0] == "age"]
    assert ages == pytest.approx([300] * 4, abs=70)


def test_a_range_that_one_site_alone_has_stays_there(programs):
    model = trained()
    write_year(change=lambda site, rows: rows.with_columns(age=pl.col("age") // 10) if site == "east" else rows)
    invite(*NAMES)
    hold(programs, "--validate", model, "--by", "age:15", *FAST)
    assert [key[1] for key in records("run")] == ["(all)", "15 or more"]


def test_the_training_files_have_not_drifted_whatever_the_masks_have_hidden_of_them(programs):
    def change(site, rows):
        rows = rows.with_columns(dose=pl.when(pl.int_range(pl.len()) % 20 > 0).then("dose"))
        if site == "east":
            return rows.drop("dose").with_columns(ward=pl.lit("east wing"))
        return rows.with_columns(age=pl.when(pl.int_range(pl.len()) % 2 > 0).then("age")) if site == "west" else rows

    write_year(change=change)
    invite(*NAMES)
    first_study(programs)
    hold(programs, "--validate", "run", *FAST, out="again")
    drift = read_json("again/evaluation.json")["drift"]
    assert (drift["columns"], set(drift["without_input"])) == ({}, {"age", "ward"})


def test_rows_without_a_label_do_not_pass_for_the_learnt_ones_that_they_equal():
    rows = patients(0, 600).with_columns(pl.col("age") // 10, pl.col("dose").round())
    model = trained(rows=rows.with_columns(ill=pl.when(pl.int_range(pl.len()) % 3 > 0).then("ill")))
    assert main(["evaluate", model, "elsewhere.csv", "--resamples", "100"]) == 0
    overall, test = records("evaluation")["(all)", "(all)", "1"], read_json("model/report.json")["test"]
    assert (overall["rows"], overall["auc"]) == (test["rows"], pytest.approx(test["auc"]))


def test_a_private_validation_is_near_the_truth_and_is_paid_for(programs):
    model = trained()
    write_year(rows=1500)
    invite(*NAMES)
    private = ["--validate", model, "--by", "sex", "--dp", "example", "--epsilon", 4, "--privacy-seed", "1", *FAST]
    hold(programs, *private)
    assert log("serve").index("rows of each class") < log("serve").index("has joined")
    found = records("run")
    for key, exact in evaluated_pooled(model, "--by", "sex").items():
        assert found[key]["auc_low"] < exact["auc"] < found[key]["auc_high"] < exact["auc"] + 0.08
        assert found[key]["sensitivity"] == pytest.approx(exact["sensitivity"], abs=0.08)
        assert found[key]["sensitivity"] != exact["sensitivity"]
    assert Path("runs/east/private/evaluation.json").exists()
    assert not Path("runs/east/evaluation.json").exists()

    programs.serve(*private, out="again")
    programs.join("east")
    assert programs.status("east") == 2
    assert "--total-epsilon 8" in log("east")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--validate", "model", "--rounds", "5"], "Leave --rounds out"),
        (["--by", "sex"], "--by is for a validation"),
        (["--validate", "model", "--epsilon", "1"], "both --dp example and --epsilon"),
        (["--validate", "model", "--out", "model"], "folder of the model"),
        (["--validate", "nowhere"], "is not a run folder"),
        (["--recode", "sex:M=Male"], "give it to that site's join"),
    ],
)
def test_mistakes_are_refused_before_any_site_is_kept_waiting(words, message, capsys):
    trained(rounds=1)
    invite(*NAMES)
    assert main(["serve", "--listen", "127.0.0.1:0", *words]) == 2
    assert message in capsys.readouterr().err


def test_drift_names_the_columns_that_have_moved_and_no_other():
    model = trained(max_fpr=0.1)
    rows = patients(1, 2000)
    ward = np.where(np.arange(2000) % 2, "surgery", rows["ward"])
    rows.with_columns(dose=pl.col("dose") + 2.5, ward=pl.Series(ward)).write_csv("moved.csv")
    assert main(["evaluate", model, "moved.csv", "--resamples", "100"]) == 0
    found = read_json("evaluation/evaluation.json")["drift"]["columns"]
    assert set(found) == {"dose", "ward"}
    assert float(found["dose"].split()[3]) == pytest.approx(2.5, abs=0.1)
    assert found["ward"].startswith("'surgery' is 6")
    assert "where --max-fpr was 0.1" in read_json("evaluation/evaluation.json")["warnings"][-1]


def test_false_alerts_are_judged_for_each_label_on_the_rows_that_were_not_trained_on():
    def record(by, subgroup, label, specificity):
        return {"by": by, "subgroup": subgroup, "label": label, "specificity": specificity}

    whole = [record("(all)", "(all)", "ill", 0.95), record("(all)", "(all)", "again", 0.85)]
    assert false_alerts_beyond(0.1, whole) == [
        "15.0% of the negatives of 'again' raise an alert, where --max-fpr was 0.1."
    ]
    (warning,) = false_alerts_beyond(0.1, [whole[0], record("(training)", "not known to be trained on", "ill", 0.75)])
    assert warning.startswith("25.0% of the negatives that are not known to be trained on")
