"""Numbers, several classes and several labels get the whole of `evaluate`, `--reasons`, the references and the card."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge

from fedminimax import load
from fedminimax.cli import main
from fedminimax.inference import card, evaluating
from fedminimax.training.build import read_data
from tests.inference.runs import trained
from tests.support import CHECKOUT

LABELS = {
    "number": {"task": "regress", "label": "price"},
    "classes": {"task": "classify", "label": "kind"},
    "several": {"task": "classify", "label": "big,tall"},
}


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    if not request.node.get_closest_marker("charts"):
        for module in (evaluating, card):
            monkeypatch.setattr(module, "calibration_picture", lambda _: b"")


def houses(rows, seed):
    """A synthetic table of three years. `area` decides the price, the kind and `big`, and `height` decides `tall`."""
    rng = np.random.default_rng(seed)
    area, height, noise = rng.normal(size=(3, rows)).round(4)
    columns = {
        "area": area,
        "height": height,
        "town": rng.choice(["east", "west"], rows),
        "day": (np.datetime64("2021-01-01") + rng.integers(3 * 365, size=rows)).astype(str),
        "price": (200_000 + 50_000 * area + 10_000 * noise).round(),
        "kind": np.array(["flat", "house", "villa"])[np.digitize(area + 0.4 * noise, [-0.5, 0.5])],
        "big": (area + 0.4 * noise > 0) * 1,
        "tall": (height + 0.4 * noise > 0) * 1,
    }
    return pl.DataFrame(columns)


def fit(kind, **settings):
    labels = LABELS[kind]["label"].split(",")
    houses(300, 0).select("area", "height", "town", "day", *labels).write_csv("old.csv")
    houses(240, 1).write_csv("new.csv")
    usual = {"model": "linear", "drop_columns": "day", "rounds": 12, "eval_every": 12, "checkpoints": False}
    return trained(dataset="old.csv", **LABELS[kind] | usual | settings)


def evaluated(data, *flags):
    assert main(["evaluate", "run", data, "--resamples", "100", *flags]) == 0
    evaluation = json.loads(Path("evaluation/evaluation.json").read_text())
    return {(record["subgroup"], record["label"]): record for record in evaluation["figures"]}, evaluation


def errors_of(truth, estimates):
    return {
        "rms_error": sk.root_mean_squared_error(truth, estimates),
        "absolute_error": sk.mean_absolute_error(truth, estimates),
        "r2": sk.r2_score(truth, estimates),
    }


def assert_has(record, expected):
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    for name in expected:
        assert record[f"{name}_low"] < record[name] < record[f"{name}_high"]


@pytest.mark.charts
def test_a_regression_is_judged_by_subgroup_and_period_and_beside_another(capsys):
    fit("number", time_column="day")
    fit("number", rounds=0, out="other")
    records, evaluation = evaluated("new.csv", "--by", "town", "--against", "other")

    table = houses(240, 1)
    ours, theirs = (load(run).predict("new.csv")["estimate"].to_numpy() for run in ("run", "other"))
    parts = {"(all)": table["price"] > 0, "west": table["town"] == "west", "2022": table["day"].str.head(4) == "2022"}
    for name, part in parts.items():
        rows = part.to_numpy()
        truth = table["price"].to_numpy()[rows]
        expected = errors_of(truth, ours[rows]) | {"mean_error": np.mean(ours[rows] - truth)}
        expected["rms_error_difference"] = expected["rms_error"] - errors_of(truth, theirs[rows])["rms_error"]
        assert_has(records[name, "price"], expected)
    assert len(records) == 1 + 2 + 3
    assert next(iter(evaluation["importance"])) == "area"
    assert evaluation["importance"]["area"] > 0
    bins = evaluation["calibration"]["price"]["bins"]
    assert bins[0]["observed"] == pytest.approx(table["price"].to_numpy()[ours.argsort()[:24]].mean())

    assert main(["card", "run", "--evaluation", "evaluation"]) == 0
    for text in (capsys.readouterr().out, Path("card.html").read_text()):
        assert f"{records['2022', 'price']['rms_error']:,.0f} (" in text
        assert "RMS error added" in text


def test_a_regressions_training_file_gives_the_figures_of_its_test_rows():
    final = fit("number", validation_share=0).metrics[-1]
    records, _ = evaluated("old.csv")
    assert_has(records["(all)", "price"], {name: final[name] for name in ("rms_error", "absolute_error", "r2")})


def test_copies_of_a_groups_rows_do_not_narrow_a_regressions_interval():
    fit("number", rounds=1)
    table = houses(60, 2).with_row_index("owner")
    intervals = []
    for copies in (1, 4):
        pl.concat([table] * copies).write_csv("copies.csv")
        record = evaluated("copies.csv", "--group-column", "owner")[0]["(all)", "price"]
        intervals.append((record["rms_error_low"], record["rms_error_high"]))
    assert intervals[1] == pytest.approx(intervals[0])


def test_labels_and_times_are_read_as_training_reads_them(capsys):
    fit("number", rounds=1, time_column="day")
    table = houses(240, 1)
    plain, _ = evaluated("new.csv")
    in_euros = pl.Series([f"{price:,.0f}".replace(",", ".") + ",00 €" for price in table["price"]])
    day_first = pl.col("day").str.to_date().dt.strftime("%d%m%Y")
    table.with_columns(price=in_euros, day=day_first).write_csv("german.csv", separator=";", decimal_comma=True)
    records, evaluation = evaluated("german.csv")
    assert list(records) == [("(all)", "price")]
    assert "there are no figures by period" in evaluation["warnings"][-1]
    assert "--time-format" in evaluation["warnings"][-1]
    assert evaluated("german.csv", "--time-format", "%d%m%Y")[0] == plain

    table.with_columns(price=pl.Series(["", "dear", *map(str, table["price"][2:])])).write_csv("words.csv")
    fit("classes", rounds=0, out="classes")
    mistakes = {
        "words.csv": "line 3, column 'price': 'dear' is no number",
        "new.csv --positive 1": "predicts numbers",
        "new.csv --against classes": "predicts classes, and the run predicts 1 number",
        "new.csv --time-column town": "is no time",
    }
    for words, message in mistakes.items():
        assert main(["evaluate", "run", *words.split()]) == 2
        assert message in capsys.readouterr().err
    records, evaluation = evaluated("words.csv", "--missing", "dear")
    assert records["(all)", "price"]["rows"] == 238
    assert "left out 2 rows without a label." in evaluation["warnings"]


def test_several_numbers_are_judged_each_and_together():
    for name, seed in (("old.npz", 0), ("new.npz", 1)):
        table = houses(100, seed)
        y = table.select("price", "height").to_numpy()
        np.savez(name, x=table.select("area", "height").to_numpy().astype(np.float32), y=y)
    trained(dataset="old.npz", task="regress", model="linear")
    records, _ = evaluated("new.npz")
    estimates = load("run").predict("new.npz").select("estimate_0", "estimate_1").to_numpy()
    assert_has(records["(all)", "1"], errors_of(y[:, 1], estimates[:, 1]))
    together = errors_of(y, estimates) | {"rms_error": sk.mean_squared_error(y, estimates) ** 0.5}
    assert_has(records["(all)", "(all)"], together)


def test_several_classes_are_judged_by_the_class_that_predict_gives():
    fit("classes")
    fit("classes", rounds=0, out="other")
    records, evaluation = evaluated("new.csv", "--by", "town", "--time-column", "day", "--against", "other")

    table = load("run").predict("new.csv").with_columns(other=load("other").predict("new.csv")["prediction"])
    for name, part in {"(all)": True, "east": pl.col("town") == "east", "2023": pl.col("day") > "2023"}.items():
        rows = table.filter(part)
        truth, called = rows["kind"].to_list(), rows["prediction"].to_list()
        expected = {
            "accuracy": sk.accuracy_score(truth, called),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, called),
            "log_loss": sk.log_loss(truth, rows.select("^probability_.*$").to_numpy()),
            "accuracy_difference": sk.accuracy_score(truth, called) - sk.accuracy_score(truth, rows["other"].to_list()),
        }
        assert_has(records[name, "(all)"], expected)
        precision, recall, *_ = sk.precision_recall_fscore_support(
            truth, called, labels=["house"], zero_division=np.nan
        )
        house = records[name, "house"]
        assert (house["ppv"], house["sensitivity"]) == pytest.approx((precision[0], recall[0]))
    assert next(iter(evaluation["importance"])) == "area"


def test_a_column_matters_if_any_of_several_labels_needs_it():
    fit("several")
    lost = evaluated("new.csv")[1]["importance"]
    assert min(lost["area"], lost["height"]) > 0.1 > abs(lost["town"])


@pytest.mark.parametrize("kind", LABELS)
def test_the_effects_add_up_to_the_change_in_the_score(kind):
    """This is the completeness of integrated gradients. All the paths start from one row."""
    fit(kind)
    for words in ([], ["--reasons", "9"]):  # A later table may take the place of an earlier one.
        assert main(["predict", "run", "new.csv", *words]) == 0
    table = pl.read_csv("scores.csv")
    suffix, column = "", "area"
    if kind == "number":
        parts = [(table, table["estimate"])]
    elif kind == "classes":
        by_class = table.partition_by("prediction")
        parts = [(rows, (rows["score"] / (1 - rows["score"])).log()) for rows in by_class]
    else:
        parts, suffix, column = [(table, table["score_tall"])], "_tall", "height"
    for rows, score in parts:
        at_the_start = score - rows.select(pl.sum_horizontal(rf"^effect_\d{suffix}$")).to_series()
        assert at_the_start.std() < 1e-2 * score.std()
    assert table[f"reason_1{suffix}"].mode()[0] == column


@pytest.mark.parametrize("kind", LABELS)
def test_the_linear_reference_is_scikit_learns(kind):
    result = fit(kind, baselines=True, clients=1, rounds=1, validation_share=0)
    data = read_data(result.config)
    x, x_test = data.train.values.numpy(), data.test.values.numpy()
    y, y_test = data.train.targets.numpy(), data.test.targets.numpy()
    if kind == "number":
        expected = errors_of(y_test, Ridge().fit(x, y).predict(x_test))
    elif kind == "classes":
        expected = {"accuracy": LogisticRegression().fit(x, y).score(x_test, y_test)}
    else:
        marks = np.array(list(data.multilabel.values())).T
        scores = np.stack([LogisticRegression().fit(x, own).decision_function(x_test) for own in marks[y].T], 1)
        expected = {"auc": sk.roc_auc_score(marks[y_test], scores)}
        expected["average_precision"] = sk.average_precision_score(marks[y_test], scores)

    federated, linear, _ = pl.read_csv("run/references.csv").drop("model").to_dicts()
    assert linear == pytest.approx(expected, rel=1e-5)
    main_figure = next(iter(expected))
    assert federated[main_figure] == pytest.approx(result.metrics[-1][main_figure])


def test_a_client_whose_number_never_varies_does_not_stop_the_baselines():
    table = houses(120, 0).select("area", "town", price=pl.col("price") * (pl.col("town") == "west"))
    table.write_csv("towns.csv")
    settings = {"task": "regress", "model": "linear", "client_column": "town", "clients": 2, "rounds": 1}
    trained(dataset="towns.csv", **settings, baselines=True)
    assert pl.read_csv("run/baselines.csv", null_values="nan")["alone"].is_null().to_list() == [True, False, False]


COUNTS = f"{CHECKOUT / 'examples/counts.py'}:Counts"
OWN_TASKS = f"""
import runpy
import torch
from fedminimax import Evaluation, Mean, Task

