import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss
from torch.nn import functional

from fedminimax import Config, train
from fedminimax.tasks.classify import cross_entropy, squared_error
from fedminimax.training.build import read_data

OUTPUTS, TARGETS = torch.linspace(-4, 9, 12).sin().view(4, 3), torch.tensor([0, 1, 1, 0])


def test_cross_entropy_is_torchs():
    torch.testing.assert_close(cross_entropy(OUTPUTS, TARGETS).mean(), functional.cross_entropy(OUTPUTS, TARGETS))
    binary = functional.binary_cross_entropy_with_logits(OUTPUTS[:, 0], TARGETS.float())
    torch.testing.assert_close(cross_entropy(OUTPUTS[:, :1], TARGETS).mean(), binary)


def test_squared_error_of_an_undecided_model():
    assert squared_error(torch.zeros(4, 3), TARGETS).tolist() == pytest.approx([4 / 9 + 2 / 9] * 4)
    assert squared_error(torch.zeros(4, 1), TARGETS).tolist() == [0.25] * 4


@pytest.mark.parametrize("positive", [None, [1, 7]])
def test_metrics_agree_with_scikit_learn(positive):
    result = train(Config(task="classify", positive=positive, rounds=3, device="cpu"))
    test = read_data(result.config).test
    labels = torch.isin(test.labels, torch.tensor(positive)) if positive else test.labels
    probabilities = result.model(test.values).double().softmax(1).detach()
    assert result.metrics[-1]["accuracy"] == pytest.approx(accuracy_score(labels, probabilities.argmax(1)))
    assert result.metrics[-1]["test_loss"] == pytest.approx(log_loss(labels, probabilities))


def test_the_logged_loss_leaves_the_penalties_out():
    losses = []
    for strength in (0, 10):
        result = train(Config(task="classify", primal_lr=0.01, rounds=1, local_steps=1, l1=strength, l2=strength))
        losses.append(result.metrics[-1]["train_loss"])
    assert losses[0] == losses[1]
