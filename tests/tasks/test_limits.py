"""The delivered model of `constrained` keeps its limits on the training rows. All rows are synthetic.

The gaps are worked out here from the saved model's predictions, without the package's own counts.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import norm
from torch import nn
from torch.nn.utils import parameters_to_vector

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.config.model_files import model_of
from fedminimax.config.starting import facts_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import wire
from fedminimax.sites.masks.ring import Packed
from fedminimax.statistics.thresholds import Counts
from fedminimax.tasks import Batch
from fedminimax.tasks.limits.rates import ALL, Cell, Limits, membership
from fedminimax.tasks.limits.search import Search
from tests.sites.conftest import programs  # noqa: F401
from tests.sites.support import NAMES, UNMASKED, invite, log, simulate, spies
from tests.support import DISTINCT_ALGORITHMS, TO_ROUNDING, assert_same_run, build, gap, metrics, play

SLACK = 0.02
AMONG = {
    "demographic_parity": [pl.lit(True)],
    "equal_opportunity": [pl.col("y") == 1],
    "equalised_odds": [pl.col("y") == 1, pl.col("y") == 0],
    "false_positive_rate": [],
}
SETTINGS = {"dataset": "table.csv", "split_column": "split", "task": "constrained", "protected": "group", "out": "run"}
SETTINGS |= {"constraint": "demographic_parity", "rounds": 6, "eval_every": 3, "local_steps": 4, "charts": False}
ROBUST = {"aggregator": "median", "strata": False}
# No row is sampled, so the accountant has little to compute.
PRIVATE = {"dp": "example", "epsilon": 3, "statistics_epsilon": 0, "clients": 8, "batch_size": 1000, "local_steps": 1}


def people(seed=0, groups=2, rows=1500):
    """The groups differ in their inputs, and so in their shares of positives."""
    rng = np.random.default_rng(seed)
    group = rng.choice(groups, rows, p=rng.dirichlet(np.full(groups, 8)))
    x = rng.normal(size=(rows, 4)) + rng.normal(0, 0.4, (groups, 4))[group]
    x[:, 0] += 1.5 * group / (groups - 1)
    y = x[:, 0] + x[:, 1] + 1.5 * x[:, 2] + rng.logistic(size=rows) > 1.2
    split = np.resize(["train"] * 7 + ["validation", "test", "test"], rows)
    columns = {f"x{place}": x[:, place].round(4) for place in range(4)}
    return pl.DataFrame(columns | {"group": [f"g{each}" for each in group], "split": split, "y": y.astype(int)})


def fit(table, **settings):
    table.write_csv("table.csv")
    return train(Config(**SETTINGS | settings))


def calls(table, run="run", split="train", **options):
    rows = table.filter(split=split)
    return rows.with_columns(called=load(run, **options).predict(rows.drop("y"))["prediction"].cast(int))


def largest_gap(called, constraint="demographic_parity", column="group"):
    if not AMONG[constraint]:
        return called.filter(y=0)["called"].mean()
    gaps = []
    for among in map(called.filter, AMONG[constraint]):
        rates = among.group_by(column).agg(pl.mean("called"), pl.len()).filter(pl.col("len") >= 20)["called"]
        gaps.append((rates - among["called"].mean()).abs().max())
    return max(gaps)


def limits_in(run="run"):
    return json.loads(Path(run, "report.json").read_text())["constraint"]


@pytest.mark.parametrize("seed", range(20))
def test_the_delivered_model_keeps_its_slack(seed):
    table, constraint = people(seed, groups=2 + seed // 5), list(AMONG)[seed % 4]
    fit(table, constraint=constraint)
    called = calls(table)
    assert largest_gap(called, constraint) <= SLACK
    assert 0 < called["called"].mean() < 1
    assert limits_in()["training_gap"] == pytest.approx(largest_gap(called, constraint))


@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_every_algorithm_keeps_it_in_both_saved_models_where_each_client_has_one_group(algorithm):
    fit(table := people(rows=600), algorithm=algorithm, client_column="group", rounds=4, eval_every=2)
    for model in ("run/best.safetensors", "run/model.safetensors"):
        assert largest_gap(calls(table, model)) <= SLACK


def errors_beyond_the_best_fair_linear_rule(seed):
    """Within a group the inputs are normal, so a linear rule's rates and error have closed forms."""
    rng, rows = np.random.default_rng(seed), 6000
    group, x = rng.integers(2, size=rows), rng.normal(size=(rows, 2))
    x[:, 0] += group
    y = (x.sum(1) > 0.5).astype(int)
    split = np.resize(["train", "train", "test"], rows)
    table = pl.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "group": group, "split": split, "y": y})
    fit(table, algorithm="FedAvg", client_column="group", rounds=20, eval_every=20, validation_share=0, overwrite=True)

    # By symmetry the rule passes through the mean, and its first weight is as large as the slack allows.
    first = 2 * norm.ppf(0.5 + SLACK)
    best = ((first * (x[:, 0] - 0.5) + np.sqrt(1 - first**2) * x[:, 1] > 0) != y)[table["split"] == "train"].mean()
    called = calls(table)
    assert largest_gap(called) <= SLACK
    return (called["called"] != called["y"]).mean() - best


