import numpy as np
import pytest
from sklearn import metrics

from fedminimax.metrics.accumulators import BinaryScores, GroupAccuracy


def test_scores_in_parts_give_the_figures_of_all_the_rows():
    rng = np.random.default_rng(0)
    positive = rng.random(300) < 0.3
    logits = (positive + rng.normal(size=300)).round(1)
    first = BinaryScores()
    first.update(logits[:10], positive[:10])
    first.update(logits[10:100], positive[10:100])
    figures = first.merge([BinaryScores(), BinaryScores(logits[100:], positive[100:])]).compute()
    assert figures["auc"] == pytest.approx(metrics.roc_auc_score(positive, logits))
    assert figures["average_precision"] == pytest.approx(metrics.average_precision_score(positive, logits))


def test_groups_merge_by_name():
    east = GroupAccuracy().update(["day", "night"], np.array([0, 0, 1]), np.array([True, False, False]))
    west = GroupAccuracy().update(["night"], np.array([0, 0, 0]), np.array([True, True, True]))
    assert east.merge([west]).compute() == {"day": (0.5, 2), "night": (0.75, 4)}
