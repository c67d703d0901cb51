import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import Normalize

from fedminimax import InputError
from fedminimax.tasks import robust
from fedminimax.tasks.evaluator import Evaluator
from tests.support import build, gap, measured_on_two_clients, play

PGD = {"task": "robust", "threat": "pgd", "algorithm": "Local_SGDA"}


def normalised(input_shape, outputs):
    layers = nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, outputs)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("fuse", [True, False])
def test_a_step_is_madrys_and_its_inner_passes_leave_batch_norm_alone(fuse):
    parts = build(**PGD, model=normalised, radius=0.1, pgd_steps=5, fuse=fuse)
    assert parts.engine.steps_together == fuse
    trained, attacked = (copy.deepcopy(parts.task.model).train() for _ in range(2))
    batch, measured = measured_on_two_clients(parts, robust.WARM_UP_STEPS)

    # In pixels of [0, 1], as the paper has it.
    clean, labels = (batch.inputs[0] + 1) / 2, batch.labels[0]
    x = clean + 0.1 * (2 * batch.uniform("perturbation", 1, 8, 8)[0] - 1)
    for _ in range(5):
        seen = x.clamp(0, 1).requires_grad_()
        x = x + 0.05 * torch.autograd.grad(cross_entropy(attacked(2 * seen - 1), labels), seen)[0].sign()
        x = x.clamp(clean - 0.1, clean + 0.1)
    slopes = torch.autograd.grad(cross_entropy(trained(2 * x.clamp(0, 1) - 1), labels), list(trained.parameters()))
    assert gap(measured.field[0], torch.cat([slope.flatten() for slope in slopes])) < 1e-10
    torch.testing.assert_close(measured.buffers["network.2.running_mean"][0], trained[2].running_mean)
    assert measured.buffers["network.2.num_batches_tracked"].tolist() == [1, 1]


def test_the_inner_passes_count_as_gradients():
    parts = build(**PGD, pgd_steps=3, rounds=1, local_steps=2, clients_per_round=5, batch_size=7)
    play(parts)
    assert parts.server.ledger.gradients == 5 * 2 * 7 * (1 + 3)


def linear_task(**settings):
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    np.savez("rows.npz", x=rng.normal(size=(300, 6)) + y[:, None], y=y)
    parts = build(**PGD | settings, dataset="rows.npz", model="linear", partition="iid", radius=0.3, rounds=20)
    play(parts)
    at_zero_and_units = parts.task.model(torch.eye(7)[:, 1:]).detach().diff(dim=1)[:, 0]
    bias, weight = at_zero_and_units[0], at_zero_and_units[1:] - at_zero_and_units[0]
    test = parts.task.dataset.test
    return parts.task, test.values @ weight + bias, 2 * test.labels - 1, 0.3 * weight.abs().sum()


def test_the_attack_on_each_row_finds_a_linear_models_closed_form():
    task, logits, signs, reach = linear_task()
    expected = (signs * logits > reach).double().mean().item()
    assert 0.3 < expected < (signs * logits > 0).double().mean() - 0.1
    metrics = Evaluator(task).evaluate_all().metrics
    assert (
        metrics["robust_accuracy"] == Evaluator(task).report()["attack"]["robust_accuracy"] == pytest.approx(expected)
    )


def test_the_shared_attack_reaches_a_corner_of_the_box_on_a_linear_model():
    task, logits, signs, reach = linear_task(threat="shared")
    corners = [(signs * (logits + shift) > 0).double().mean().item() for shift in (-reach, reach)]
    assert Evaluator(task).evaluate_all().metrics["robust_accuracy"] in [pytest.approx(each) for each in corners]
    assert task.delta.abs().max() <= 0.3 + 1e-6


@pytest.mark.slow
def test_torchattacks_finds_no_more_than_our_attack():
    import torchattacks

    parts = build(**PGD, model="strided-cnn", radius=0.15, pgd_steps=2, partition="iid", rounds=30)
    play(parts)
    network, test = parts.task.model.eval(), parts.task.dataset.test
    on_unit_pixels = nn.Sequential(Normalize(0.5, 0.5), network)
    torch.manual_seed(0)
    attacked = torchattacks.PGD(on_unit_pixels, 0.15, 0.01, steps=50)((test.inputs(slice(None)) + 1) / 2, test.labels)
    theirs = (on_unit_pixels(attacked).argmax(1) == test.labels).double().mean().item()
    metrics = parts.evaluator.evaluate_all().metrics
    assert 0.1 < theirs < metrics["accuracy"] - 0.2
    assert theirs - 0.06 < metrics["robust_accuracy"] <= theirs  # Ours has restarts, and keeps the worst step.


def test_a_radius_in_bytes_is_refused():
    with pytest.raises(InputError, match=r"For 8 of 255, give 0\.0314"):
        build(**PGD, radius=8)


def test_a_dual_rate_is_said_to_be_ignored():
    assert "--dual-lr is ignored" in str(build(**PGD, dual_lr=0.1).warnings())


def test_pgd_without_a_bound_is_refused():
    with pytest.raises(InputError, match="Give a --radius"):
        build(**PGD, radius=0)


@pytest.mark.parametrize(("round", "share"), [(0, 0.01), (49, 0.5), (99, 1), (500, 1)])
def test_the_radius_grows_over_the_first_400_steps(round, share, monkeypatch):
    radii, ascent = [], robust.ascent
    monkeypatch.setattr(robust, "ascent", lambda *given: radii.append(given[2].radius) or ascent(*given))
    measured_on_two_clients(parts := build(**PGD, model=normalised, radius=0.1, local_steps=4), round)
    assert radii[-1] == pytest.approx(share * parts.task.box.radius)


def test_training_attacks_at_most_500_test_rows_and_the_report_all(monkeypatch):
    x, y = np.zeros((600, 2)), np.arange(600) % 2
    np.savez("rows.npz", x=x, y=y, x_test=x, y_test=y)
    task, attacked, on_each = build(**PGD, dataset="rows.npz", model="linear").task, [], robust.Attack.on_each
    monkeypatch.setattr(
        robust.Attack, "on_each", lambda attack: attacked.append(len(attack.samples)) or on_each(attack)
    )
    Evaluator(task).evaluate_all()
    Evaluator(task).report()
    assert attacked == [500, 600]