def test_the_correction_costs_little_more_than_the_best_fair_linear_rule():
    assert np.mean([errors_beyond_the_best_fair_linear_rule(seed) for seed in range(3)]) < 0.02


def test_beside_the_groups_limits_the_budget_of_alerts_is_spent(monkeypatch):
    """The last layer's steps leave the threshold well above one that also keeps every limit."""
    move = Search._move

    def overshooting(search, last, tally):
        move(search, last, tally)
        last.move(torch.eye(last.size, dtype=torch.float64)[-1] * -2)
        return search._at_zero()[0]

    monkeypatch.setattr(Search, "_move", overshooting)
    fit(table := people(), max_fpr=0.2)
    assert largest_gap(calls(table)) <= SLACK
    assert 0 < largest_gap(calls(table), "false_positive_rate") <= 0.2


def test_a_clients_own_model_makes_no_calls_and_the_shared_one_says_that_it_falls_short():
    fit(table := people(), client_column="group", personal="head", slack=0, rounds=1)
    assert "training row" in json.loads(Path("run/status.json").read_text())["shortfall"]
    with pytest.warns(UserWarning, match="may not hold for that of g0|falls short"):
        assert "prediction" not in load("run", client="g0").predict(table.drop("y")).columns


def test_a_step_is_the_solution_of_its_quadratic_programme():
    from fedminimax.tasks.limits import steps

    rng = np.random.default_rng(0)
    gradients, root, rates = rng.normal(size=(3, 6)), rng.normal(size=(20, 6)), np.array([0.5, 0.7, 0.2])
    differences, moments = np.array([[-1.0, 1, 0], [-1, 0, 1]]), root.T @ root / 20
    inside = {"type": "ineq", "fun": lambda step: 0.05**2 - (differences @ (rates + gradients @ step)) ** 2}
    expected = minimize(lambda step: step @ moments @ step, np.zeros(6), constraints=inside, tol=1e-12).x
    found = steps.smallest_step([steps.Aim(row, -0.05, 0.05) for row in differences], rates, gradients, moments, 9)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_along_a_few_directions_the_covariance_is_nearly_that_of_the_rows():
    from fedminimax.tasks.limits import steps

    rows, directions = np.random.default_rng(0).normal(size=(500, 5)) * [1, 2, 1, 1, 1] + 3, np.eye(5)[:, :2]
    along = np.c_[rows @ directions, np.ones(500)]
    found = steps.covariance_from(along.T @ along, directions)
    np.testing.assert_allclose(found[:2, :2], np.cov(rows[:, :2].T), rtol=0.1, atol=0.02)
    assert np.diag(found)[2:5].min() > found[1, 1]
    assert not found[-1].any()


def test_a_group_whose_every_row_is_wider_than_the_slack_is_held_without_giving_up_the_model():
    table = people(groups=2).with_row_index()
    table = table.with_columns(group=pl.when(pl.col("index") < 33).then(pl.lit("few")).otherwise("group")).drop("index")
    fit(table, slack=0.01)
    called = calls(table)
    assert called.filter(group="few").height == 24
    assert largest_gap(called) <= 0.01
    assert 0 < called["called"].mean() < 1
    # The last layer's steps have got there, so the threshold has not had to move.
    assert facts_of(model_of(Path("run")))["correction"]["cut"] == 0


