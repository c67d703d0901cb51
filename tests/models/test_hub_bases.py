"""timm's networks by name: their heads, and model files that leave a frozen base on the hub."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from tests.models.pretrained import put_on_hub
from tests.support import assert_same_run, build, play

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

NAME = "timm/test_resnet.r160_in1k"
QUICK = {"dataset": "pixels.npz", "task": "classify", "algorithm": "FedAvg", "partition": "iid", "clients": 2}
QUICK |= {"rounds": 2, "local_steps": 1, "eval_every": 1, "primal_lr": 0.1}
# Each is cut down to a few thousand weights.
DISTILLED = {
    "deit_tiny_distilled_patch16_224.fb_in1k": {"img_size": 32, "embed_dim": 6, "depth": 1},
    "levit_128s.fb_dist_in1k": {"img_size": 32, "embed_dim": (16, 32), "num_heads": (1, 1), "depth": (1, 1)},
    "repvit_m0_9.dist_300e_in1k": {"embed_dim": (8, 16), "depth": (1, 1)},
}


@pytest.fixture(autouse=True)
def pixels(own_folder_and_no_network):
    x = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)
    np.savez("pixels.npz", x=x, y=np.arange(20) % 2)


def publish(monkeypatch, name=NAME, seed=0, **arguments):
    import timm

    torch.manual_seed(seed)
    network = timm.create_model(name.removeprefix("timm/"), **arguments)
    return network, put_on_hub(monkeypatch, name, network.state_dict())


@pytest.mark.parametrize("name", DISTILLED)
def test_both_heads_of_a_distilled_network_start_anew_and_train(name, monkeypatch):
    theirs, _ = publish(monkeypatch, f"timm/{name}", **DISTILLED[name])
    model = train(Config(init=f"timm/{name}", model_args=DISTILLED[name], freeze="backbone", **QUICK)).model
    trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    assert set(trained) == {
        f"{head}.{key}" for head in theirs.pretrained_cfg["classifier"] for key in ("weight", "bias")
    }
    assert all(len(weight) == 2 and weight.any() for key, weight in trained.items() if key.endswith("weight"))
    rest = {key: weight for key, weight in theirs.named_parameters() if key not in trained}
    torch.testing.assert_close({key: model.get_parameter(key) for key in rest}, rest)


def test_a_frozen_backbone_stays_on_the_hub_and_the_run_serves_every_command(monkeypatch):
    publish(monkeypatch)
    settings = QUICK | {"init": NAME, "freeze": "backbone"}
    result = train(Config(**settings, out="run"))
    assert set(load_file("run/model.safetensors")) == {"fc.weight", "fc.bias"}
    assert max(file.stat().st_size for file in Path("run/checkpoint").iterdir()) < 20_000  # The base has 1.5 MB.
    torch.testing.assert_close(load("run").network.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    assert main(["evaluate", "run", "pixels.npz", "--resamples", "100"]) == 0

    for rounds in (1, 2):
        train(Config(**settings | {"rounds": rounds}, out="resumed"))
    assert_same_run("resumed", "run")
    further = train(Config(**QUICK | {"rounds": 0}, init="run", freeze="backbone", out="further"))
    torch.testing.assert_close(further.model.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    assert set(load_file("further/model.safetensors")) == {"fc.weight", "fc.bias"}


def test_another_base_or_none_is_named(monkeypatch):
    publish(monkeypatch)
    train(Config(**QUICK, init=NAME, freeze="backbone", out="run"))
    publish(monkeypatch, seed=1)
    with pytest.raises(InputError, match=f"trained on other weights of {NAME}"):
        load("run")
    shutil.rmtree("hub")
    with pytest.raises(InputError, match=f"fedminimax download {NAME}"):
        build(**QUICK, init="run")


@pytest.mark.parametrize(
    "settings", [{"init": NAME}, {"init": "copy.safetensors", "model": NAME, "freeze": "backbone"}]
)
def test_a_network_that_trains_or_starts_from_a_file_is_saved_whole(settings, monkeypatch):
    shutil.copy(publish(monkeypatch)[1], "copy.safetensors")
    result = train(Config(**QUICK, **settings, out="run"))
    shutil.rmtree("hub")
    Path("copy.safetensors").unlink()
    torch.testing.assert_close(load("run").network.state_dict(), result.model.state_dict(), rtol=0, atol=0)


def test_a_pretrained_networks_statistics_neither_change_nor_travel_and_its_scales_train(monkeypatch):
    theirs, _ = publish(monkeypatch)
    parts = build(**QUICK, init=NAME)
    play(parts)
    assert parts.server.buffers == {}
    assert torch.equal(parts.task.model.bn1.running_var, theirs.bn1.running_var)
    assert not torch.equal(parts.task.model.bn1.weight, theirs.bn1.weight)
    from_scratch = build(**QUICK, model=NAME)
    assert from_scratch.server.buffers
    assert not torch.equal(from_scratch.task.model.conv1[0].weight, theirs.conv1[0].weight)
