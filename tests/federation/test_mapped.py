"""Networks that have no fused form, under vmap."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from fedminimax import Config, train
from fedminimax.compute import engine
from tests.networks import Centred, Tokens
from tests.support import build, gap, play, write_clients

SHAPE = (6, 4)


class Headed(nn.Module):
    """`run` gives four numbers for each sample, by way of the layers."""

    def __init__(self, run, *layers):
        super().__init__()
        self.layers, self.head, self._run = nn.ModuleList(layers), nn.Linear(4, 2), run

    def forward(self, x):
        return self.head(self._run(x, *self.layers))


def recurrent(kind, **options):
    return Headed(lambda x, layer: layer(x)[0][:, -1], kind(4, batch_first=True, **{"hidden_size": 4} | options))


def pooled(*layers):
    return Headed(lambda x, stack: stack(x).mean(1), nn.Sequential(*layers))


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return pooled(first, nn.Tanh(), second, nn.Tanh(), first)


MAPPED = {
    "embedding": lambda: Headed(lambda x, table: table((3 * x).long() % 9).mean((1, 2)), nn.Embedding(9, 4)),
    "padded tokens": lambda: Headed(
        lambda x, table: table(x.long().abs() % 9).mean((1, 2)), nn.Embedding(9, 4, padding_idx=0)
    ),
    "conv1d": lambda: pooled(nn.Conv1d(6, 5, 3, padding=1), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout1d()),
    "usual dropout": lambda: pooled(nn.Conv1d(6, 5, 3, padding=1), nn.Dropout()),
    "transformer": lambda: pooled(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)),
    "gru": lambda: recurrent(nn.GRU, hidden_size=2, num_layers=2, bidirectional=True),
    "lstm": lambda: recurrent(nn.LSTM),
    "tied": tied,
    "frozen": lambda: pooled(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(6).eval()),
    "own buffer": lambda: Centred(SHAPE, 2),
    "mixes samples": lambda: Headed(lambda x: (x - x.mean(0)).mean(1)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_a_mapped_network_trains_as_it_does_one_by_one(name):
    settings = {"model": lambda shape, outputs: MAPPED[name]().double(), "rounds": 2, "local_steps": 2, "batch_size": 4}
    settings |= {"dataset": write_clients((1, 1, 6, 6, 6), shape=SHAPE), "primal_lr": 0.1}
    together, alone = (build(**settings, fuse=fuse) for fuse in (True, False))
    assert (together.engine.why_apart, together.engine.steps_together) == ("", True)
    start = together.server.game.read()[0]
    assert gap(play(together).z - start, play(alone).z - start) < 1e-10
    torch.testing.assert_close(together.server.buffers, alone.server.buffers)


def test_a_bare_layer_steps_together():
    assert build(model=lambda shape, outputs: nn.Linear(3, outputs), dataset=write_clients()).engine.steps_together


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_recurrent_network_is_trained_saved_and_usable(precision):
    dataset = write_clients((6, 6, 6), shape=SHAPE)
    result = train(
        Config(model=lambda shape, outputs: recurrent(nn.GRU), dataset=dataset, rounds=2, precision=precision)
    )
    assert all(type(weight) is nn.Parameter for weight in result.model.parameters())
    assert result.model(torch.zeros(5, *SHAPE)).shape == (5, 2)


class Odd(nn.Module):
    def __init__(self, run):
        super().__init__()
        self._run, self.calls = run, 0

    def forward(self, x):
        return self._run(self, x)


def counting(layer, x):
    layer.calls += 1
    return x


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (
            Odd(lambda _, x: x if x.sum() < 1e9 else -x),
            "the layer layers.0.0 (Odd) does something that torch.vmap cannot",
        ),
        (Odd(lambda _, x: x + torch.randn_like(x)), "the layer layers.0.0 (Odd) draws random numbers other than"),
        (hooked(), "the layer layers.0.0 (Identity) has hooks"),
        (Odd(counting), "keeps state"),
        (Odd(lambda _, x: x if random.random() < 0.9999 else -x), "Python's generators"),
    ],
)
def test_a_run_that_steps_one_by_one_says_why(layer, reason, capsys):
    train(Config(model=lambda shape, outputs: pooled(layer), dataset=write_clients(shape=SHAPE), rounds=0))
    assert reason in capsys.readouterr().out.partition("clients step one by one, since ")[2].partition("\n")[0]


def test_a_layer_that_changes_its_weights_steps_one_by_one():
    np.savez("tokens.npz", x=np.arange(120.0).reshape(40, 3) % 50, y=np.arange(40) % 2)
    assert "changes its weights" in build(model=Tokens, dataset="tokens.npz").engine.why_apart


def test_a_large_network_is_not_mapped(monkeypatch):
    monkeypatch.setitem(engine.MOST_MAPPED_BYTES, "cpu", 100)
    parts = build(model=lambda shape, outputs: tied(), dataset=write_clients(shape=SHAPE))
    assert "too large" in parts.engine.why_apart
