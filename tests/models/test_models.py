import sys
from pathlib import Path

import pytest
from torch import nn

from fedminimax import InputError
from fedminimax.models import classifiers
from tests.support import build


@pytest.mark.parametrize(
    ("factory", "shape", "parameters"),
    [
        (classifiers.linear, (68,), 69 * 10),
        (classifiers.mlp, (1, 28, 28), 785 * 200 + 201 * 200 + 201 * 10),
        (classifiers.lenet, (1, 28, 28), 26 * 6 + 151 * 16 + 257 * 120 + 121 * 84 + 85 * 10),
        (classifiers.cifar_net, (3, 32, 32), 28 * 32 + 289 * 64 + 577 * 64 + 1025 * 64 + 65 * 10),
    ],
)
def test_the_papers_layer_sizes(factory, shape, parameters):
    assert sum(parameter.numel() for parameter in factory(shape, 10).parameters()) == parameters


def test_lenets_last_relu_is_optional():
    assert isinstance(classifiers.lenet((1, 16, 16), 2)[-1], nn.Linear)
    assert isinstance(classifiers.lenet((1, 16, 16), 2, last_relu=True)[-1], nn.ReLU)


@pytest.mark.parametrize("reference", ["my models/net.py:build", "own_package.net:build"])
def test_a_users_file_gets_the_shape_outputs_and_arguments(reference, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    for folder, neighbour in (("my models", "own_widths"), ("own_package", "own_package.own_widths")):
        Path(folder).mkdir()
        Path(folder, "own_widths.py").write_text("FACTOR = 2")
        Path(folder, "net.py").write_text(
            f"from torch import nn\nfrom {neighbour} import FACTOR\n"
            "def build(shape, outputs, width):\n"
            "    return nn.Sequential(nn.Conv2d(1, FACTOR * width, shape[1:]), nn.Flatten(), nn.LazyLinear(outputs))"
        )
    network = build(task="classify", model=reference, model_args="width=3").task.model
    assert (network[0].weight.shape, network[2].out_features) == ((6, 1, 8, 8), 10)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda shape, outputs: None, "returned NoneType"),
        (lambda: nn.Linear(1, 1), "is called with"),
        (lambda shape, outputs: 1 / 0, "ZeroDivisionError"),
        (lambda shape, outputs: nn.Linear(3, outputs), r"fails on samples of shape \(1, 8, 8\)"),
        (lambda shape, outputs: nn.Linear(8, outputs), r"gives \(2, 1, 8, 10\)"),
        (lambda shape, outputs: classifiers.linear(shape, 3), r"shape \(2, 10\)"),
        (lambda shape, outputs: nn.Flatten(), "no parameter to train"),
        (nn.Linear(1, 1), "fails on samples"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        build(task="classify", model=model)