class WithSkip(nn.Module):
    """No one layer gives its score."""

    def __init__(self):
        super().__init__()
        self.direct, self.bent = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.direct(x) + self.bent(x).tanh()


@pytest.mark.parametrize(
    "settings",
    [
        {"model": WithSkip},
        {"model": "mlp", "quantize": "int8"},
        {"model": "mlp", "model_args": {"hidden": 300}},
        ROBUST,
        PRIVATE,
        {"constraint": "false_positive_rate", "slack": 0},
        {"constraint": "false_positive_rate", "max_fpr": 0.001},
        {"constraint": "false_positive_rate", "max_fpr": 0.01, "dual_lr": 10},
        {"slack": 0, "rounds": 1},
    ],
    ids=str,
)
def test_the_limit_holds_whatever_the_network_the_defence_and_the_slack(settings):
    code = {"model": WithSkip()} if settings.get("model") is WithSkip else {}
    fit(table := people(), **settings | code)
    bound = settings.get("max_fpr", settings.get("slack", SLACK))
    assert largest_gap(calls(table, **code), settings.get("constraint", "demographic_parity")) <= bound


@pytest.mark.parametrize("settings", [PRIVATE, ROBUST], ids=["private", "robust"])
def test_no_weight_follows_from_sums_that_privacy_or_a_defence_does_not_cover(settings):
    people().write_csv("table.csv")
    parts = build(**SETTINGS | settings | {"slack": 0, "rounds": 1})
    trained = play(parts).z
    parts.task.correction.apply(parts.task.correction.values_here)
    assert parts.task.cut != 0
    assert parts.server.game.read()[0].equal(trained)


def test_a_multipliers_gradient_is_no_count_of_rows():
    """A masked sum of such counts, weighed by the sites' known sizes, could be solved for each site's."""
    people().write_csv("table.csv")
    parts = build(**SETTINGS | {"constraint": "false_positive_rate", "slack": 0.1, "clients": 1})
    train, rows = parts.task.dataset.train, torch.arange(200)[None]
    batch = Batch.of(train, train.inputs(rows), rows, [0], 0, (0, "train", 0))
    gradient = parts.engine.measure(parts.engine.game.read()[0][None], batch, {}).field[0, -1].item()
    false_alerts = (1 - gradient) * 0.1 * 200 * (train.labels == 0).double().mean().item()
    assert abs(false_alerts - round(false_alerts)) > 1e-3


def test_a_model_that_keeps_its_limits_only_by_calling_no_row_falls_short(capsys):
    fit(people(), slack=0, rounds=1)
    assert "training row positive" in capsys.readouterr().err


def test_the_threshold_is_saved_without_validation_rows():
    table = people().filter(pl.col("split") != "validation")
    fit(table, constraint="false_positive_rate", slack=0.1, validation_share=0)
    false_alerts = calls(table).filter(y=0)["called"]
    assert false_alerts.sum() in (int(0.1 * len(false_alerts)) - 1, int(0.1 * len(false_alerts)))


def test_a_budget_of_alerts_holds_beside_the_groups_limits():
    fit(table := people(), max_fpr=0.05)
    called = calls(table)
    assert largest_gap(called) <= SLACK
    assert largest_gap(called, "false_positive_rate") <= 0.05


@pytest.mark.parametrize("settings", [{}, ROBUST], ids=["last layer", "threshold"])
def test_with_rare_positives_the_advice_gives_a_model_that_spends_its_budget(settings, capsys):
    table = people(rows=4000).filter((pl.col("y") == 0) | (pl.int_range(pl.len()) % 30 == 0))
    rare = {"model": "linear", "slack": 0.2, "l2": 0.3, "rounds": 12, **settings}
    # At the optimum the penalty leaves the weights next to nothing, and the bias is that of the rare positives.
    fit(table, **rare | {"rounds": 60, "eval_every": 60}, out="nobody")
    assert "it calls no training row positive. In a new run, give --max-fpr 0.05" in capsys.readouterr().err
    fit(table, **rare, max_fpr=0.05)
    assert 0.04 < largest_gap(calls(table), "false_positive_rate") <= 0.05


