"""Buffers, dropout and other things that only users' modules have."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fedminimax import InputError
from fedminimax.models.classifiers import linear
from tests.support import DISTINCT_ALGORITHMS, NETWORKS, build, gap, play, write_clients

NORMALISED = f"{NETWORKS}:normalised"


@pytest.mark.parametrize(
    ("settings", "optimiser_type"),
    [
        ({"momentum": 0.9, "dampening": 0.2}, partial(torch.optim.SGD, momentum=0.9, dampening=0.2)),
        ({"optimiser": "adam", "beta1": 0.5}, partial(torch.optim.Adam, betas=(0.5, 0.999))),
        ({"optimiser": "adam", "adam_epsilon": 0.01}, partial(torch.optim.Adam, eps=0.01)),
    ],
    ids=["sgd", "adam", "damped adam"],
)
def test_fedavg_with_batch_norm_equals_torchs_optimiser_on_each_client(settings, optimiser_type):
    sizes = (6, 9, 12)
    parts = build(
        **{"task": "classify", "algorithm": "FedAvg", "dataset": write_clients(sizes), "model": NORMALISED},
        **{"model_args": {"dropout": 0}, "rounds": 1, "local_steps": 4, "batch_size": 100},
        **{"primal_lr": 0.1, "l2": 0.01, **settings},
    )
    train, states = parts.task.dataset.train, []
    for inputs, labels in zip(train.values.split(sizes), train.labels.split(sizes), strict=True):
        network = copy.deepcopy(parts.task.model).train()
        optimiser = optimiser_type(network.parameters(), lr=0.1, weight_decay=0.01)
        for _ in range(4):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()
            optimiser.step()
        states.append(network.state_dict())
    play(parts)
    for name, actual in parts.task.model.state_dict().items():
        expected = sum(size * state[name] for size, state in zip(sizes, states, strict=True)) / sum(sizes)
        torch.testing.assert_close(actual.float(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("algorithm", [name for name in DISTINCT_ALGORITHMS if "Scaffold_S" not in name])
def test_counters_are_copied_and_count_no_extra_pass(algorithm):
    parts = build(algorithm=algorithm, dataset=write_clients(), model=NORMALISED, rounds=2, local_steps=3, server_lr=2)
    play(parts)
    counter = parts.task.model[2].num_batches_tracked
    assert (counter.dtype, counter.item()) == (torch.int64, 6)


def test_running_statistics_do_not_pass_through_the_server_rate():
    def variances(server_lr):
        parts = build(dataset=write_clients(), model=NORMALISED, rounds=1, local_steps=30, server_lr=server_lr)
        play(parts)
        return parts.task.model[2].running_var

    assert 0 < variances(10).min() < 0.9  # Ten times that change from 1 would be negative.
    assert torch.equal(variances(10), variances(1))


@pytest.mark.parametrize("sizes", [(5, 9, 13), (1, 5, 2)], ids=["a last batch of one", "a client of one"])
def test_batch_norm_never_meets_a_single_sample(sizes):
    parts = build(dataset=write_clients(sizes), model=NORMALISED, rounds=2, batch_size=4)
    assert play(parts).z.isfinite().all()


def test_a_batch_size_of_one_is_refused_under_batch_norm():
    with pytest.raises(InputError, match="Raise --batch-size"):
        build(model=NORMALISED, batch_size=1)


def test_both_terms_of_a_correction_see_the_same_dropout_mask():
    # With one step the two batch terms cancel, so the batch size cannot matter.
    settings = {"model": NORMALISED, "rounds": 2, "local_steps": 1, "primal_lr": 0.1}
    ends = [play(build(**settings, batch_size=size)).z for size in (4, 9)]
    assert torch.equal(*ends)


def test_dropout_differs_between_clients_and_steps():
    masks = []

    def model(input_shape, outputs):
        dropout = nn.Dropout()
        dropout.register_forward_hook(lambda module, inputs, result: masks.append(str((result == 0).tolist())))
        return nn.Sequential(nn.Linear(3, 40), dropout, nn.Linear(40, outputs))

    parts = build(algorithm="FedAvg", dataset=write_clients((4, 4)), model=model, rounds=2, local_steps=2)
    masks.clear()
    play(parts)
    assert len(set(masks)) == len(masks) == 8


def test_an_awkward_module_trains_as_it_does_under_plain_pytorch():
    parts = build(
        **{"task": "classify", "algorithm": "FedAvg", "dataset": write_clients((9,)), "model": f"{NETWORKS}:Awkward"},
        **{"rounds": 2, "local_steps": 2, "primal_lr": 0.1},
    )
    network, train = copy.deepcopy(parts.task.model).train(), parts.task.dataset.train
    network.frozen_norm.eval()
    optimiser = torch.optim.SGD(network.parameters(), lr=0.1)
    for _ in range(4):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(train.values.clone()), train.labels.float()).backward()
        optimiser.step()
    play(parts)
    torch.testing.assert_close(parts.task.model.state_dict(), network.state_dict())


@pytest.mark.parametrize("wrap", [torch.jit.script, nn.DataParallel])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_wrapped_module_trains_as_the_bare_one(wrap):
    ends = [play(build(model=model, rounds=2)).z for model in (linear, lambda *shapes: wrap(linear(*shapes)))]
    assert gap(*ends) < 1e-6


def test_a_model_that_fails_only_in_training_is_refused_at_the_start():
    def model(input_shape, outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs), nn.Sigmoid(), nn.Dropout(inplace=True))

    with pytest.raises(InputError, match=r"a training step of --model fails.*inplace"):
        build(model=model)


def test_a_lazy_module_is_sized_from_the_data():
    parts = build(model=lambda shape, outputs: nn.Sequential(nn.Flatten(), nn.LazyLinear(outputs)), rounds=1)
    start = parts.server.game.read()[0]
    assert len(start) == 64 * 2 + 2 + 3
    assert gap(play(parts).z, start) > 0
