import pytest
import torch
from torch import nn

from fedminimax.config.catalog import MODELS
from fedminimax.federation import engine
from fedminimax.federation.fused import fuse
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


CASES = [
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


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return nn.Sequential(layer)


@pytest.mark.parametrize(
    "network",
    [
        nn.Sequential(Doubled(2, 2)),
        hooked(),
        nn.Sequential(*[nn.Linear(2, 2)] * 2),
        nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)),
        nn.Sequential(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")),
        nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))),
    ],
    ids=["subclass", "hook", "tied", "frozen", "reflect", "parametrised"],
)
def test_anything_unusual_is_not_fused(network):
    assert fuse(network) is None


def test_a_leading_in_place_layer_leaves_the_batch_alone():
    fused = fuse(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(2, 1, bias=False)))
    inputs = -torch.ones(1, 1, 2)
    fused({"1.weight": torch.ones(1, 1, 2)}, {}, inputs)
    assert (inputs == -1).all()