Counts = runpy.run_path({COUNTS.rpartition(":")[0]!r})["Counts"]

class Scaled(Counts):
    def held_out_statistics(self):
        mean = self.dataset.target_scaling().mean
        return {{"error": Mean(lambda outputs, counts: (outputs[:, 0].exp() - counts).abs() / mean, direction="min")}}

    metrics_from = Task.metrics_from

class Peeking(Scaled):
    def held_out_statistics(self):
        most = self.dataset.train.targets.max()
        return {{"error": Mean(lambda outputs, counts: (outputs[:, 0].exp() - counts).abs() / most, direction="min")}}

class Shifted(Scaled):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.primal["shift"] = self.shift = torch.nn.Parameter(torch.zeros(1))

    def held_out_statistics(self):
        return {{"error": Mean(lambda outputs, counts: outputs[:, 0] + self.shift - counts, direction="min")}}

class Bare(Counts):
    held_out_statistics = Task.held_out_statistics

    def evaluate(self, samples):
        return Evaluation({{"mean": self.outputs(self.model, samples).mean().item()}})
"""


def write_visits():
    for name, seed in (("old.csv", 0), ("new.csv", 1)):
        table = houses(200, seed)
        visits = np.random.default_rng(seed).poisson(np.exp(table["area"].to_numpy()))
        table.select("area", "height", "town", visits=visits).write_csv(name)


def test_a_task_of_your_own_is_judged_by_its_own_metrics(capsys):
    write_visits()
    for out, rounds in (("run", 10), ("other", 0)):
        trained(dataset="old.csv", task=COUNTS, model="linear", rounds=rounds, out=out)
    records, evaluation = evaluated("new.csv", "--by", "town", "--against", "other")

    table = load("run").predict("new.csv").with_columns(other=load("other").predict("new.csv")["score"])
    for name, part in {"(all)": True, "east": pl.col("town") == "east"}.items():
        rows = table.filter(part)
        visits, expected, others = rows["visits"].cast(float), rows["score"].exp(), rows["other"].exp()
        deviance = sk.mean_poisson_deviance(visits, expected)
        figures = {"deviance": deviance, "observed_to_expected": visits.sum() / expected.sum()}
        figures["deviance_difference"] = deviance - sk.mean_poisson_deviance(visits, others)
        assert_has(records[name, "visits"], figures)
    assert next(iter(evaluation["importance"])) == "area"

    assert main(["predict", "run", "new.csv"]) == main(["card", "run", "--evaluation", "evaluation"]) == 0
    printed = capsys.readouterr().out
    assert "`score` is for" not in printed
    for text in (printed, Path("card.html").read_text()):
        assert f"{records['east', 'visits']['observed_to_expected']:.3f} (" in text


@pytest.mark.parametrize("privacy", [{}, {"dp": "example", "epsilon": 50, "privacy_seed": "1"}])
def test_your_own_metrics_get_the_scaling_that_training_had(privacy):
    write_visits()
    Path("tasks.py").write_text(OWN_TASKS)
    settings = {"dataset": "old.csv", "test_data": "new.csv", "validation_share": 0, **privacy}
    result = trained(**settings, task="tasks.py:Scaled", model="linear", rounds=1)
    records, _ = evaluated("new.csv")

    (mean,), rows = load("run").target_scaling["mean"], load("run").predict("new.csv")
    assert (mean == pytest.approx(pl.read_csv("old.csv")["visits"].mean(), abs=1e-9)) != bool(privacy)
    error = sk.mean_absolute_error(rows["visits"].cast(float), rows["score"].exp()) / mean
    assert_has(records["(all)", "visits"], {"error": error})
    assert result.metrics[-1]["error"] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "message"),
    [("Peeking", "depend on its training rows"), ("Shifted", "parameters outside"), ("Bare", "no held_out_statistics")],
)
def test_metrics_that_the_models_file_cannot_give_are_refused(task, message, capsys):
    write_visits()
    Path("tasks.py").write_text(OWN_TASKS)
    trained(dataset="old.csv", task=f"tasks.py:{task}", model="linear", rounds=0)
    assert main(["evaluate", "run", "new.csv"]) == 2
    assert message in capsys.readouterr().err
