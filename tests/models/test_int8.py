import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedminimax import InputError
from fedminimax.models.int8 import WEIGHT_LEVELS, Int8Layer, grid_of, observe, quantize, snapped_weight
from fedminimax.tasks.evaluator import Evaluator
from tests.support import DISTINCT_ALGORITHMS, build, gap, play, write_clients


def normed(input_shape, outputs):
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 1, groups=2), nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, outputs)),
    )


class Branching(nn.Module):
    """The convolution's output goes both through the BatchNorm and around it."""

    def __init__(self, looks_at_data=False):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(72, 2)
        self.looks_at_data = looks_at_data

    def forward(self, x):
        y = self.conv(-x if self.looks_at_data and x.sum() > 1e9 else x)
        return self.head((self.norm(y) + y).flatten(1))


def test_activations_round_as_torchs_fake_quantizer_does():
    ranges, x = torch.zeros(3), torch.randn(5000, generator=torch.Generator().manual_seed(0)).requires_grad_()
    observe(ranges, torch.tensor(-0.51), torch.tensor(2.04))
    grid = grid_of(ranges)
    assert (grid.scale, grid.zero_point) == (pytest.approx(0.01), 51)
    actual, expected = grid.snapped(x), torch.fake_quantize_per_tensor_affine(x, 0.01, 51, 0, 255)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


def test_weights_round_by_channel_and_pass_their_gradient_on():
    weight = torch.randn(6, 3, 3, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    scales, zeros = weight.detach().abs().amax((1, 2, 3)) / WEIGHT_LEVELS, torch.zeros(6, dtype=torch.int32)
    actual = snapped_weight(weight)
    torch.testing.assert_close(actual, torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -128, 127))
    assert (torch.autograd.grad(actual.sum(), weight)[0] == 1).all()


def test_no_pair_of_products_overflows_16_bits():
    layer = nn.Linear(50, 4)
    quantize(nn.Sequential(layer), torch.zeros(2, 50))
    layer(torch.ones(2, 50))
    assert layer.kernel().weight.abs().amax(1).tolist() == [64] * 4  # 2 × 255 × 64 is just below 2¹⁵.


def test_one_round_gives_the_mean_of_the_clients_ranges():
    settings = {"algorithm": "CDMA_ONE", "rounds": 1, "local_steps": 3, "batch_size": 100, "clients_per_round": 6}
    parts = build(dataset=write_clients(), model="linear", quantize="int8", weighting="equal", **settings)
    play(parts)
    rows = [parts.task.model[0](parts.task.dataset.train.values[parts.partition[client]]) for client in range(6)]
    width = sum(x.max().clamp(min=0) - x.min().clamp(max=0) for x in rows) / 6
    ranges = parts.task.model[1].input_ranges
    assert grid_of(ranges).scale.item() == pytest.approx(width.item() / 255, rel=1e-5)
    assert ranges[-1] == pytest.approx(1 - 0.9**3)  # CDMA's other passes left no trace.


@pytest.mark.parametrize(
    "make", [lambda: normed((1, 8, 8), 2), Branching, lambda: Branching(True)], ids=["chain", "branch", "untraceable"]
)
def test_in_integers_a_network_stays_close_to_its_float_self(make):
    torch.manual_seed(0)
    network, x = make(), torch.randn(200, 1, 8, 8)
    network(x)
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)):
        nn.init.normal_(norm.bias)
        nn.init.normal_(norm.weight).data[0] = 0
    original = copy.deepcopy(network)
    quantize(network, x[:2])
    for _ in range(60):
        network(x), original(x)
    assert 0 < gap(network.eval()(x), original.eval()(x)) < 0.05
    assert {key for key in network.state_dict() if not key.endswith("input_ranges")} == set(original.state_dict())


def test_stepping_together_equals_stepping_one_by_one():
    settings = {"model": normed, "quantize": "int8", "rounds": 1, "local_steps": 2, "batch_size": 5, "primal_lr": 0.01}
    data = write_clients(sizes=(6, 9, 12, 5), shape=(2, 6, 6))
    together, alone = (build(dataset=data, fuse=fuse, **settings) for fuse in (True, False))
    assert (together.engine.steps_together, alone.engine.steps_together) == (True, False)
    start = together.server.game.read()[0]
    assert gap(play(together).z - start, play(alone).z - start) < 1e-3
    torch.testing.assert_close(together.server.buffers, alone.server.buffers, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_every_algorithm_takes_nearly_the_path_it_takes_in_floats(algorithm):
    settings = {"dataset": write_clients(), "model_args": "hidden=8", "algorithm": algorithm, "rounds": 2}
    floats, int8 = (build(quantize=kind, local_steps=3, **settings) for kind in ("none", "int8"))
    start = floats.server.game.read()[0]
    assert 0 < gap(play(int8).z - start, play(floats).z - start) < 0.3
    assert all(layer.has_ranges for layer in int8.task.model if isinstance(layer, Int8Layer))
    assert int8.server.ledger.bytes_up >= floats.server.ledger.bytes_up  # Only the exported file is smaller.


@pytest.mark.parametrize("has_ranges", [False, True], ids=["rounded weights", "in integers"])
def test_the_robust_tasks_attack_gets_through_the_rounding(has_ranges):
    """Rounding keeps order, so the network is monotone in each input, and a row's worst case is a corner of its box."""
    weight, radius = torch.tensor([1, -0.5, 0.25, -1, 0.75, 0.5]), 0.1
    x = torch.rand(400, 6, generator=torch.Generator().manual_seed(0)) - 0.5
    y = (x @ weight > 0).long()
    np.savez("rows.npz", x=x, y=y, x_test=x, y_test=y)

    def chain(input_shape, outputs):
        return nn.Sequential(nn.Linear(6, 1, bias=False), nn.Linear(1, outputs, bias=False))

    task = build(task="robust", threat="pgd", radius=radius, dataset="rows.npz", model=chain, quantize="int8").task
    first, second = network = task.model.eval()
    first.weight.data, second.weight.data = weight[None], torch.tensor([[-1.0], [1.0]])
    if has_ranges:  # They are so wide that nothing is clipped.
        for layer in network:
            observe(layer.input_ranges, torch.tensor(-3.0), torch.tensor(3.0))
    assert first.runs_in_integers == has_ranges

    corners = x - radius * (2 * y[:, None] - 1) * weight.sign()
    withstood = (network(corners).argmax(1) == y).double().mean().item()
    metrics = Evaluator(task).evaluate_all().metrics
    assert metrics["robust_accuracy"] == pytest.approx(withstood)
    assert 0 < withstood < metrics["accuracy"]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.ConvTranspose2d(1, 1, 1), "'0' is a ConvTranspose2d"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "ParametrizedLinear"),
        (lambda: nn.TransformerEncoderLayer(8, 1, 8), "MultiheadAttention"),
        (lambda: nn.Linear(8, 8).double(), "float64"),
        (lambda: nn.LSTM(8, 8), "LSTM"),
        (nn.PReLU, "finds no Linear"),
    ],
)
def test_what_has_no_int8_form_is_refused(layer, message):
    with pytest.raises(InputError, match=message):
        quantize(nn.Sequential(layer()), torch.zeros(2, 1, 8, 8))
