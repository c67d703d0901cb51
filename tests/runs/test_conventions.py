"""A run that an earlier release began keeps the labels and the weights that its state was made for."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedminimax import Config, load, train
from fedminimax.config.starting import facts_of
from fedminimax.training import build
from tests.support import assert_same_run

QUICK = {"local_steps": 1, "clients": 2, "partition": "iid", "batch_size": 4, "charts": False, "eval_every": 1}
MIXED = """
from torch import nn

class Mixed(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.body, self.head = nn.Linear(2, 4).bfloat16(), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.body(x.to(self.body.weight.dtype)).to(self.head.weight.dtype))
"""
DISTILLED = {
    "model": "timm/deit_tiny_distilled_patch16_224",
    "model_args": {"img_size": 32, "embed_dim": 6, "depth": 1},
}


def label(run):
    return facts_of(Path(run, "model.safetensors"))["encoding"]["label"]


def has_the_polish_label(run):
    return "zły" in load(run).classes


def heads_precision(run):
    return load_file(f"{run}/model.safetensors")["head.weight"].dtype


def trains_the_second_head(run):
    train(Config.from_file(f"{run}/config.toml", rounds=0, out="start", overwrite=True))
    first, last = (load_file(f"{each}/model.safetensors") for each in ("start", run))
    return all(not first[key].equal(last[key]) for key in ("head.weight", "head_dist.weight"))


# The settings, what to look at, and what it is for an earlier run and for a new one.
CASES = {
    "time": ({"dataset": "rows.csv", "task": "regress", "time_column": "year"}, label, "year", "b"),
    "libsvm": ({"dataset": "rows.libsvm", "text_encoding": "cp1250"}, has_the_polish_label, False, True),
    "bf16": ({"dataset": "rows.npz", "model": "net.py:Mixed"}, heads_precision, torch.bfloat16, torch.float32),
    "heads": ({"dataset": "pixels.npz", "freeze": "backbone", **DISTILLED}, trains_the_second_head, False, True),
}


@pytest.fixture(autouse=True)
def synthetic_files(own_folder_and_no_network):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2)).round(3)
    y = (x.sum(axis=1) > 0).astype(int)
    Path("rows.csv").write_text("a,b,year\n" + "".join(f"{a},{b},{1900 + row}\n" for row, (a, b) in enumerate(x)))
    lines = (f"{('zły', 'dobry')[side]} 1:{a} 2:{b}\n" for (a, b), side in zip(x, y, strict=True))
    Path("rows.libsvm").write_text("".join(lines), encoding="cp1250")
    np.savez("rows.npz", x=x, y=y)
    np.savez("pixels.npz", x=rng.integers(256, size=(24, 3, 32, 32), dtype=np.uint8), y=np.arange(24) % 2)
    Path("net.py").write_text(MIXED)


@pytest.mark.parametrize(("settings", "seen_in", "earlier", "new"), CASES.values(), ids=CASES)
def test_a_stored_run_goes_on_as_it_began(settings, seen_in, earlier, new, monkeypatch):
    stored = build.Components.stored_settings
    with monkeypatch.context() as patch:
        patch.setattr(
            build.Components,
            "stored_settings",
            lambda self: {name: value for name, value in stored(self).items() if name != "conventions"},
        )
        train(Config(**QUICK, **settings, conventions=1, rounds=1, out="stored"))
    for rounds in (2, 3):
        train(Config(**QUICK, **settings, rounds=rounds, out="stored"))
    train(Config(**QUICK, **settings, conventions=1, rounds=3, out="unbroken"))
    train(Config(**QUICK, **settings, rounds=3, out="new"))

    assert_same_run("stored", "unbroken")
    assert (seen_in("stored"), seen_in("new")) == (earlier, new)
