"""A frozen base, and a weight that would never train, in a study whose every end is a process of its own."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fedminimax import load
from tests.sites.support import UNMASKED, invite, log

SITES = {"east": "net.py:arrays", "west": "net.py:Lazy"}
QUICK = ["--rounds", 1, "--local-steps", 1, "--primal-lr", 0.1, *UNMASKED]
BASED = """
from safetensors.torch import load_file
import torch
from torch import nn

def arrays():
    x = torch.randn(100, 4)
    return x, x[:, 0] > 0

class Lazy(torch.utils.data.Dataset):
    x, y = torch.linspace(-1, 1, 400).view(100, 4), torch.arange(100) > 40

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * torch.randn(4), self.y[row]

def build(input_shape, outputs):
    base = nn.Linear(4, 50).requires_grad_(False)
    base.load_state_dict(load_file("base/model.safetensors"))
    base.name_or_path = "base"  # As from_pretrained leaves it.
    return nn.Sequential(base, nn.Linear(50, 1))

def detached(input_shape, outputs):
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    network[0].register_forward_hook(lambda layer, inputs, result: result.detach())
    return network

class Strict(nn.Linear):
    made_up_inputs = torch.tensor([[1.0, 2, 3, 4], [4, 3, 2, 1]])

    def __init__(self, input_shape, outputs):
        super().__init__(4, 1)

    def forward(self, x):
        if (x == 0).any():
            raise ValueError("A value is missing.")
        return super().forward(x).sigmoid()
"""

pytestmark = pytest.mark.slow


def start(programs, model):
    Path("net.py").write_text(BASED)
    invite(*SITES)
    programs.serve("--model", model, *QUICK)
    for site, rows in SITES.items():
        programs.join(site, "--model", model, *UNMASKED, file=rows)


def test_every_end_saves_only_what_was_trained_and_loads_the_same_model(programs):
    Path("base").mkdir()
    save_file(base := torch.nn.Linear(4, 50).state_dict(), "base/model.safetensors")
    start(programs, "net.py:build")
    programs.finish()
    for folder in ("run", "runs/east"):
        assert set(load_file(f"{folder}/model.safetensors")) == {"1.weight", "1.bias"}
    network = load("runs/east").network
    torch.testing.assert_close(network.state_dict(), load("run").network.state_dict())
    torch.testing.assert_close(network[0].state_dict(), base)


def test_a_study_is_refused_for_a_weight_that_would_never_train(programs):
    start(programs, "net.py:detached")
    assert programs.status("serve") == 2
    assert "0.weight, 0.bias, which no gradient reaches" in log("serve")


def test_a_module_that_insists_on_inputs_of_some_form_trains_by_its_made_up_inputs(programs):
    start(programs, "net.py:Strict")
    programs.finish()
    weights, x = load_file("run/model.safetensors"), torch.ones(1, 4)
    torch.testing.assert_close(load("runs/east").network(x), x @ weights["weight"].T + weights["bias"])
