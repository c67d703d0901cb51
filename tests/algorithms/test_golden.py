import json

import pytest
import torch
from safetensors.torch import load_file

from fedminimax.cli import main
from tests.support import SHARED, needs_shared

GOLDEN = SHARED / "golden"


@needs_shared
@pytest.mark.parametrize("name", ["CDMA_NC", "CDMA_ONE", "CDMA_ADA", "Extra_Step_Local_SGD", "CODA_Plus", "CODASCA"])
def test_reproduces_the_reference_trajectory(name):
    entry = json.loads((GOLDEN / "expected.json").read_text())[name]
    words = ["--dataset", f"{GOLDEN}/clients.npz", "--model", f"{GOLDEN}/model.py:tiny", "--algorithm", name]
    words += ["--task=auc", "--positive=1", "--clients-per-round=4", "--drop-ratio=0", "--batch-size=1000", "--out=run"]
    words += ["--recipe=published"]
    assert main(words + [f"--{flag}={value}" for flag, value in entry["flags"].items()]) == 0

    actual = {key: tensor.flatten() for key, tensor in load_file("run/model.safetensors").items()}
    expected = {key: torch.tensor(values) for key, values in entry["weights"].items()}
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
