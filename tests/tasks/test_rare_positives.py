"""Tables with rare positives: the network, its batches, limits on rates, and time. All rows are synthetic."""

import json
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve

from fedminimax import Config, DivergedError, InputError, load, train
from fedminimax.cli import main
from fedminimax.federation.sampling import enriched_rows
from fedminimax.metrics.binary import Decision, wilson_interval
from fedminimax.models.tabular import Knots
from tests.sites.conftest import programs  # noqa: F401
from tests.support import build, status

SHORT = {"local_steps": 4, "charts": False}


def applicants(rows=4000, seed=0):
    """One group has higher incomes, and so more positives. The risk is high at both ends of `age`."""
    rng = np.random.default_rng(seed)
    group = rng.choice(["<b>a", "b"], rows)
    income, age = rng.normal(group == "b", 1), rng.normal(size=rows)
    odds = 1.5 * income + 2 * (np.abs(age) > 1.2) - 3
    day = np.datetime64("2024-01-01") + np.sort(rng.integers(700, size=rows))
    columns = {"group": group, "income": income, "age": age, "noise": rng.normal(size=rows), "day": day.astype(str)}
    return pl.DataFrame(columns | {"good": (rng.logistic(size=rows) < odds).astype(int)})


@pytest.fixture
def table():
    applicants().write_csv("table.csv")
    return "table.csv"


def report(run):
    return json.loads(Path(run, "report.json").read_text())


def test_the_embedding_is_linear_interpolation_between_knots():
    x, heights = torch.linspace(-5, 5, 41)[:, None].repeat(1, 2), torch.tensor([3.0, -1, 4, 1, 5])
    embedded = Knots([1], 5)(x)
    assert embedded[:, :2].equal(x)
    np.testing.assert_allclose(embedded[:, 2:] @ heights, np.interp(x[:, 1], np.linspace(-3, 3, 5), heights), atol=1e-5)


def test_the_default_network_is_fused_beats_a_linear_model_and_exports(table):
    parts = build(dataset=table)
    assert parts.engine.takes_padding
    assert parts.config.model_args["knots"] == 24
    data = parts.task.dataset
    linear = LogisticRegression().fit(data.train.values, data.train.labels).decision_function(data.test.values)
    train(Config(dataset=table, rounds=40, out="run", **SHORT))
    assert report("run")["test"]["auc"] > roc_auc_score(data.test.labels, linear) + 0.02
    assert main(["export", "run"]) == 0


def test_training_stops_when_validation_does():
    applicants(900).with_columns(pl.col("good").shuffle(0)).write_csv("noise.csv")
    with suppress(DivergedError):  # With nothing to learn, the penalty may leave a constant network.
        train(Config(dataset="noise.csv", validation_share=0.3, rounds=2000, local_steps=1, out="run"))
    used, ending = Config.from_file("run/config.toml"), status("run")
    assert ending["round"] == ending["best_round"] + used.patience * used.eval_every < 2000


def test_enriched_batches_have_their_share_of_positives_and_the_mean_of_all_rows():
    values = np.random.default_rng(0).normal(size=1000) + 50 * (positive := np.arange(1000) < 2)
    rows, weight = enriched_rows(np.arange(1000), positive, 0.25, 4000, 16, 0, (0, "train", 0))
    assert (positive[rows].sum(1) == 4).all()
    assert (values[rows] * weight).mean() == pytest.approx(values.mean(), abs=0.02)


def test_the_partial_loss_with_a_hinge_has_the_pairwise_loss_of_the_top_negatives_as_its_saddle_value(
    table, monkeypatch
):
    """The saddle is at the two means, their difference, and the cut."""
    monkeypatch.setattr("fedminimax.tasks.auc.SHARPNESS", 1e6)
    task, rng = build(dataset=table, loss="partial_auc", max_fpr=0.1).task, torch.Generator().manual_seed(0)
    s, positive, task.p = torch.rand(250, generator=rng).double(), torch.arange(250) < 50, 0.2
    top = s[~positive].topk(20).values
    a, b = s[positive].mean(), top.mean()
    cut = (top[-1] - b).square() + 2 * (1 + b - a) * top[-1]
    value = task._partial_loss(s.logit(), positive, a, b, b - a, cut).mean()
    assert value.item() + 1 == pytest.approx((1 - (s[positive][:, None] - top)).square().mean().item(), abs=1e-5)


def test_the_threshold_is_the_lowest_within_the_false_positive_rate():
    rng = np.random.default_rng(0)
    logits = rng.normal(positive := rng.random(500) < 0.2, 1)
    false_rates, recalls, _ = roc_curve(positive, logits, drop_intermediate=False)
    found = Decision.fitted(logits, positive, 0.05).figures(logits, positive)
    assert found["specificity"] >= 0.95
    assert found["sensitivity"] == recalls[false_rates <= 0.05].max()