def test_beside_the_groups_limits_validation_goes_by_the_recall_that_is_delivered(capsys):
    fit(table := people(), max_fpr=0.1, rounds=4, eval_every=1, **ROBUST)
    assert "Recall where" not in capsys.readouterr().out
    rows = metrics("run")
    best = max(min(row["val_recall"], row["val_recall_at_fpr"]) for row in rows)
    chosen = rows[json.loads(Path("run/report.json").read_text())["round"]]
    assert min(chosen["val_recall"], chosen["val_recall_at_fpr"]) == best
    assert chosen["val_recall"] == pytest.approx(calls(table, split="validation").filter(y=1)["called"].mean())


@pytest.mark.parametrize(
    ("max_fpr", "hits", "false_alerts", "falls_short"),
    [(0, 8, 1, True), (0, 50, 20, False), (0, 100, 850, True), (0.2, 1, 1, True), (0.005, 4, 4, False)],
)
def test_a_model_that_gives_nearly_all_rows_one_answer_falls_short(max_fpr, hits, false_alerts, falls_short):
    people().write_csv("table.csv")
    task = build(**SETTINGS, max_fpr=max_fpr).task
    # The positives, the negatives, all rows, and the two groups.
    task.correction.found["rows"] = torch.tensor([100, 900, 1000, 500, 500])
    task.correction.found["calls"][:2] = torch.tensor([hits, false_alerts])
    assert (f"it calls {hits + false_alerts} of the 1,000" in task.shortfall({}, {}, {})) == falls_short


def test_a_run_that_starts_from_a_limited_model_is_told_of_the_label_and_the_limits(capsys):
    fit(people().with_columns(owns=pl.col("x3") > 0), label="y")
    words = ["--dataset", "table.csv", "--split-column", "split", "--init", "run", "--rounds", "0", "--out", "next"]
    assert main([*words, "--drop-columns", "group"]) == 2
    assert "Give --label y." in capsys.readouterr().err
    assert main([*words, "--label", "y"]) == 0
    assert "--init keeps limits on its rates, and this run does not" in capsys.readouterr().err


def test_each_of_several_protected_columns_is_limited_and_none_is_an_input():
    table = people().with_columns(band=pl.when(pl.col("x2") > 0).then(pl.lit("high")).otherwise(pl.lit("low")))
    fit(table, protected="group, Band", label="y")
    called = calls(table.drop("band", "group")).hstack(table.filter(split="train").select("band", "group"))
    assert max(largest_gap(called, column=column) for column in ("group", "band")) <= SLACK
    assert {"group=g0", "band=high"} <= limits_in()["groups"].keys()


def test_the_report_and_the_card_give_both_gaps(capsys):
    fit(table := people())
    training, test = (largest_gap(calls(table, split=split)) for split in ("train", "test"))
    sentence = f"the largest gap is {training:.3f} on the training rows, and {test:.3f} on the test rows."
    assert sentence in capsys.readouterr().out
    assert main(["card", "run"]) == 0
    assert sentence in Path("card.html").read_text()


@pytest.mark.parametrize(("groups", "verdict"), [(2, "limited nothing"), (3, "the largest gap is")])
def test_the_verdict_names_what_was_not_limited_and_is_not_given_where_nothing_was(groups, verdict, capsys):
    fit(people(groups=groups).with_columns(pl.col("y") * (pl.col("group") != "g0")), constraint="equal_opportunity")
    assert main(["card", "run"]) == 0
    for text in (capsys.readouterr().out, Path("card.html").read_text().replace("&#39;", "'")):
        assert "Not limited, for too few training rows: the true-positive rate of 'g0'." in text
        assert verdict in text
        assert ("the largest gap" in text) == (groups == 3)


