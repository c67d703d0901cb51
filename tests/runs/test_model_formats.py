"""Model files of format 2, which leave a frozen base out. Those under model-2/ never change.

Their bases are synthetic, and are made again here from exact numbers.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedminimax import load
from tests.models.pretrained import put_on_hub

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

STORED = Path(__file__).with_name("model-2")
NAME = "timm/test_resnet.r160_in1k"


def filled(network):
    for weight in network.parameters():
        weight.detach().copy_((torch.arange(weight.numel()) % 7 - 3).view(weight.shape) / 16)
    return network


def own_model():
    return nn.Sequential(filled(nn.Linear(4, 16)).requires_grad_(False), nn.Linear(16, 2))


def publish(monkeypatch):
    import timm

    network = filled(timm.create_model(NAME.removeprefix("timm/")))
    put_on_hub(monkeypatch, NAME, network.state_dict())
    return network


def test_one_opens_on_the_base_that_it_names(monkeypatch):
    base, head = publish(monkeypatch).state_dict(), load_file(STORED / "named/model.safetensors")
    assert set(head) == {"fc.weight", "fc.bias"}
    torch.testing.assert_close(dict(load(STORED / "named").network.state_dict()), base | head, rtol=0, atol=0)


def test_one_opens_on_the_base_of_the_users_module():
    head, x = load_file(STORED / "own/model.safetensors"), torch.eye(4)
    assert set(head) == {"1.weight", "1.bias"}
    expected = nn.functional.linear(own_model()[0](x), head["1.weight"], head["1.bias"])
    torch.testing.assert_close(load(STORED / "own", model=own_model()).network(x), expected)
