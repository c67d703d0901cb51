import random
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from fedminimax import Config, DivergedError, InputError, train
from fedminimax.cli import main
from fedminimax.models.classifiers import linear, mlp
from fedminimax.training.build import read_data
from tests.networks import Awkward, normalised
from tests.support import NETWORKS, metrics, status, weights, write_clients


@pytest.mark.charts
def test_what_a_run_leaves_and_says(capsys):
    result = train(Config(algorithm="CODASCA", rounds=5, eval_every=2, stage_steps=24, primal_lr=0.09, dual_lr=0.9))
    folder, rows = result.folder, metrics(result.folder)

    assert folder.parent == Path("runs").absolute()
    assert rows == result.metrics
    assert " ".join(rows[0]) == "round seconds bytes_up bytes_down gradients train_loss auc test_loss"
    assert [row["round"] for row in rows] == [0, 2, 4, 5]
    assert [row["gradients"] for row in rows] == [8 * 12 * 10 * round for round in (0, 2, 4, 5)]
    assert rows[0]["seconds"] == rows[0]["bytes_up"] == 0
    assert np.isfinite([list(row.values()) for row in rows]).all()
    assert {"format": 1, "state": "finished", "round": 5}.items() <= status(folder).items()
    assert status(folder)["seconds"]["training"] == rows[-1]["seconds"]

    network, test = mlp((1, 8, 8), 2, hidden=64), read_data(result.config).test
    network.load_state_dict(load_file(folder / "model.safetensors"))
    scores = network(test.values).softmax(1)[:, 1].detach()
    assert rows[-1]["auc"] == pytest.approx(roc_auc_score(test.labels == 8, scores), abs=1e-4)

    events = EventAccumulator(str(folder)).Reload()
    curves = {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    for tag, column in (("test/auc", "auc"), ("train/loss", "train_loss"), ("test/loss", "test_loss")):
        assert curves[tag] == pytest.approx({row["round"]: row[column] for row in rows})
    assert curves["cost/bytes_up"][5] == rows[-1]["bytes_up"]
    assert curves["rates/dual_lr"] == pytest.approx({0: 0.9, 2: 0.9, 4: 0.3, 5: 0.1})
    assert min(curves["train/client_drift"][5], curves["train/field_norm"][5]) > 0
    assert set(events.Tags()["images"]) == {"partition", "roc"}
    assert b'algorithm = "CODASCA"' in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]

    output = capsys.readouterr()
    assert output.err.startswith("warning: the model of round 5 falls short")
    assert "\r" not in output.out
    assert output.out.endswith(f"Run folder: {folder}\nTo see it: tensorboard --logdir {folder}\n")


@pytest.mark.parametrize(
    "words",
    [
        "--algorithm CDMA_ADA --step-exp 0.2 --seed 3 --partition dirichlet --decay-at 1 --model-args hidden=5",
        f"--task classify --dataset clients.npz --model {NETWORKS}:normalised",
        "--task saddle --clients 3",
    ],
)
def test_the_stored_config_repeats_the_run_from_another_folder(words, capsys, monkeypatch):
    write_clients()
    assert main([*words.split(), "--rounds", "3", "--out", "first"]) == 0
    assert tomllib.loads(Path("first/config.toml").read_text())["format"] == 2
    monkeypatch.chdir("first")
    assert main(["--config", "config.toml", "--out", "again"]) == 0
    assert torch.equal(weights("again"), weights("."))
    assert Path("again/config.toml").read_text() == Path("config.toml").read_text()
    assert "ignored" not in capsys.readouterr().err


def test_each_launch_gets_its_own_folder(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "same-second")
    assert train(Config(rounds=0)).folder != train(Config(rounds=0)).folder


def test_a_run_is_replaced_only_on_request_and_other_files_stay():
    train(Config(rounds=2, out="run"))
    Path("run/notes.txt").write_text("mine")
    for name in ("mine.safetensors", "checkpoint/mine.json", "events.out.tfevents.1.mine"):
        Path("run", name).write_text("mine")
    with pytest.raises(InputError, match=r"past --rounds 1.*--overwrite"):
        train(Config(rounds=1, out="run"))
    assert status("run")["state"] == "finished"
    train(Config(rounds=1, out="run", overwrite=True))
    assert [row["round"] for row in metrics("run")] == [0, 1]
    assert len(list(Path("run").glob("events.*.fedminimax"))) == len(list(Path("run").glob("checkpoint/round-*"))) == 1
    assert sum(path.read_bytes() == b"mine" for path in Path("run").rglob("*.*")) == 4


