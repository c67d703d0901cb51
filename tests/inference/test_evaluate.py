"""`evaluate`, and `predict` and `export` for listed images and several labels."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.inference import evaluating
from tests.inference.runs import numbers, predicted, trained, write_customers, write_pixels
from tests.scans import LISTED, marks, write_rows, write_scans

SITES = LISTED | {"client_column": "site", "group_column": "patient", "split_column": "split", "validation_share": 0.3}
BOTH = {"label": "mass,fluid level"}


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(evaluating, "calibration_picture", lambda _: b"")


def evaluated(data, *flags, run="run"):
    assert main(["evaluate", run, data, "--resamples", "100", "--device", "cpu", *flags]) == 0
    evaluation = json.loads(Path("evaluation/evaluation.json").read_text())
    return {(record["subgroup"], record["label"]): record for record in evaluation["figures"]}, evaluation


def assert_scikit_learns(record, truth, score, probability, called, specificity=0.9):
    false_rate, true_rate, _ = sk.roc_curve(truth, score, drop_intermediate=False)
    expected = {
        "rows": len(truth),
        "auc": sk.roc_auc_score(truth, score),
        "average_precision": sk.average_precision_score(truth, score),
        "sensitivity_at_specificity": true_rate[1 - false_rate >= specificity - 1e-9].max(),
        "sensitivity": sk.recall_score(truth, called),
        "specificity": sk.recall_score(~truth, ~called),
        "ppv": sk.precision_score(truth, called),
        "brier_score": sk.brier_score_loss(truth, probability),
    }
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_tables_figures_are_scikit_learns_overall_and_by_subgroup():
    for out, seed in (("run", 0), ("other", 1)):
        trained(dataset=write_customers("old.csv", 400, 0), positive="yes", seed=seed, primal_lr=0.3, out=out)
    new = write_customers("new.csv", 300, 1)
    records, evaluation = evaluated(new, "--by", "job,age", "--specificity", "0.8", "--against", "other")
    rival, scores = numbers(predicted(new, run="other")["score"]), predicted(new)
    truth, called = (np.array(scores[name]) == "yes" for name in ("y", "prediction"))
    score, probability, age = (numbers(scores[name]) for name in ("score", "probability", "age"))
    youngest = next(subgroup for subgroup, _ in records if subgroup.startswith("18 to "))
    subgroups = {"(all)": age > 0, "b": np.array(scores["job"]) == "b", youngest: age <= int(youngest[6:])}
    for name, rows in subgroups.items():
        record = records[name, "yes"]
        assert_scikit_learns(record, truth[rows], score[rows], probability[rows], called[rows], 0.8)
        assert record["auc_difference"] == pytest.approx(record["auc"] - sk.roc_auc_score(truth[rows], rival[rows]))
        assert record["auc_low"] < record["auc"] < record["auc_high"]
    overall = records["(all)", "yes"]
    assert overall["auc_difference_high"] - overall["auc_difference_low"] < overall["auc_high"] - overall["auc_low"]
    curve = [(each["positive_share"], each["probability"]) for each in evaluation["calibration"]["yes"]["bins"]]
    np.testing.assert_allclose(np.array(curve).T, calibration_curve(truth, probability, n_bins=10, strategy="quantile"))
    assert len(records) == 1 + 3 + 4
    assert "flatter" in " ".join(evaluated("old.csv", "--rows", "all")[1]["warnings"])


@pytest.mark.charts
def test_several_labels_are_scored_and_judged_each_on_its_known_test_rows():
    rows = write_scans(200)
    final = train(Config(**SITES | BOTH | {"rounds": 20}, out="run")).metrics[-1]
    scores, (records, evaluation) = predicted("scans.csv"), evaluated("scans.csv", "--by", "site")
    report = json.loads(Path("run/report.json").read_text())
    for name in ("mass", "fluid level"):
        own = (marks(rows, name) != -1) & (np.array(scores["split"]) == "test")
        columns = (numbers(scores[f"{column}_{name}"])[own] for column in ("score", "probability"))
        called = numbers(scores[f"prediction_{name}"])[own] == 1
        assert_scikit_learns(records["(all)", name], marks(rows, name)[own] == 1, *columns, called)
        auc = records["(all)", name]["auc"]
        assert final[f"auc_{name.replace(' ', '_')}"] == pytest.approx(auc)
        assert report["labels"][name]["test"]["auc"] == pytest.approx(auc)
    assert final["auc"] == pytest.approx((final["auc_mass"] + final["auc_fluid_level"]) / 2)
    assert records["(all)", "(macro)"]["auc"] == pytest.approx(final["auc"])
    assert records["west", "(macro)"]["auc"] == pytest.approx(report["clients"]["west"]["auc"])
    assert final["auc"] > 0.7
    assert (evaluation["group_column"], records["(all)", "mass"]["groups"]) == ("patient", 25)
    assert "flatter" not in " ".join(evaluation["warnings"])
    assert Image.open("evaluation/calibration.png").size == (960, 480)


def test_copies_of_a_patients_rows_do_not_narrow_the_interval():
    rows = write_scans()
    train(Config(**SITES, out="run"))
    write_rows("copies.csv", rows * 4)
    once, copied = (evaluated(name, "--rows", "all")[0]["(all)", "1"] for name in ("scans.csv", "copies.csv"))
    assert (copied["auc_low"], copied["auc_high"]) == pytest.approx((once["auc_low"], once["auc_high"]))


@pytest.mark.slow
def test_a_timm_run_predicts_from_files_and_exports_with_its_normalisation():
    rows = write_scans(80, side=16)
    train(Config(**SITES | BOTH | {"model": "timm/test_resnet", "batch_norm": "frozen", "rounds": 1}, out="run"))
    listed, single = load("run").predict("scans.csv"), load("run").predict("images/7.png")
    assert single["score_mass"][0] == pytest.approx(listed["score_mass"][7], abs=1e-5)
    load("run").export("model.onnx")
    pixels = np.array([np.asarray(Image.open(row["path"]))[None] for row in rows])
    names = ["score_mass", "score_fluid level", "probability_mass"]
    for name, values in zip(
        names, onnxruntime.InferenceSession("model.onnx").run(names, {"pixels": pixels}), strict=True
    ):
        np.testing.assert_allclose(values, listed[name], atol=1e-4)


def test_another_sites_table_reads_its_own_images_before_those_of_training(monkeypatch):
    write_scans(40)
    train(Config(**LISTED, image_root=".", out="run"))
    model, own = load("run"), load("run").predict("scans.csv")["score"]
    Path("other").mkdir()
    Path("other/scans.csv").write_text(Path("scans.csv").read_text())
    with pytest.warns(UserWarning, match="as in training"):
        assert model.predict("other/scans.csv")["score"].equals(own)
    monkeypatch.chdir("other")
    write_scans(40, seed=1)
    assert not model.predict("scans.csv")["score"].equals(own)


def test_archives_and_folders_are_judged_class_by_class():
    x, y = write_pixels()
    trained(dataset="pixels.npz", task="classify")
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        Path("folder", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(f"folder/{label}/{index}.png")
    scores = predicted("pixels.npz")
    expected = sk.roc_auc_score(
        y, np.array([numbers(scores[f"probability_{c}"]) for c in sorted(set(y))]).T, multi_class="ovr"
    )
    # The archive's test images are its training images, so the folder has none that is new.
    for words in (["pixels.npz"], ["folder", "--rows", "all"]):
        assert evaluated(*words)[0]["(all)", "(macro)"]["auc"] == pytest.approx(expected)
    assert ",'=owl," in Path("evaluation/evaluation.csv").read_text()


def test_a_column_with_the_name_of_a_label_is_that_labels():
    rows = write_scans(60)
    train(Config(**SITES | BOTH, out="run"))
    write_rows("new.csv", [row | {"lump": row["mass"]} for row in rows])
    assert evaluated("new.csv", "--label", "fluid level,lump")[0] == evaluated("scans.csv")[0]


def test_figures_that_would_mislead_come_with_a_warning():
    write_scans(60)
    for out, label in (("run", "mass"), ("fluid", "fluid level"), ("both", "mass,fluid level")):
        train(Config(**LISTED, label=label, positive=1, out=out))
    warnings = " ".join(evaluated("scans.csv", "--rows", "all", "--against", "fluid")[1]["warnings"])
    assert "fluid learnt 'fluid level'" in warnings
    assert "--group-column patient" in warnings
    flags = ["--rows", "all", "--by", "mass", "--group-column", "patient"]
    warnings = " ".join(evaluated("scans.csv", *flags, run="both")[1]["warnings"])
    assert "undefined, in: 0, 1." in warnings
    assert "--group-column" not in warnings


def test_mistakes_are_named(capsys):
    rows = write_scans(60)
    train(Config(**SITES, out="run"))
    train(Config(**SITES, positive=0, out="opposite"))
    write_rows("words.csv", [row | {"mass": "yes" if row["mass"] else "no"} for row in rows])
    write_rows("bare.csv", [{"path": row["path"], "site": row["site"]} for row in rows])
    mistakes = {
        "scans.csv --by sight": "Did you mean site",
        "scans.csv --rows site=south": "It holds: east, north, west",
        "scans.csv --specificity 90": "at most 1",
        "scans.csv --against opposite": "the same positive labels",
        "scans.csv --out scans.csv": "is a file",
        "words.csv": "the run knows only '0', '1'",
        "bare.csv": "no column 'mass'",
        "images": "no subfolder for each class",
    }
    for words, message in mistakes.items():
        assert main(["evaluate", "run", *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert main(["evaluate", "run", "scans.csv", "--against", ""]) == 2
    assert "--against: expected some text" in capsys.readouterr().err
    assert evaluated("words.csv", "--positive", "yes")[0] == evaluated("scans.csv")[0]
    write_rows("mixed.csv", rows[:30] + [row | {"mass": "yes" if row["mass"] else "no"} for row in rows[30:]])
    assert main(["evaluate", "run", "mixed.csv", "--positive", "1"]) == 2
    assert "but 'yes' as negative. Write them alike, or give --positive 1,yes" in capsys.readouterr().err
