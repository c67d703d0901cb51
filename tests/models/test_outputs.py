"""Users' networks that end in probabilities, return several things, or have sparse gradients."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedminimax
from fedminimax import Config, InputError, train
from fedminimax.models.outputs import give_logits
from tests.inference.runs import trained
from tests.networks import plain_gan
from tests.support import CHECKOUT, TO_ROUNDING, build, gap, play, weights, write_clients

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

SIGMOID = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], 1)

    def forward(self, x):
        return super().forward(x).sigmoid()
"""


class Ending(nn.Linear):
    def __init__(self, input_shape, outputs, end=torch.clone, width=2):
        super().__init__(input_shape[0], width)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


def played(model, **settings):
    quick = {"dataset": write_clients(), "algorithm": "FedAvg", "rounds": 2, "local_steps": 2, "primal_lr": 0.1}
    return play(build(model=model, **quick | settings)).z


@pytest.mark.parametrize(
    ("task", "end", "width"),
    [
        *((task, torch.sigmoid, 1) for task in ("classify", "auc", "robust", "fair")),
        ("classify", lambda x: 1 / (1 + (-x[:, 0]).exp()), 1),
        ("classify", nn.functional.logsigmoid, 1),
        ("classify", torch.sigmoid, 2),
        ("auc", partial(torch.softmax, dim=1), 2),
        ("auc", partial(torch.log_softmax, dim=1), 2),
    ],
)
def test_a_network_of_probabilities_trains_as_that_of_its_logits(task, end, width):
    ends = [played(partial(Ending, end=each, width=width), task=task) for each in (end, torch.clone)]
    assert gap(*ends) < TO_ROUNDING


def test_a_last_layer_that_squashes_is_left_out_and_clients_still_step_together():
    parts = build(dataset=write_clients(), model=lambda *_: nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()))
    far = torch.full((1, 3), 1e3)
    assert parts.task.model(far).equal(parts.task.model[0](far))
    assert parts.engine.steps_together


@pytest.mark.parametrize("end", [torch.clone, torch.relu, torch.tanh, nn.functional.softplus, lambda x: -x.square()])
def test_logits_that_happen_to_look_like_probabilities_are_left_alone(end):
    network = Ending((3,), 2, end)
    nn.init.constant_(network.weight, 0.01), nn.init.constant_(network.bias, 0.47)
    assert not give_logits(network, (3,))
    assert network.weight.eq(0.01).all()


def test_a_softmax_over_several_labels_and_probabilities_for_an_own_task_are_refused():
    with pytest.raises(InputError, match="only one of several labels"):
        give_logits(Ending((3,), 2, partial(torch.softmax, dim=1)), (3,), several_labels=True)
    with pytest.raises(InputError, match="--model-output logits"):
        played(partial(Ending, end=torch.sigmoid), task=f"{CHECKOUT}/examples/task.py:HardestClasses")


def test_a_gan_may_not_squash_its_pixels_and_its_discriminator_gives_logits():
    def pair(input_shape, outputs, latent_size, part):
        made = plain_gan(input_shape, outputs, latent_size)
        made[part].append(nn.Sigmoid())
        return made

    judge = build(task="gan", model=partial(pair, part="discriminator")).task.model["discriminator"]
    assert judge(torch.ones(1, 64)).equal(judge[1](torch.ones(1, 64)))
    with pytest.raises(InputError, match="Tanh, not Sigmoid"):
        build(task="gan", model=partial(pair, part="generator"))


def test_predictions_are_the_log_odds_of_the_users_probabilities_until_the_code_computes_others():
    Path("net.py").write_text(SIGMOID)
    trained(dataset=write_clients(), model="net.py:Net", task="classify")
    saved, x = load_file("run/model.safetensors"), torch.from_numpy(np.load("clients.npz")["x"]).float()
    expected = (x @ saved["weight"][0] + saved["bias"]).tolist()
    Path("net.py").write_text(SIGMOID.replace("(x).sigmoid()", "(x.flatten(1)).sigmoid()"))
    assert fedminimax.load("run").predict("clients.npz")["score"].to_list() == pytest.approx(expected, abs=1e-4)
    Path("net.py").write_text(SIGMOID.replace("(x).sigmoid()", "(-x).sigmoid()"))
    with pytest.raises(InputError, match="now computes something else"):
        fedminimax.load("run")


def test_a_run_of_format_1_goes_on_taking_its_outputs_as_they_are():
    Path("net.py").write_text(SIGMOID)
    settings = {"dataset": write_clients(), "model": "net.py:Net", "task": "classify", "model_output": "logits"}
    trained(**settings, rounds=4, out="unbroken"), trained(**settings, rounds=2)
    file = Path("run/config.toml")
    file.write_text(file.read_text().replace("format = 2", "format = 1").replace("model_output", "# model_output"))
    assert fedminimax.load("run").predict("clients.npz")["score"].is_between(0, 1).all()
    train(Config(rounds=4, out="run"))
    assert gap(weights("run"), weights("unbroken")) == 0


@pytest.mark.parametrize("privacy", [{}, {"dp": "example", "epsilon": 8, "privacy_seed": 1}])
def test_sparse_embeddings_train_as_dense_ones(privacy):
    class Tokens(nn.Module):
        def __init__(self, input_shape, outputs, sparse):
            super().__init__()
            self.embedding = nn.Embedding(20, outputs, sparse=sparse)

        def forward(self, x):
            return self.embedding(x.abs().long()).mean(1)

    assert gap(*(played(partial(Tokens, sparse=sparse), **privacy) for sparse in (True, False))) < TO_ROUNDING


def test_outputs_that_were_taken_as_they_are_in_training_are_so_when_loaded():
    Path("net.py").write_text(SIGMOID)
    trained(dataset=write_clients(), model="net.py:Net", task="classify", model_output="logits")
    network = fedminimax.load("run").network
    torch.testing.assert_close(network(torch.ones(1, 3))[0], (network.weight.sum() + network.bias).sigmoid())