def test_a_users_own_config_is_never_overwritten():
    Path("config.toml").write_text("rounds = 1")
    with pytest.raises(InputError, match=r"config\.toml would be replaced"):
        train(Config.from_file("config.toml", out=".", overwrite=True))
    assert Path("config.toml").read_text() == "rounds = 1"


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({"primal_lr": 100}, "give --primal-lr auto\\.$"),
        ({"primal_lr": 100, "score": "sigmoid"}, "give --primal-lr auto --score logit"),
        ({"primal_lr": 0.1, "dual_lr": 1e9, "score": "sigmoid"}, "give --primal-lr auto --dual-lr auto --score logit"),
        ({"task": "classify", "primal_lr": 1e20, "server_lr": 2}, "give --primal-lr auto --server-lr 1"),
        ({"task": "saddle", "primal_lr": 1.5}, "lower --primal-lr"),
        ({"task": "saddle", "dual_lr": 1.5}, "lower --dual-lr"),
        ({"task": "saddle", "server_lr": 100}, "lower --server-lr"),
    ],
)
def test_divergence_names_the_rate_to_lower(settings, rate):
    with pytest.raises(DivergedError, match=rate):
        train(Config(**settings, out="run"))
    assert status("run")["state"] == "diverged"
    assert not Path("run/model.safetensors").exists()


def biased(input_shape, outputs, dead):
    network = linear(input_shape, 1)
    nn.init.constant_(network[1].bias, -40)
    return network.append(nn.ReLU()) if dead else network


@pytest.mark.parametrize(("dead", "symptom"), [(True, "the same output"), (False, "stuck at 0 or 1")])
def test_collapsed_scores_warn_once(dead, symptom, capsys):
    settings = {"model": biased, "model_args": {"dead": dead}, "primal_lr": 0.1, "score": "sigmoid"}
    with pytest.raises(DivergedError, match=symptom):
        train(Config(**settings, rounds=3, eval_every=1, out="run"))
    assert capsys.readouterr().err.count(symptom) == 1
    assert "give --primal-lr auto" in status("run")["warnings"][0]


@pytest.mark.parametrize(
    ("given", "last_words"),
    [
        ({"algorithm": "FedGAN"}, "give --optimiser sgd."),
        ({"algorithm": "FedGAN", "partition": "iid"}, "--dual-lr auto."),
        ({"byzantine": 1, "attack": "sign_flip"}, "give --aggregator median."),
        ({"dp": "client", "epsilon": 1000}, "raise --epsilon, or lower --rounds."),
    ],
)
def test_a_collapse_names_what_else_may_have_caused_it(given, last_words):
    with pytest.raises(DivergedError, match=f"{last_words}$"):
        train(Config(model=biased, model_args={"dead": True}, primal_lr=0.01, rounds=1, **given))


def test_a_resumed_run_remembers_when_it_collapsed():
    config = Config(model=biased, model_args={"dead": True}, rounds=2, eval_every=1, out="run")
    for rounds in (2, 3):
        with pytest.raises(DivergedError, match=f"collapsed by round {rounds}"):
            train(config.replace(rounds=rounds))
    assert [warning.partition(":")[0] for warning in status("run")["warnings"]] == ["training has collapsed by round 1"]


def test_a_classifier_that_is_certain_of_one_class_has_collapsed():
    with pytest.raises(DivergedError, match="certain of one class"):
        train(Config(task="classify", model=biased, model_args={"dead": False}, positive=3, primal_lr=1e-6, rounds=1))


def test_a_disk_too_small_for_the_client_store_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**9))
    settings = {"algorithm": "CODASCA", "model_args": {"hidden": 10_000}, "clients": 1000, "out": "run"}
    # 1,000 clients × (67 × 10,000 + 5) parameters × 4 bytes.
    with pytest.raises(InputError, match=r"needs 2\.7 GB.*has 1\.0 GB free"):
        train(Config(**settings, client_memory=1024))
    assert not Path("run").exists()


def test_a_crash_is_recorded():
    def brittle(input_shape, outputs):
        network = linear(input_shape, outputs)
        network.register_forward_pre_hook(lambda module, inputs: 1 / 0 if len(inputs[0]) > 100 else None)
        return network

    with pytest.raises(ZeroDivisionError):
        train(Config(model=brittle, out="run"))
    assert (status("run")["state"], status("run")["error"]) == ("failed", "ZeroDivisionError: division by zero")


def test_tied_weights_are_saved_under_all_their_keys():
    result = train(Config(model=Awkward, rounds=1, device="cpu"))
    torch.testing.assert_close(load_file(result.folder / "model.safetensors"), dict(result.model.state_dict()))


def test_evaluating_does_not_change_training_and_the_seed_does():
    def end(**settings):
        return weights(train(Config(model=normalised, rounds=3, local_steps=2, **settings)).folder)

    assert torch.equal(end(eval_every=1), end(eval_every=3))
    assert not torch.equal(end(seed=1), end(seed=2))


def test_a_notebooks_generators_are_left_alone():
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = generators()
    train(Config(model=normalised, rounds=1))
    assert generators() == before


@pytest.mark.charts
def test_labels_stay_text_in_pictures():
    labels = ["$\\oops{$", "_hidden"] * 5
    np.savez("data.npz", x=np.eye(10), y=labels)
    assert (train(Config(dataset="data.npz", rounds=0)).folder / "partition.png").stat().st_size > 1000
