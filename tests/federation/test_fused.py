import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedminimax.compute import engine
from fedminimax.compute.fusion import fuse
from fedminimax.config.catalog import MODELS
from tests.support import TO_ROUNDING, build, gap, play, write_clients


def assorted(input_shape, outputs):
    activation = nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, padding=1, bias=False),
        activation,
        nn.Sequential(nn.Conv2d(6, 4, 3, padding="same", dilation=2, groups=2), nn.GELU(), nn.AvgPool2d(2)),
        nn.Linear(5, 3, bias=False),
        activation,
        nn.Flatten(),
        nn.Linear(60, outputs),
    )


class AsUsersWrite(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.stem, self.block, self.gate = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 4)
        self.batch_norm, self.layer_norm, self.dropout = nn.BatchNorm2d(4), nn.LayerNorm(6), nn.Dropout(0.3)
        self.hidden, self.head, self.unused = nn.Linear(40, 6), nn.Linear(6, outputs), nn.Linear(1, 1)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.stem(x), inplace=True), 2)
        x = x + self.batch_norm(self.block(self.block(x))) / x.size(1)
        means = x.mean((2, 3))
        x = x * torch.sigmoid(self.gate(means)).view(-1, 4, 1, 1)
        x = self.hidden(torch.cat([x.view(x.size(0), -1), means], dim=1))
        x = functional.dropout(self.dropout(self.layer_norm(x)).tanh(), 0.2, self.training)
        return functional.log_softmax(self.head(x), dim=-1)


CASES = [
    (AsUsersWrite, (3, 8, 8)),
    ("linear", (5,)),
    ("mlp", (2, 4)),
    ("lenet", (1, 28, 28)),
    ("lenet", (3, 20, 32)),
    ("lenet", (28, 28)),
    ("cifar-net", (3, 32, 32)),
    (assorted, (3, 20, 20)),
]


@pytest.mark.parametrize("algorithm", ["CDMA_ONE", "CODASCA"])
@pytest.mark.parametrize(("model", "shape"), CASES)
def test_stepping_together_equals_stepping_one_by_one(model, shape, algorithm):
    # In float64, because one float32 rounding can flip a ReLU and hide a real difference behind a loose tolerance.
    def double(input_shape, outputs):
        return (MODELS.load(model) if isinstance(model, str) else model)(input_shape, outputs).double()

    settings = {"model": double, "algorithm": algorithm, "rounds": 3, "local_steps": 2, "batch_size": 4}
    together, alone = (build(dataset=write_clients(shape=shape), fuse=f, **settings) for f in (True, False))
    assert together.engine.steps_together
    assert not alone.engine.steps_together
    start = together.server.game.read()[0]
    assert gap(play(together).z - start, play(alone).z - start) < 1e-10


def test_in_float32_the_two_paths_agree_to_rounding():
    settings = {"model": "lenet", "dataset": write_clients(shape=(1, 28, 28)), "rounds": 5, "local_steps": 2}
    assert gap(play(build(**settings)).z, play(build(**settings, fuse=False)).z) < TO_ROUNDING


def test_group_and_piece_sizes_do_not_change_results(monkeypatch):
    settings = {"clients": 5, "partition": "quantity", "rounds": 3}
    expected = play(build(**settings)).z
    monkeypatch.setitem(engine.GROUP_BYTES, "cpu", 1)
    monkeypatch.setattr(engine, "INPUT_VALUES_PER_PIECE", 1)
    parts = build(**settings)
    assert parts.engine.group_size(10) == 1
    assert parts.engine.piece_size < parts.partition.sizes.max()
    assert gap(play(parts).z, expected) < TO_ROUNDING


class Custom(nn.Module):
    """Two dense layers, and the `forward` that it is given."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.calls, self._forward = nn.Linear(2, 2), nn.Linear(2, 2), 0, forward

    def forward(self, x):
        return self._forward(self, x)


def counting(self, x):
    self.calls += 1
    return self.first(x) * min(1, self.calls)


def aliasing(self, x):
    y = alias = self.first(x)
    y += 1
    return y + alias


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return nn.Sequential(layer)


def tied():
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    return network


UNUSUAL = {
    "hook": hooked(),
    "tied": tied(),
    "frozen": nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)),
    "reflect": nn.Sequential(nn.Unflatten(1, (1, 1, 2)), nn.Conv2d(1, 1, 1, padding=(0, 1), padding_mode="reflect")),
    "parametrised": nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))),
    "counter": Custom(counting),
    "aliased +=": Custom(aliasing),
    "coin toss": Custom(lambda self, x: self.first(x) if random.random() < 0.999 else self.second(x)),
    "numpy's coin": Custom(lambda self, x: self.first(x) if np.random.rand() < 0.999 else self.second(x)),
    "branch on data": Custom(lambda self, x: self.first(x) if x.sum() < 100 else self.second(x)),
    "softmax over samples": Custom(lambda self, x: self.first(x).softmax(0)),
    "centred on the batch": Custom(lambda self, x: self.first(x - x.mean(0))),
    "scaled by the batch size": Custom(lambda self, x: self.first(x) / x.size(0)),
    "detached": Custom(lambda self, x: self.second(self.first(x).detach())),
    "without gradients": Custom(lambda self, x: self.second(torch.no_grad()(self.first)(x))),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_anything_unusual_is_not_fused(name):
    assert fuse(Custom(lambda self, x: self.first(x)), (2,))
    assert fuse(UNUSUAL[name], (2,)) is None


def test_a_leading_in_place_layer_leaves_the_batch_alone():
    fused = fuse(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(2, 1, bias=False)), (2,))
    inputs = -torch.ones(1, 1, 2)
    fused({"1.weight": torch.ones(1, 1, 2)}, {}, inputs)
    assert (inputs == -1).all()


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("geometry", [(4, 2, 1, 1), ((3, 2), (1, 3), (2, 0), 2)], ids=["dcgan", "odd"])
def test_thin_convolutions_have_torchs_first_and_second_derivatives(kind, geometry):
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), geometry, strict=True))
    layer = kind(*((2, 5) if kind is nn.Conv2d else (5, 2)), **options).double()
    x = torch.randn(3, 4, layer.in_channels, 7, 8, dtype=torch.float64, requires_grad=True)
    weights = {
        f"0.{name}": torch.randn(3, *own.shape).double().requires_grad_() for name, own in layer.named_parameters()
    }

    def derivatives(y):
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, slope, torch.autograd.grad(slope.square().sum(), list(weights.values()))

    alone = (
        torch.func.functional_call(layer, {name[2:]: rows[i] for name, rows in weights.items()}, x[i]) for i in range(3)
    )
    fused = fuse(nn.Sequential(layer), x.shape[2:])
    torch.testing.assert_close(derivatives(fused(weights, {}, x)[0]), derivatives(torch.stack(list(alone))))
