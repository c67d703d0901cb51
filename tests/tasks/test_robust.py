import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedminimax import Config, train
from tests.support import build, gap, play, write_clients


def test_a_round_is_descent_on_the_network_and_ascent_on_the_perturbation():
    settings = {"rounds": 1, "local_steps": 3, "primal_lr": 0.2, "dual_lr": 0.7, "perturbation_penalty": 0.1}
    parts = build(task="robust", algorithm="Local_SGDA", dataset=write_clients((9,)), radius=0, **settings)
    network, data = copy.deepcopy(parts.task.model), parts.task.dataset.train
    delta = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.SGD([{"params": network.parameters()}, {"params": delta, "lr": 0.7, "maximize": True}], 0.2)
    for _ in range(3):
        optimiser.zero_grad()
        (cross_entropy(network(data.values + delta), data.labels) - 0.1 * delta.square().sum()).backward()
        optimiser.step()
    z = play(parts).z
    assert gap(z[:-3], torch.nn.utils.parameters_to_vector(network.parameters())) < 1e-6
    assert gap(z[-3:], delta) < 1e-5


def attacked(network, test, penalty):
    """Twenty steps of ascent on the whole test set."""
    delta = torch.zeros(test.shape, requires_grad=True)
    for _ in range(21):
        outputs = network(test.values + delta)
        loss = cross_entropy(outputs, test.labels) - penalty * delta.square().sum()
        delta = (delta + torch.autograd.grad(loss, delta)[0]).detach().requires_grad_()
    return {"robust_loss": loss.item(), "robust_accuracy": (outputs.argmax(1) == test.labels).float().mean().item()}


def test_without_a_radius_the_evaluation_is_the_papers_attack():
    parts = build(task="robust", rounds=10, perturbation_penalty=0.05, radius=0)
    play(parts)
    with torch.no_grad():
        metrics = parts.evaluator.evaluate_all().metrics
    expected = attacked(parts.task.model, parts.task.dataset.test, 0.05)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_robust_network_beats_a_plain_one_under_attack():
    robust = train(Config(task="robust", device="cpu", eval_every=200))
    plain = train(robust.config.replace(dual_lr=0)).metrics[-1]
    assert plain["robust_accuracy"] < plain["accuracy"] - 0.3  # The attack matters.
    assert robust.metrics[-1]["robust_accuracy"] > plain["robust_accuracy"] + 0.1
