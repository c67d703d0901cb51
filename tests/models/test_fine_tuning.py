import importlib.util
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.models import hub
from fedminimax.models.batch_norm import set_batch_norm
from fedminimax.models.building import batch_norms
from tests.inference.runs import write_customers, write_pixels
from tests.scans import LISTED, QUICK, write_scans
from tests.support import assert_same_run, build

RESNET = "timm/resnet18.a1_in1k"
# It settles its cache folder on import, before each test gets one of its own. So the weights are fetched once.
importlib.import_module("huggingface_hub.constants")


class Small(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.head = nn.Linear(8, outputs)  # Declared first, used last.
        self.body = nn.Sequential(nn.Conv2d(input_shape[0], 8, 3), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


SMALL = f"{__file__}:Small"
SCANS = {name: value for name, value in LISTED.items() if name != "model"} | {"client_column": "site"}


@pytest.fixture
def source():
    """A run on colour images of three classes, and grey scans to go on with."""
    write_pixels()
    write_scans(60)
    train(Config(dataset="pixels.npz", task="classify", model=SMALL, clients=2, out="source", **QUICK))
    return load("source").network


def test_a_run_lends_its_network_with_a_new_head_and_grey_as_rgb(source):
    task = build(**SCANS, init="source").task
    assert "a new head head of shape (2, 8), since its shape was (3, 8)" in task.network_builder.tuning.notes
    assert not task.model.head.weight.any()
    grey = task.dataset.test.inputs(slice(None))
    torch.testing.assert_close(task.model.eval().body(grey), source.body(grey.expand(-1, 3, -1, -1)))
    same = build(dataset="pixels.npz", task="classify", init="source/model.safetensors").task
    assert torch.equal(same.model.head.weight, source.head.weight)


def test_a_run_lends_its_black_and_white():
    write_scans(40)
    train(Config(**LISTED, pixel_range="0,255", out="source"))
    assert tuple(Config(**SCANS, init="source").pixel_range) == (0, 255)


def test_a_frozen_backbone_is_neither_changed_nor_sent_and_the_run_resumes(source):
    settings = SCANS | {"init": "source", "freeze": "backbone", "label": "mass,fluid level", "loss": "auc_margin"}
    result = train(Config(**settings, out="run"))
    head = 8 * 2 + 2 + 3 * 2  # With a, b and α for each label.
    assert result.metrics[-1]["bytes_up"] == result.metrics[-1]["bytes_down"] == 2 * 3 * 2 * head * 4
    saved = load_file("run/model.safetensors")
    for key, value in source.body[1].state_dict().items():
        assert torch.equal(saved[f"body.1.{key}"], value)
    assert torch.equal(load("run").network.head.weight, saved["head.weight"])
    assert "other labels" in build(**SCANS, init="run").task.network_builder.tuning.notes[1]

    train(Config(**settings | {"rounds": 1, "eval_every": 2}, out="resumed"))
    train(Config(out="resumed", rounds=2))
    assert_same_run("resumed", "run")
    train(Config(out="source", rounds=3))
    with pytest.raises(InputError, match="model"):
        train(Config(out="resumed", rounds=3))


@pytest.mark.parametrize("kind", ["frozen", "group"])
def test_batch_norm_frozen_or_replaced_has_no_statistics_to_send(kind, source):
    result = train(Config(**SCANS, init="source", batch_norm=kind, batch_size=1, primal_lr=0.1, out="run"))
    norm = load("run/model.safetensors").network.body[1]
    assert not list(result.model.buffers())
    assert not torch.equal(norm.weight, source.body[1].weight)
    assert type(norm) is nn.GroupNorm if kind == "group" else torch.equal(norm.running_var, source.body[1].running_var)
    assert build(**SCANS, init="run").config.batch_norm == kind


def test_gans_take_these_settings_too():
    write_pixels(side=16)
    gan = {"task": "gan", "dataset": "pixels.npz", "model": "dcgan", "width": 4, "latent_size": 4}
    assert build(**gan).engine.game.batch_norms
    assert not build(**gan, batch_norm="frozen").engine.game.batch_norms
    first = build(**gan, batch_norm="group", seed=1).task.model
    assert not batch_norms(first)
    save_file(first.state_dict(), "gan.safetensors")
    second = build(**gan, batch_norm="group", init="gan.safetensors").task.model
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    with pytest.raises(InputError, match="leaves the generator nothing to train"):
        build(**gan, freeze="generator")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": "source", "model": "linear"}, "does not fit --model linear: the model has no body"),
        ({"init": "source", "out": "source"}, "must stay as it is"),
        ({"init": "source/typo"}, "source/typo does not exist"),
        ({"init": "source/config.toml"}, "nothing is ever unpickled"),
        ({"init": "images"}, "has no model.safetensors"),
        ({"init": "resnet18"}, "as in timm/resnet18"),
        ({"init": "cut.safetensors", "model": SMALL}, "is damaged"),
        ({"init": RESNET, "model": "resnet18"}, "brings its own network"),
        ({"init": "source", "freeze": "bodi"}, "Did you mean body"),
        ({"init": "source", "freeze": "body,head"}, "leaves nothing to train"),
    ],
)
def test_mistakes_are_named(settings, message, source):
    Path("cut.safetensors").write_bytes(Path("source/model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match=message):
        build(**SCANS | settings)


def test_a_tables_model_is_refused_for_other_columns():
    train(Config(dataset=write_customers("a.csv", 100, 0), out="source", **QUICK))
    build(dataset=write_customers("b.csv", 100, 1), init="source")
    Path("c.csv").write_text(Path("b.csv").read_text().replace("age,", "weight,"))
    with pytest.raises(InputError, match="trained on the column 'age'"):
        build(dataset="c.csv", init="source")


@pytest.mark.slow
def test_a_hub_model_sees_images_as_timms_own_pipeline_gives_them():
    import timm

    try:
        hub.fetch(RESNET)
    except InputError:
        pytest.skip(f"needs {RESNET} from the Hugging Face hub")
    write_scans(24, side=16)
    parts = build(**SCANS, init=RESNET, freeze="backbone")
    assert parts.engine.game.size == 512 * 2 + 2 + 3
    assert parts.server.buffers == {}
    nn.init.normal_(parts.task.model.fc.weight, std=0.1)
    theirs = timm.create_model("resnet18.a1_in1k", checkpoint_path=hub.fetch(RESNET)).eval()
    theirs.fc, test = parts.task.model.fc, parts.task.dataset.test
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = theirs((test.values / 255 - mean) / deviation)
    torch.testing.assert_close(parts.task.model.eval()(test.inputs(slice(None))), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match=r"Did you mean resnet18\.a1_in1k"):
        build(**SCANS, model="timm/resnet18.a1_in1")


def test_weights_in_an_older_layout_are_converted_as_timm_converts_them():
    import timm

    name, small = "swin_tiny_patch4_window7_224", {"img_size": 16, "embed_dim": 6, "window_size": 2}
    small |= {"depths": (1, 1), "num_heads": (1, 2)}
    theirs = timm.create_model(name, num_classes=2, **small)
    # Swin's first layout halved the resolution at the end of a stage, had a bare head, and stored its indices.
    older = {
        key.replace("layers.1.downsample", "layers.0.downsample").replace("head.fc.", "head."): value
        for key, value in theirs.state_dict().items()
    }
    save_file(older | {"layers.0.blocks.0.attn.relative_position_index": torch.zeros(4, 4)}, "swin.safetensors")
    write_scans(24, side=16)
    settings = SCANS | {"model": f"timm/{name}", "init": "swin.safetensors"}
    torch.testing.assert_close(build(**settings, model_args=small).task.model.state_dict(), theirs.state_dict())
    with pytest.raises(InputError, match="does not fit"):
        build(**settings, model_args=small | {"depths": (1,), "num_heads": (1,)})


def test_group_norm_keeps_the_activation_that_timm_joins_to_batch_norm():
    from timm.layers import BatchNormAct2d

    network, x = nn.Sequential(BatchNormAct2d(8)), torch.randn(2, 8, 3, 3)
    set_batch_norm(network, "group")
    torch.testing.assert_close(network(x), nn.functional.group_norm(x, 2).relu())


def test_without_timm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[timm\]"'):
        hub.fetch(RESNET)