def test_the_intervals_of_the_rates_go_by_patients():
    once = people(rows=600).with_row_index("patient")
    widths = []
    for out, copies in (("once", 1), ("often", 9)):
        fit(pl.concat([once] * copies), group_column="patient", rounds=0, init="once" * (copies > 1), out=out, slack=1)
        low, high = limits_in(out)["groups"]["(all)"]["positive_rate"]["interval"]
        widths.append(high - low)
    assert widths[1] == pytest.approx(widths[0], rel=0.1)


def test_the_correction_leaves_training_as_it_is_and_a_resumed_run_is_the_unbroken_one():
    fit(people(), out="unbroken", rounds=7)
    fit(people(), rounds=4)
    for _ in range(2):
        fit(people(), rounds=7)
        assert_same_run("run", "unbroken")
        assert limits_in() == limits_in("unbroken")


@pytest.fixture
def uncorrected():
    """A run of 7e5191c, whose model misses its slack."""
    shutil.copytree(Path(__file__).parent.parent / "runs/uncorrected", ".", dirs_exist_ok=True)
    table = pl.read_csv("table.csv")
    assert largest_gap(calls(table)) > 2 * SLACK
    return table


def test_a_stored_run_goes_on_under_the_correction_and_says_so(uncorrected, capsys):
    train(Config(dataset="table.csv", out="run", rounds=9))
    assert "earlier models were not held to its limits" in capsys.readouterr().err
    assert largest_gap(calls(uncorrected)) <= SLACK


def test_a_finished_stored_run_keeps_its_model_and_claims_no_limit(uncorrected):
    before = calls(uncorrected)
    for words in (["card", "run"], ["--dataset", "table.csv", "--out", "run"], ["card", "run"]):
        assert main(words) == 0
        assert "was not checked on the training rows" in Path("card.html").read_text()
    assert calls(uncorrected).equals(before)


@pytest.mark.parametrize("masks", [[], UNMASKED], ids=["masked", "unmasked"])
def test_at_real_sites_the_limits_hold_on_all_their_rows_together(masks, programs):  # noqa: F811
    """The group `few` has 24 training rows, and the sites have enough of only 15 to report them."""
    Path("data").mkdir()
    tables = []
    for seed, site in enumerate(NAMES):
        is_few = pl.int_range(pl.len()).over("y", "split") < 5 - 2 * pl.col("y")
        band = pl.when(is_few | (pl.col("x3") > 0)).then(pl.lit("high")).otherwise(pl.lit("low"))
        group = pl.when(is_few).then(pl.lit("few")).otherwise("group")
        tables.append(people(seed, rows=500).with_columns(group=group, band=band))
        tables[-1].write_csv(f"data/{site}.csv")
    invite(*NAMES)
    words = ["--task", "constrained", "--constraint", "demographic_parity", "--protected", "group,band", "--label", "y"]
    programs.serve(*words, "--split-column", "split", "--rounds", 20, "--local-steps", 12, *masks)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert "of the training rows, how many" in " ".join(log("east").split())
    table = pl.concat(tables)
    for run in ("run", "runs/east"):
        called = calls(table, run)
        found = max(largest_gap(called, column=column) for column in ("group", "band"))
        assert found <= SLACK
        assert 0.1 < called["called"].mean() < 0.9
        assert limits_in(run)["training_gap"] == pytest.approx(found)

    own_gap = max(largest_gap(calls(tables[0], split="test"), column=column) for column in ("group", "band"))
    whose = f"{found:.3f} on the training rows of all the sites together, and {own_gap:.3f} on the test rows of east"
    assert main(["card", "runs/east"]) == 0
    assert whose in Path("card.html").read_text()
    assert whose in " ".join(log("east").split())

    # The positives of `few` are withheld from its own test rate, and from no other.
    assert limits_in()["test_rows_left_out"] == 9
    high = calls(table, split="test").filter(band="high")["called"]
    rate = limits_in()["groups"]["band=high"]["positive_rate"]
    assert (rate["rows"], rate["value"]) == (len(high), pytest.approx(high.mean()))


