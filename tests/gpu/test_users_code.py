"""Users' own layers and transforms, where a GPU treats them otherwise than the processor does."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.compute import engine
from fedminimax.tasks import adversary
from tests.datasets import Jittered, rows
from tests.federation.test_mapped import MAPPED, SHAPE, Headed, pooled, recurrent
from tests.gpu.test_tasks import table
from tests.support import TO_ROUNDING, assert_same_run, build, gap, needs_gpus, play, write_clients

SHORT = {"rounds": 1, "local_steps": 2, "batch_size": 4, "primal_lr": 0.1, "charts": False}
WITH_DROPOUT = {
    "dropout": MAPPED["usual dropout"],
    "attention": MAPPED["transformer"],
    "recurrent": lambda: recurrent(nn.GRU, num_layers=2, dropout=0.5),
}


def sequences():
    return write_clients((6, 6, 6), shape=SHAPE)


@needs_gpus(1)
@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_clients_with_dropout_step_together_and_their_masks_do_not_depend_on_the_group(name, monkeypatch):
    settings = {**SHORT, "model": lambda shape, outputs: WITH_DROPOUT[name]().double(), "dataset": sequences()}
    together = build(**settings, device="cuda")
    assert together.engine.why_apart == ""
    start = together.server.game.read()[0]
    expected = play(together).z - start

    monkeypatch.setattr(engine.Engine, "group_size", lambda *_: 1)
    assert gap(play(build(**settings, device="cuda")).z - start, expected) < 1e-10


@needs_gpus(1)
@pytest.mark.parametrize("threat", ["pgd", "shared"])
def test_a_recurrent_network_is_attacked(threat, monkeypatch):
    monkeypatch.setattr(adversary, "ATTACK_STEPS", 2)
    settings = {**SHORT, "model": lambda shape, outputs: recurrent(nn.RNN), "dataset": sequences()}
    settings |= {"task": "robust", "threat": threat, "radius": 0.1, "rounds": 0}
    on_gpu, on_processor = (train(Config(**settings, device=device)).metrics[0] for device in ("cuda", "cpu"))
    assert on_gpu["robust_loss"] == pytest.approx(on_processor["robust_loss"], rel=1e-4)


class Recurrent(nn.Module):
    """Reads a row's inputs as a sequence."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.recurrent, self.head = nn.GRU(1, 4, batch_first=True), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.recurrent(x.unsqueeze(-1))[0][:, -1])


@needs_gpus(1)
def test_a_recurrent_network_gives_reasons():
    train(Config(**SHORT, dataset=table(), model=f"{__file__}:Recurrent", device="cpu", out="run"))
    effects = {}
    for device in ("cuda", "cpu"):
        assert main(["predict", "run", "table.csv", "--reasons", "1", "--device", device, "--out", "out.csv"]) == 0
        with Path("out.csv").open() as file:
            effects[device] = [abs(float(row["effect_1"])) for row in csv.DictReader(file)]
    np.testing.assert_allclose(effects["cuda"], effects["cpu"], atol=TO_ROUNDING)


@needs_gpus(1)
def test_a_layer_trains_through_a_recurrent_one_that_is_in_evaluation_mode():
    def network(shape, outputs):
        frozen = nn.LSTM(4, 4, batch_first=True).requires_grad_(False).eval()
        return Headed(lambda x, first, second: second(first(x))[0][:, -1], nn.Linear(4, 4), frozen)

    settings = {**SHORT, "model": network, "dataset": sequences(), "fuse": False}
    on_gpu, on_processor = (play(build(**settings, device=device)).z for device in ("cuda", "cpu"))
    assert gap(on_gpu, on_processor) < TO_ROUNDING


class JitteredOnTheGpu(Jittered):
    def __getitem__(self, row):
        return self.x[row].cuda() + self.noise * torch.randn(4, device="cuda"), int(self.y[row])


def drawn_on_the_gpu():
    x, y = rows(40)
    return x.cuda() + 0.1 * torch.randn(x.shape, device="cuda"), y


@needs_gpus(1)
@pytest.mark.parametrize("dataset", [JitteredOnTheGpu(), f"{__file__}:drawn_on_the_gpu"], ids=["transform", "function"])
def test_data_that_is_drawn_on_the_gpu_repeats_itself_and_leaves_its_generator_alone(dataset):
    for seed, out in enumerate(("first", "second")):
        torch.cuda.manual_seed_all(seed)
        before = torch.cuda.get_rng_state()
        train(Config(**SHORT, dataset=dataset, clients=2, partition="iid", device="cuda", out=out))
        assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_same_run("first", "second")


class RoundsAsTf32(nn.Conv1d):
    """As on a GPU that may use TF32, its rounding depends on the kernel that is chosen, and so on vmap."""

    def forward(self, x):
        may_round = torch.backends.cudnn.conv.fp32_precision == "tf32"
        is_mapped = torch._C._functorch.is_batchedtensor(x)
        # The error of a few layers, of which each keeps ten bits.
        return super().forward(x) * (1 + math.ldexp(8, -10) * (may_round and is_mapped))


def test_tf32_does_not_keep_clients_from_stepping_together():
    assert torch.backends.cudnn.conv.fp32_precision == "tf32", "PyTorch's default"
    parts = build(model=lambda shape, outputs: pooled(RoundsAsTf32(6, 5, 3, padding=1)), dataset=sequences())
    assert parts.engine.why_apart == ""
