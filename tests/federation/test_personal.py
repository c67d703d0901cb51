"""Layers that stay with each client. The clients are synthetic, and disagree on what their labels mean."""

import copy
import csv
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.compute.personal import OWN
from tests.datasets import rows
from tests.support import CHECKOUT, DISTINCT_ALGORITHMS, build, gap, play

CLIENTS = {name: rows(100, seed) for seed, name in enumerate(("east", "north", "south", "west"))}
CLIENTS |= {name: (CLIENTS[name][0], 1 - CLIENTS[name][1]) for name in ("south", "west")}
COMMON = {"dataset": CLIENTS, "task": "classify", "model_args": {"hidden": 8}, "clients_per_round": 4}


def test_it_is_fedper_as_a_plain_loop_has_it():
    parts = build(**COMMON, algorithm="FedAvg", personal="head", primal_lr=0.1, local_steps=3, batch_size=500, rounds=3)
    data, models = parts.task.dataset.train, [copy.deepcopy(parts.task.model) for _ in CLIENTS]
    for _ in range(3):
        for client, model in enumerate(models):
            own, optimiser = torch.tensor(parts.partition[client]), torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(data.inputs(own)), data.labels[own]).backward()
                optimiser.step()
        shares = torch.tensor(parts.partition.sizes / parts.partition.sizes.sum()).float()
        for same in list(zip(*(model.parameters() for model in models), strict=True))[:2]:
            mean = torch.tensordot(shares, torch.stack(same), 1).detach()
            for weight in same:
                weight.data.copy_(mean)
    expected = torch.stack([nn.utils.parameters_to_vector(model.parameters()) for model in models]).detach()
    assert gap(play(parts).z[:40], expected[0, :40]) < 1e-5
    assert gap(parts.worker.state_of([0, 1, 2, 3])[OWN][:, 1:], expected[:, 40:]) < 1e-5
    assert parts.server.ledger.bytes_up == 3 * 4 * 40 * 4


@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_under_every_algorithm_personal_heads_learn_what_no_shared_model_can(algorithm):
    last = train(Config(**COMMON, algorithm=algorithm, personal="head", rounds=20, local_steps=5)).metrics[-1]
    # Half the clients have their labels reversed, so a shared model is right on each of the 80 test rows by chance.
    beyond_chance = 0.5 + 4 * 0.5 / 80**0.5
    assert last["personal_accuracy"] > beyond_chance > last["accuracy"]


def table(folder):
    with Path(folder, "personal.csv").open() as file:
        return {row.pop("client"): {name: float(x) for name, x in row.items()} for row in csv.DictReader(file)}


@pytest.mark.parametrize("how", [{"personal": "head"}, {"fine_tune_steps": 150}], ids=["heads", "fine-tuning"])
def test_each_clients_model_is_saved_and_gives_its_figure(how):
    settings = {**COMMON, "algorithm": "FedAvg", "primal_lr": 0.1, "rounds": 15, **how}
    train(Config(**settings, out="run"))
    test = build(**settings).task.dataset.test
    for name, figures in table("run").items():
        own = test.select((test.owners == name).nonzero()[0])
        for client, column in ((name, "personal_accuracy"), (None, "shared_accuracy")):
            right = load("run", client=client).network(own.inputs(slice(None))).argmax(1) == own.labels
            assert right.double().mean().item() == pytest.approx(figures[column])
        assert figures["personal_accuracy"] > 0.8
    assert main(["export", "run", "--client", "west", "--out", "west.onnx"]) == 0
    with pytest.raises(InputError, match="Did you mean west"):
        load("run", client="vest")


def test_a_personal_batch_norm_keeps_its_statistics_at_home():
    shifted = {name: (x + 10 * number, y) for number, (name, (x, y)) in enumerate(CLIENTS.items())}
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    result = train(Config(dataset=shifted, model=model, personal="0", algorithm="FedAvg", rounds=6, out="run"))
    means = [load("run", model=model, client=name).network[0].running_mean.mean().item() for name in shifted]
    assert means == pytest.approx([0, 10, 20, 30], abs=0.5)
    # The linear layer, a, b and α, and the count of batches.
    assert result.metrics[-1]["bytes_up"] == 6 * 4 * (13 * 4 + 8)


def test_without_own_test_rows_a_client_is_judged_in_its_own_classes():
    train(Config(task="classify", partition="shards", clients=10, personal="head", rounds=15, out="run"))
    figures = table("run").values()
    assert sum(own["rows"] for own in figures) == 359
    assert sum(own["personal_accuracy"] for own in figures) / 10 > 0.9


def test_a_clients_model_of_several_labels_lacks_the_shared_models_calibration():
    x = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    table = pl.DataFrame(x, schema=["a", "b", "c", "d"])
    marks = (x[:, :2] + x[:, 2:] > 0).astype(int)
    table.with_columns(cough=marks[:, 0], fever=marks[:, 1]).write_csv("marks.csv")
    settings = COMMON | {"dataset": "marks.csv", "label": "cough,fever", "clients": 4, "rounds": 2}
    train(Config(**settings, personal="head", out="run"))
    assert {"probability_cough", "prediction_fever"} <= {*load("run").predict(table).columns}
    assert load("run", client=1).predict(table).columns == [*table.columns, "score_cough", "score_fever"]


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "left out, as an earlier release did"])
def test_a_run_without_fine_tuning_goes_on_without(is_stored):
    train(Config(**COMMON, personal="head", fine_tune_steps=0, rounds=1, out="run"))
    file = Path("run/config.toml")
    assert "fine_tune_steps = 0\n" in file.read_text()
    if not is_stored:
        file.write_text(file.read_text().replace("fine_tune_steps = 0\n", ""))
    assert train(Config(dataset=CLIENTS, rounds=2, out="run")).config.fine_tune_steps == 0


def test_the_first_format_of_the_clients_models_still_opens():
    """Its clients disagree as those above do."""
    x = torch.tensor([[2.0, 2, 0, 0], [-2, -2, 0, 0]])
    for client, expected in {"east": ["1", "0"], "west": ["0", "1"]}.items():
        scores = load(CHECKOUT / "tests/runs/personal-1", client=client).predict(x)["score"]
        assert [str(int(score > 0)) for score in scores] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"personal": "heat"}, "Did you mean head"),
        ({"personal": "*"}, "nothing to share"),
        ({"personal": "discriminator", "task": "gan"}, "not judged on held-out rows"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(Config(rounds=1, **settings))