def test_at_real_sites_a_group_is_limited_whose_every_combination_is_too_rare_to_report(programs):  # noqa: F811
    """Each site has 24 rows of `thin`, in 12 bands, and spells the groups in its own way.

    The model is smaller than a question about it.
    """
    Path("data").mkdir()
    tables, place = [], pl.int_range(pl.len())
    for seed, (site, spelt) in enumerate(zip(NAMES, (str.upper, str.lower, str.lower), strict=True)):
        table = people(seed, rows=500).sort(pl.col("split") != "train", -pl.col("x2"))
        group = pl.when((place < 96) & (place % 4 == 0)).then(pl.lit("thin")).otherwise("group")
        tables.append(table.with_columns(group=group, band=place // 4 % 12))
        tables[-1].with_columns(pl.col("group").map_elements(spelt, pl.String)).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    words = ["--task", "constrained", "--constraint", "demographic_parity", "--protected", "group,band", "--label", "y"]
    programs.serve(*words, "--split-column", "split", "--rounds", 3, "--slack", 0.15, "--model", "linear")
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert largest_gap(calls(pl.concat(tables))) <= 0.15
    groups = {name: own["positive_rate"] for name, own in limits_in()["groups"].items() if name.startswith("group")}
    assert groups.keys() == {"group=g0", "group=g1", "group=thin"}
    assert groups["group=thin"]["training_rows"] == 72
    assert not limits_in()["not_limited"]


def test_small_sites_beside_a_large_one_each_add_to_the_products(programs):  # noqa: F811
    Path("data").mkdir()
    for seed, (site, rows) in enumerate(zip(NAMES, (3000, 200, 200), strict=True)):
        people(seed, rows=rows).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    words = ["--task", "constrained", "--constraint", "demographic_parity", "--protected", "group", "--slack", 0.01]
    programs.serve(*words, "--split-column", "split", "--rounds", 2)
    for site in NAMES:
        programs.join(site, changes=[partial(spies.keeping_weights_of_products, site)])
    programs.finish()
    assert all(min(map(float, Path(f"{site}.products").read_text().split())) > 0 for site in NAMES)


def test_a_sum_of_counts_alone_fits_the_room_that_the_coordinator_leaves():
    """It has an empty tensor of numbers, and may be the first sum after a restart."""
    tensors = Packed.zero(words=64, numbers=0).tensors()
    frames = wire.frames(wire.Message(pb.Answer(), tensors))
    assert wire.receive(frames, pb.Answer, wire.room_for(tensors)).tensors.keys() == tensors.keys()


def test_limits_at_real_sites_equal_their_simulation(programs):  # noqa: F811
    Path("data").mkdir()
    for seed, site in enumerate(NAMES):
        people(seed, rows=900).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    words = ["--task", "constrained", "--constraint", "equalised_odds", "--protected", "group", "--rounds", 5]
    words += ["--split-column", "split", "--local-steps", 3, "--model-args", "knots=4"]
    programs.serve(*words)
    for site in NAMES:
        programs.join(site)
    simulated = simulate(*words)
    programs.finish()
    # Each site weighs its own nearest rows alike, so the correction moves the last layer a little differently.
    real, expected = (parameters_to_vector(load(run).network[:-1].parameters()) for run in ("run", simulated))
    assert gap(real, expected) < TO_ROUNDING
    assert max(limits_in(run)["training_gap"] for run in ("run", simulated)) <= SLACK


def test_a_model_within_its_limits_is_not_delivered_with_more_errors_than_one_answer_would_make():
    """Both groups have the same scores, so every threshold keeps the limit. Zero calls nearly no row."""
    scores = np.tile(np.linspace(-3, 0.1, 100), 2)
    is_positive, group = scores > -2.5, np.repeat(["a", "b"], 100)
    named = [Cell((name,), side) for name in "ab" for side in (False, True)]
    places = 2 * (group == "b") + is_positive
    config = Config(task="constrained", constraint="demographic_parity")
    limits = Limits.of(config, [ALL, "a", "b"], named, np.bincount(places))
    members = membership(limits.counted, named)[:, places]

    def sums(question):
        calls = members @ (scores[:, None] > question["cuts"].numpy())
        return {"rows": members.sum(1), "calls": Counts(calls, noise=np.zeros(len(calls)))}

    assert np.array_equal(scores > Search(limits, sums).apply().cut, is_positive)
