import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedminimax import InputError
from fedminimax.tasks.auc import logit
from tests.support import build, final_metrics, play


def steep(input_shape, outputs):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 1e4)
    return layer


@pytest.mark.parametrize("width", [2, 10])
def test_the_score_is_the_second_softmax_output(width):
    outputs = torch.linspace(-3, 4, 6 * width).sin().view(2, 3, width)
    torch.testing.assert_close(logit(outputs).sigmoid(), outputs.softmax(-1)[..., 1])


def test_saturated_scores_keep_their_ranking_and_a_finite_loss():
    x, y = np.arange(1.0, 21), np.arange(20) % 7 > 3
    np.savez("data.npz", x=x, y=y, x_test=x, y_test=y)
    result = final_metrics(dataset="data.npz", model=steep, rounds=2)
    assert result["auc"] == pytest.approx(roc_auc_score(y, x))
    assert np.isfinite(result["test_loss"])


@pytest.mark.slow
def test_a_and_b_and_alpha_settle_at_their_closed_forms_on_one_class_clients():
    np.savez("data.npz", x=[1.0] * 2 + [-1.0] * 6, y=[1] * 2 + [0] * 6, x_test=[1.0, -1.0], y_test=[1, 0])
    parts = build(dataset="data.npz", model=steep, clients=4, rounds=50, primal_lr=0.5, dual_lr=0.5, score="sigmoid")
    # The mean positive score, the mean negative score, and the second minus the first.
    assert play(parts).z[1:].tolist() == pytest.approx([1, 0, -1], abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "positive", "share"),
    [
        (["no", "no", "yes", "no"], None, 0.25),
        (["no", "no", "yes", "no"], "No", 0.75),
        (["no", "no", "yes, bad", "no"], "yes, bad", 0.25),
        (["well", "well", "ill", "well"], None, 0.25),
        ([0, 1, 1, 1], None, 0.75),
        ([True, True, True, False], "true", 0.75),
        ([-1.0, -1.0, 1.0, 2.0], "-1.0,2", 0.75),
    ],
)
def test_positive_labels_as_people_write_them(labels, positive, share):
    np.savez("data.npz", x=np.eye(4), y=labels, x_test=np.eye(4), y_test=labels)
    task = build(dataset="data.npz", positive=positive).task
    assert task.p == share
    assert ("the rarest" in task.summary) == ("ill" in labels)


def test_training_rows_of_one_class_are_refused():
    np.savez("data.npz", x=np.eye(4), y=[0] * 4, x_test=np.eye(4), y_test=[0, 0, 0, 1])
    with pytest.raises(InputError, match="every training row is negative"):
        build(dataset="data.npz", positive=1)


def test_a_split_by_label_uses_the_original_classes():
    parts = build(clients=100)
    counts = parts.partition.class_counts(range(100), parts.task.dataset.train.labels.numpy(), 10)
    assert (counts > 0).sum(1).max() == 2


@pytest.mark.parametrize(("score", "is_bounded"), [("logit", True), ("sigmoid", False)])
def test_a_b_and_alpha_are_free_only_in_the_papers_game(score, is_bounded):
    game = build(model="linear", score=score).server.game
    for far in (-100.0, 100.0):
        moved = game.project(torch.full((game.size,), far)) != far
        assert moved.sum() == 3 * is_bounded
