"""What a private run says of its model's calls and limits is true of the model that it delivers."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Config, load, train
from fedminimax.compute.examples import ExampleClipper
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.runs.logging.limits import describe_limits, threshold_origin
from fedminimax.statistics.scores import Scores
from fedminimax.tasks import Batch
from fedminimax.tasks.limits import reporting
from fedminimax.tasks.limits.rates import ALL_CALLS, Limits, Rate
from fedminimax.tasks.limits.reporting import Calls
from fedminimax.training.replaced_rules import replaced_rules
from tests.privacy.planted import facts_of
from tests.privacy.test_groups import FAIR, LIMITED, PRIVATE, people, report
from tests.support import build, metrics

# The rounds give a model that has learnt, and hardly any noise is left on the held-out counts.
LEARNT = {"epsilon": 50, "rounds": 8, "primal_lr": 2}
LARGE, SMALL = Rate("positive_rate", "large"), Rate("positive_rate", "small")
LIMITS = Limits("demographic_parity", 0.02, None, {ALL_CALLS: 10_000, LARGE: 5000, SMALL: 100})


def calls_on(table, split):
    rows = table.filter(pl.col("split") == split)
    predicted = load("run").predict(rows.drop("y"))
    return predicted["prediction"].cast(int).to_numpy() == 1, predicted["score"].to_numpy(), rows["y"].to_numpy() == 1


@pytest.mark.filterwarnings("ignore:the model of round")
@pytest.mark.parametrize(
    "settings",
    [
        LIMITED | {"slack": 0.15, "dual_lr": 1e-6},
        LIMITED | {"constraint": "false_positive_rate", "protected": "", "max_fpr": 0.01},
        FAIR | {"max_fpr": 0.01},
        PRIVATE | {"task": "classify", "max_fpr": 0.01},
    ],
    ids=["gaps", "budget", "fair", "classify"],
)
def test_the_shared_figures_and_the_terminal_go_by_the_calls_of_predict(settings, capsys):
    (table := people(12_000)).write_csv("people.csv")
    train(Config(**settings | LEARNT))
    (shared,) = metrics("run")
    for split, name in (("validation", "val_accuracy"), ("test", "accuracy")):
        called, scores, positive = calls_on(table, split)
        assert abs(np.mean((scores > 0) == positive) - np.mean(called == positive)) > 0.03
        assert shared[name] == pytest.approx(np.mean(called == positive), abs=0.01)
    assert report()["test"]["sensitivity"] == pytest.approx(called[positive].mean(), abs=0.01)
    assert np.isnan(shared.get("worst_accuracy", np.nan))

    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("At probability"))
    assert line.startswith(f"At probability {facts_of('run')['decision']['threshold']:.3g} ")
    assert f"sensitivity {called[positive].mean():.3f}" in line
    assert "where the limits hold" not in line


@pytest.mark.parametrize("cut", [-3.3, 0.01, 0.7, 5.1])
def test_counts_in_buckets_show_exactly_which_rows_lie_above_the_cut(cut):
    rng = np.random.default_rng(0)
    rows = BinaryScores(rng.normal(cut, 1, 20_000), rng.random(20_000) < 0.3)
    statistic = Scores(1, lambda outputs: outputs, has_several_labels=False, cut=lambda: cut)
    (summed,) = statistic.from_sum(statistic.as_sum([rows]))
    (noisy,) = statistic.from_noisy_sum(statistic.as_bounded_sum([rows]), deviation=1e-6)
    assert summed.accuracy(cut) == noisy.accuracy(cut) == np.mean((rows.logits > cut) == rows.positive)


def test_a_costly_threshold_is_a_shortfall_and_the_advice_mends_it():
    (table := people(12_000)).write_csv("people.csv")
    train(Config(**LIMITED | LEARNT | {"slack": 0.15, "dual_lr": 1e-6}))
    with pytest.warns(UserWarning, match="falls short"):
        called, scores, positive = calls_on(table, "test")
    cost = report()["constraint"]["threshold_cost"]
    assert cost["accuracy_at_zero"] == pytest.approx(np.mean((scores > 0) == positive), abs=0.01)
    assert cost["accuracy"] == pytest.approx(np.mean(called == positive), abs=0.01)
    shortfall = json.loads(Path("run/status.json").read_text())["shortfall"]
    assert "has lowered its accuracy from" in shortfall
    assert "raise --slack" in shortfall
    train(Config(**LIMITED | LEARNT | {"slack": 0.5, "dual_lr": 1e-6, "out": "wider"}))
    assert "shortfall" not in facts_of("wider")


def section(large, small, test=None):
    """All rows have a rate of 0.3, and each count has noise of 20 rows."""
    training = {ALL_CALLS: Calls(3000, 10_000, 20), LARGE: Calls(large, 5000, 20), SMALL: Calls(small, 100, 20)}
    test = test or training
    return reporting.section(LIMITS, training, test, lambda rate: test[rate].interval)


def test_a_group_that_the_noise_hides_is_named_and_leaves_the_other_gaps_their_own_noise():
    limits = section(large=1550, small=50)
    assert limits["training_gap"] == pytest.approx(0.01)
    assert limits["training_noise"] == pytest.approx(np.hypot(20 / 5000, 20 / 10_000))
    assert limits["violation"] == 0
    assert limits["training_unchecked"] == limits["test_unchecked"] == ["the positive rate of 'small'"]
    assert "where the noise hides the gap: the positive rate of 'small'" in describe_limits(limits)


@pytest.mark.parametrize(
    ("large", "small", "in_doubt", "broken"),
    [(1550, 30, [], []), (1620, 30, [LARGE], []), (1660, 30, [], [LARGE]), (1500, 90, [], [SMALL])],
)
def test_a_limit_is_broken_or_in_doubt_by_the_range_of_its_own_noise(large, small, in_doubt, broken):
    """That range is 0.0088 for the large group, and 0.39 for the small one."""
    limits = section(large, small)
    assert limits["in_doubt"] == [rate.describe() for rate in in_doubt]
    assert limits["broken"] == [rate.describe() for rate in broken]
    assert "hold" not in threshold_origin(limits)

    people().write_csv("people.csv")
    shortfall = build(**LIMITED).task.correction.shortfall({"constraint": limits})
    assert ("it breaks its limit" in shortfall) == bool(broken)


@pytest.mark.parametrize(("called", "broken"), [(36, []), (50, [SMALL.describe()])])
def test_the_test_rows_show_a_breach_only_beyond_their_own_chance(called, broken):
    test = {ALL_CALLS: Calls(3000, 10_000), SMALL: Calls(called, 100)}
    assert section(1500, 30, test)["broken"] == broken


def test_a_row_whose_error_the_limits_want_is_trained_towards_the_other_label():
    people().write_csv("people.csv")
    parts = build(**LIMITED)
    task, game, data = parts.task, parts.engine.game, parts.task.dataset.train
    (row,) = (data.subgroups == task.dataset.subgroups.index("north\t1")).nonzero()[:1]
    batch = Batch.of(data, data.inputs(row[None]), row[None], [0], 0, (0, "train", 0))

    def primal_field(multiplier_of_north):
        z = game.read()[0].clone()
        game.y(z)[0] = multiplier_of_north
        return game.x(ExampleClipper(parts.engine, bound=1e-3).clipped_sum(z[None], np.zeros(1, int), batch, {}))[0]

    # A call in the north costs 4, so an error on a positive row there costs −3. Both fields are clipped to one length.
    assert torch.allclose(primal_field(2), -primal_field(0), atol=1e-8)
    assert primal_field(0).norm() > 1e-4


def test_a_run_that_began_before_rows_were_trained_towards_the_other_label_says_so():
    people().write_csv("people.csv")
    parts = build(**LIMITED)
    saved = {"predates_conventions": False, "server": parts.server.state_dict()}
    assert not replaced_rules(parts.engine, saved)
    del saved["server"]["budget"]["flips_labels"]
    assert "towards the other label" in replaced_rules(parts.engine, saved)[0]
