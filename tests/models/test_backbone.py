"""A frozen backbone runs once for each row, and training ends as if it had run at every step."""

from dataclasses import dataclass, replace

import pytest
from torch import nn

from fedminimax import Config, Reply, train
from fedminimax.algorithms.local_sgda import LocalSgda
from fedminimax.compute import backbone
from fedminimax.tasks import scoring
from tests.support import assert_same_run, build, gap, play, write_clients

SIZES, SHAPE = (9, 14, 21, 30), (3, 8, 8)
COMMON = {"rounds": 3, "local_steps": 3, "batch_size": 5, "primal_lr": 0.05, "freeze": "body", "clients_per_round": 3}


@pytest.fixture(autouse=True)
def small_backbones_in_small_passes(monkeypatch):
    monkeypatch.setattr(backbone, "FEWEST_FROZEN", 1)
    monkeypatch.setattr(backbone, "WIDER_PASSES", 1)
    monkeypatch.setattr(scoring, "INPUT_VALUES_PER_PASS", 7 * 3 * 8 * 8)


class Network(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
        self.head = nn.Linear(144, outputs)

    def forward(self, x):
        return self.head(self.body(x))


def changed(**parts):
    def factory(input_shape, outputs):
        network = Network(input_shape, outputs)
        if "body" in parts:
            network.body.insert(1, parts["body"]())
        if "head" in parts:
            network.head = nn.Sequential(*parts["head"](), network.head)
        return network

    return factory


class Viewing(Network):
    def forward(self, x):
        return self.head(self.body[:-1](x).view(len(x), -1))


class Doubled(Network):
    def forward(self, x):
        return super().forward(x).mul_(2)


class Skipping(Network):
    def forward(self, x):
        return super().forward(x) + x.mean((1, 2, 3))[:, None]


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@dataclass(frozen=True)
class Editing(LocalSgda):
    in_place: bool = False

    def train(self, clients, start):
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            edited = replace(batch, inputs=batch.inputs.neg_() if self.in_place else -batch.inputs)
            z = clients.step(z, clients.field(z, edited))
        return Reply(update=z - start)


def check_equals_running_it_each_time(**settings):
    settings = {**COMMON, "dataset": write_clients(SIZES, SHAPE), "model": Network, **settings}
    kept, plain = build(**settings), build(**settings, fuse=False)
    start = kept.server.game.read()[0]
    assert gap(play(kept).z - start, play(plain).z - start) < 1e-4
    for parts in (kept, plain):
        parts.task.model.eval()
    assert gap(*(parts.task.outputs(parts.task.model, parts.task.dataset.test) for parts in (kept, plain))) < 1e-4
    return bool(kept.engine.backbones)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "CDMA_ONE"},
        {"algorithm": "CODASCA", "local_steps": "1:4"},
        {"model": changed(head=lambda: [nn.Dropout(inplace=True)])},
        {"model": changed(head=lambda: [nn.Linear(144, 144), nn.BatchNorm1d(144), nn.ReLU()])},
        {"model": Viewing},
        {"augment": True},
        {"task": "robust", "threat": "pgd", "pgd_steps": 1},
        {"algorithm": Editing},
        {"algorithm": Editing, "algorithm_args": {"in_place": True}},
    ],
    ids=[
        "all rows",
        "unequal steps",
        "dropout",
        "deep head",
        "view",
        "augmented",
        "attacked",
        "edited",
        "edited in place",
    ],
)
def test_kept_features_give_the_same_training(settings):
    assert check_equals_running_it_each_time(**settings)


@pytest.mark.parametrize(
    "model",
    [
        Doubled,
        Skipping,
        changed(body=lambda: nn.Dropout(1e-3)),
        changed(body=Centring),
        changed(body=lambda: nn.BatchNorm2d(4, affine=False)),
    ],
    ids=["changed output", "skip connection", "rare dropout", "mixes rows", "learns statistics"],
)
def test_a_backbone_whose_features_may_change_or_not_suffice_runs_each_time(model):
    assert not check_equals_running_it_each_time(model=model)


def test_a_row_passes_through_it_once():
    parts = build(
        **COMMON | {"clients_per_round": 1}, algorithm="CDMA_ONE", dataset=write_clients([70], SHAPE), model=Network
    )
    passed, task = [], parts.task
    task.model.body.register_forward_hook(lambda layer, inputs, outputs: passed.append(len(outputs)))
    for _ in range(2):
        play(parts)
        task.outputs(task.model, task.dataset.test)
    assert passed == [7] * sum(-(-len(split) // 7) for split in (task.dataset.train, task.dataset.test))


def test_a_resumed_run_has_the_same_bits():
    settings = {**COMMON, "dataset": write_clients(SIZES, SHAPE), "model": Network, "algorithm": "CODASCA"}
    settings |= {"local_steps": 1, "eval_every": 2}
    train(Config(**settings | {"rounds": 6}, out="whole"))
    for rounds in (2, 6):
        train(Config(**settings | {"rounds": rounds}, out="resumed"))
    assert_same_run("resumed", "whole")


def test_features_that_would_not_fit_are_not_kept(monkeypatch):
    monkeypatch.setattr(backbone, "fits", lambda size, device: False)
    assert not check_equals_running_it_each_time()
