"""What the guides to data and images promise of networks. All rows are synthetic."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import get_model

from fedminimax import Config, InputError
from fedminimax.config.catalog import MODELS
from tests.datasets import rows
from tests.support import build, play

X, Y = rows(40)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_torchvisions_networks_are_unchanged_above_a_side_of_64_and_halve_twice_less_up_to_it(name):
    def smallest_side(network, side):
        sides = []
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda layer, inputs, result: sides.append(result.shape[-1]))
        network(torch.zeros(1, 3, side, side))
        return min(sides)

    theirs, x = get_model(name, num_classes=2), torch.randn(2, 3, 65, 65)
    ours = MODELS.load(name)((3, 65, 65), 2)
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad(), torch.random.fork_rng():
        outputs = [(torch.manual_seed(0), network(x))[1] for network in (ours, theirs)]
        assert torch.equal(*outputs)
        assert smallest_side(MODELS.load(name)((3, 64, 64), 2), 64) == 4 * smallest_side(theirs, 64)


@pytest.mark.parametrize(("width", "together"), [(1_140_000, True), (1_200_000, False)], ids=["7.98M", "8.4M"])
def test_clients_take_turns_from_about_8_million_parameters(width, together):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))
    assert build(dataset=(X, Y), model=model, clients=2).engine.steps_together == together


@pytest.mark.parametrize("algorithm", ["FedAdam", "SCAFFOLD", "CODASCA"])
def test_buffers_are_averaged_without_the_servers_momentum_or_variates(algorithm):
    """The layer sees the rows themselves, all at each step, so its mean closes a tenth of the gap with each."""
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    clients = {"train": [(X[:20], Y[:20]), (X[20:] + 1, Y[20:])], "test": (X, Y)}
    parts = build(
        dataset=clients, model=model, algorithm=algorithm, rounds=3, local_steps=2, batch_size=20, primal_lr=0.1
    )
    play(parts)
    torch.testing.assert_close(parts.task.model[0].running_mean, (1 - 0.9**6) * (X.mean(0) + 0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.weight": torch.zeros(3, 5)}, "the shapes differ in 0.weight"),
        ({"0.bias": None}, "it lacks 0.bias"),
        ({"more": torch.zeros(1)}, "the model has no more"),
        ({"0.bias": torch.full((3,), torch.nan)}, "not finite in 0.bias"),
    ],
)
def test_init_refuses_any_difference_but_the_last_layers(change, message):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    save_file({key: x for key, x in (model.state_dict() | change).items() if x is not None}, "start.safetensors")
    with pytest.raises(InputError, match=message):
        build(dataset=(X, Y), model=model, init="start.safetensors")


def test_scores_start_at_a_half_for_trained_and_timms_networks_under_the_sigmoid():
    save_file({}, "start.safetensors")
    ways = ({}, {"init": "start.safetensors"}, {"model": "timm/resnet18.a1_in1k"})
    assert [Config(score="sigmoid", **way).score_start for way in ways] == [0, 0.5, 0.5]