@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ({"max_fpr": 0.05, "loss": "partial_auc"}, "recall_at_fpr"),
        ({"choose_by": "average_precision"}, "average_precision"),
    ],
)
def test_the_model_is_chosen_by_the_figure_that_is_asked_for(settings, metric, table):
    rows = train(Config(dataset=table, rounds=12, eval_every=1, out="run", **SHORT, **settings)).metrics
    assert report("run")["test"][metric] == pytest.approx(max(rows, key=lambda row: row[f"val_{metric}"])[metric])


def test_wilsons_interval_is_that_of_newcombes_example():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["CDMA_ONE", "CODASCA"])
def test_parity_holds_on_new_rows_that_lack_the_column_though_each_client_has_one_group(algorithm, table):
    limits = {"task": "constrained", "constraint": "demographic_parity", "protected": "group", "algorithm": algorithm}
    new, gaps = applicants(20_000, seed=1), []
    for slack, rounds in ((1, 100), (0.02, 250)):
        run = train(Config(dataset=table, client_column="group", slack=slack, rounds=rounds, **limits, **SHORT)).folder
        called = (answers := load(run).predict(new.drop("group", "good")))["prediction"].cast(int).to_numpy()
        gaps.append(abs(called[new["group"] == "b"].mean() - called.mean()))
    assert gaps[0] > 0.07  # The best rule's gap is 0.096.
    assert gaps[1] < 0.05
    assert roc_auc_score(new["good"], answers["score"]) > 0.7


def test_a_budget_of_alerts_is_kept_and_used(table):
    train(
        Config(
            dataset=table,
            task="constrained",
            constraint="false_positive_rate",
            max_fpr=0.1,
            rounds=60,
            out="run",
            **SHORT,
        )
    )
    rates = report("run")["constraint"]["groups"]["(all)"]
    assert 0.05 < rates["false_positive_rate"]["value"] < 0.14
    assert rates["true_positive_rate"]["value"] == report("run")["test"]["sensitivity"]
    # Alerts at random would find the same share of the positives as of the negatives.
    assert rates["true_positive_rate"]["interval"][0] > rates["false_positive_rate"]["interval"][1]


def test_the_latest_rows_test_and_each_period_has_its_figures(table):
    train(Config(dataset=table, time_column="day", rounds=2, out="run", **SHORT))
    days = applicants()["day"]
    latest = days.filter(days > days[3199]).str.slice(0, 7).value_counts()
    assert {name: own["rows"] for name, own in report("run")["periods"].items()} == dict(latest.iter_rows())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "constrained"}, "Name a table's column with --protected"),
        ({"task": "constrained", "protected": "grup"}, "Did you mean group"),
        ({"time_column": "group"}, "is no time"),
        ({"choose_by": "average_precision", "dp": "example", "epsilon": 1}, "row can change the pick"),
        ({"positive_share": 0.2, "dp": "example", "epsilon": 1}, "draws some rows more often"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, table):
    with pytest.raises(InputError, match=message):
        train(Config(dataset=table, rounds=1, **settings))


def test_a_reviewer_gets_baselines_reasons_and_a_page_on_which_names_stay_text(table):
    train(Config(dataset=table, client_column="group", rounds=20, baselines=True, out="run", **SHORT))
    assert pl.read_csv("run/references.csv")["model"].to_list() == ["federated", "logistic regression", "boosted trees"]
    applicants(300, seed=1).write_csv("new.csv")
    assert main(["evaluate", "run", "new.csv", "--by", "group", "--resamples", "100"]) == 0
    lost = json.loads(Path("evaluation/evaluation.json").read_text())["importance"]
    assert next(iter(lost)) == "income"
    assert abs(lost["noise"]) < 0.02

    assert main(["predict", "run", "new.csv", "--reasons", "9"]) == 0
    scores = pl.read_csv("scores.csv")
    assert scores["reason_1"].mode()[0] == "income"
    # The effects add up to the score, less that of the path's start.
    assert (scores["score"] - scores.select(pl.sum_horizontal("^effect_.*$")).to_series()).std() < 0.03

    assert (
        main(["card", "run", "--evaluation", "evaluation"]) == main(["card", "run", "--evaluation", "evaluation"]) == 0
    )
    tags, texts, parser = set(), set(), HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.add
    parser.feed(Path("card.html").read_text())
    assert {"<b>a", "Curves", "Subgroups", "Sites", "boosted trees", "Privacy", "Columns that matter"} <= texts
    assert not {"b", "script", "link"} & tags
    Path("mine.html").write_text("<p>Mine")
    assert main(["card", "run", "--out", "mine.html"]) == 2


def test_the_network_learns_under_privacy(table):
    train(Config(dataset=table, model="table-net", dp="example", epsilon=8, rounds=15, out="run", **SHORT))
    assert report("run/private")["test"]["auc"] > 0.7
