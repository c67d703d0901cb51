"""The sum of clipped fields, against one plain backward pass for each example."""

import numpy as np
import pytest
import torch
from torch import nn

from fedminimax.compute.examples import ExampleClipper
from fedminimax.tasks import Batch
from tests.support import build, gap, write_clients

BOUND = 0.5


class Twice(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.again, self.last = nn.Linear(16, 16), nn.Linear(16, outputs)

    def forward(self, x):
        return self.last(self.again(self.again(x.flatten(1)).tanh()))


# Each with the number of dense layers whose weights the examples can share.
NETWORKS = {
    "convolution": (lambda n: [nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 5), nn.ReLU(True), nn.Linear(5, n)], 2),
    "norm and dropout": (lambda n: [nn.Flatten(), nn.Linear(16, 5), nn.LayerNorm(5), nn.Dropout(), nn.Linear(5, n)], 2),
    "no bias": (lambda n: [nn.Flatten(), nn.Linear(16, 5, bias=False), nn.Linear(5, n)], 1),
    "a sequence": (lambda n: [nn.Linear(4, 3), nn.Flatten(), nn.Linear(12, n)], 1),
    "used twice": (lambda n: [Twice(n)], 1),
    "mapped": (lambda n: [nn.Flatten(), nn.PReLU(), nn.Linear(16, n)], 0),
}


def check(layers, **settings):
    def model(input_shape, outputs):
        return nn.Sequential(*layers(outputs)).double()

    settings |= {"model": model, "dataset": write_clients(shape=(1, 4, 4))}
    parts, plain = build(**settings), build(**settings, fuse=False).engine
    data, owners = parts.task.dataset.train, np.array([0, 0, 0, 0, 2, 3, 3])
    rows, generator = torch.arange(len(owners))[:, None], torch.Generator().manual_seed(0)
    z = plain.game.read()[0] + 0.1 * torch.rand(4, plain.game.size, dtype=torch.float64, generator=generator)
    scales = torch.logspace(-2, 1, len(owners)).view(-1, 1, 1, 1, 1)
    batch = Batch(data.inputs(rows).double() * scales, data.labels[rows], owners.tolist(), 0, (0, "", 0), [*range(7)])
    expected = torch.zeros_like(z)
    for example, owner in enumerate(owners):
        (field,) = plain.measure(z[owner, None], batch.of_client(example), {}).field
        expected[owner] += field * min(1, BOUND / field.norm())
    clipper = ExampleClipper(parts.engine, BOUND)
    assert gap(clipper.clipped_sum(z, owners, batch, {}), expected) < 1e-12
    return len(clipper.dense)


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network(name):
    layers, dense = NETWORKS[name]
    assert check(layers, task="classify") == dense


@pytest.mark.parametrize(
    ("settings", "dense"),
    [({"task": "auc"}, 2), ({"task": "robust"}, 2), ({"task": "robust", "threat": "pgd"}, 0)],
    ids=["auc", "shared", "pgd"],
)
def test_any_task(settings, dense):
    assert check(NETWORKS["convolution"][0], **settings) == dense
