"""The report, baselines and cross-validation."""

import contextlib
import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.training.build import deal_data, read_data
from fedminimax.training.trainer import Trainer
from tests.support import assert_same_run, build, metrics, status, weights

SITES = ["=east", "north", "only negatives"]


@pytest.fixture(autouse=True)
def sites():
    """Synthetic rows. At the first site the label follows one column, and at the second another."""
    rng = np.random.default_rng(0)
    site, x = np.repeat(range(3), 150), rng.normal(size=(450, 2))
    y = (x[np.arange(450), site % 2] > 0.7) & (site < 2)
    np.savez("sites.npz", x=x, y=y, client=np.array(SITES)[site])


def read_csv(path):
    with Path(path).open() as file:
        return {row[0]: row[1:] for row in csv.reader(file)}


def test_the_report_has_each_client_and_names_the_worst(capsys):
    result = train(Config(dataset="sites.npz", rounds=10, validation_share=0.2, out="run"))
    report, test = json.loads(Path("run/report.json").read_text()), read_data(result.config).test
    scores = result.model(test.values).diff().detach()
    expected = {
        name: roc_auc_score(test.labels[test.owners == name], scores[test.owners == name]) for name in SITES[:2]
    }
    assert {name: own["auc"] for name, own in report["clients"].items()} == pytest.approx(expected | {SITES[2]: None})
    assert report["worst_client"] == min(expected, key=expected.get)
    assert report["test"]["auc"] == pytest.approx(result.metrics[-1]["auc"])
    assert "only negatives  " in (output := capsys.readouterr().out)
    assert "undefined" in output


def test_an_auc_over_one_class_is_undefined_and_no_divergence(capsys):
    np.savez("one.npz", x=np.eye(4), y=[0, 1, 0, 0], x_test=np.eye(4), y_test=[0] * 4)
    assert main(["--dataset", "one.npz", "--rounds", "2", "--out", "run"]) == 0
    assert np.isnan(metrics("run")[-1]["auc"])
    output = capsys.readouterr()
    assert "auc undefined" in output.out
    assert "every test row is negative" in output.err


@pytest.mark.slow
def test_baselines_are_the_runs_that_one_would_make_by_hand():
    config = Config(dataset="sites.npz", rounds=15, batch_size=8, scale_inputs=False)
    train(config.replace(baselines=True, out="run"))
    data = read_data(config)
    own = data.train.select(np.flatnonzero(data.train.owners == "north"))
    for name, rows, batch_size in (("pooled", data.train, 24), ("alone-1", own, 8)):
        clients = {"client": rows.owners} if rows is own else {}
        np.savez("hand.npz", x=rows.values, y=rows.labels, x_test=data.test.values, y_test=data.test.labels, **clients)
        partition = {} if clients else {"partition": "iid", "clients": 1}
        train(config.replace(dataset="hand.npz", batch_size=batch_size, out=name, **partition))
        assert torch.equal(weights(f"run/{name}"), weights(name))

    table = read_csv("run/baselines.csv")
    assert list(table) == ["client", "'=east", "north", "only negatives", "(all)"]
    assert table["only negatives"] == ["nan"] * 3
    assert float(table["north"][1]) > 0.95  # Alone, a site's own rule is easy.
    federated, _, pooled = map(float, table["(all)"])
    assert [federated, pooled] == [metrics("run")[-1]["auc"], metrics("pooled")[-1]["auc"]]
    assert status("run")["state"] == "finished"
    train(config.replace(rounds=1, overwrite=True, out="run"))
    assert not [path for path in Path("run").iterdir() if path.is_dir() and path.name not in ("checkpoint", "private")]


def test_cross_validation_resumes_and_equals_its_single_folds(monkeypatch, capsys):
    words, rounds, play_round = ["--dataset", "sites.npz", "--rounds", "4", "--folds", "3"], [], Trainer.play_round

    def counted(trainer):
        rounds.append(trainer.server.round)
        if len(rounds) == 6:
            signal.raise_signal(signal.SIGTERM)
        play_round(trainer)

    monkeypatch.setattr(Trainer, "play_round", counted)
    assert main([*words, "--out", "run"]) == 143
    assert status("run")["state"] == "interrupted"
    assert capsys.readouterr().err.endswith(f"To go on: fedminimax --out {Path('run').absolute()}\n")
    result = train(Config(out="run"))
    assert len(rounds) == 12
    assert main([*words, "--fold", "2", "--out", "second"]) == 0
    assert_same_run("run/fold-2", "second")

    aucs = [metrics(f"run/fold-{fold}")[-1]["auc"] for fold in (1, 2, 3)]
    table = read_csv("run/folds.csv")
    assert [row["auc"] for row in result.metrics] == aucs
    assert [float(table[name][0]) for name in ("mean", "deviation")] == pytest.approx(
        [np.mean(aucs), np.std(aucs, ddof=1)]
    )
    with pytest.raises(InputError, match="--folds 3, not 4"):
        train(Config(folds=4, out="run"))
    stored = Path("run/config.toml").read_text()
    with pytest.raises(InputError, match="past --rounds 2"):
        train(Config(rounds=2, out="run"))
    assert (status("run")["state"], Path("run/config.toml").read_text()) == ("finished", stored)
    assert read_csv("run/folds.csv") == table
    with pytest.raises(InputError, match="a model for each fold"):
        load("run")


def test_folds_and_baselines_combine_for_a_task_without_a_report():
    result = train(Config(task="classify", clients=2, rounds=1, folds=2, baselines=True, out="run"))
    own = ["accuracy", "test_loss", "top5_accuracy"]
    assert list(result.metrics[0]) == ["fold", *own, "alone_accuracy", "pooled_accuracy"]
    assert result.metrics[1]["pooled_accuracy"] == metrics("run/fold-2/pooled")[-1]["accuracy"]


@pytest.mark.parametrize("partition", ["iid", "label", "dirichlet", "quantity"])
def test_a_group_stays_on_one_client(partition):
    rng = np.random.default_rng(0)
    rows = [f"p{rng.integers(60)},{rng.normal()},{rng.integers(2)}" for _ in range(400)]
    Path("visits.csv").write_text("\n".join(["patient,value,sick", *rows]))
    config = Config(dataset="visits.csv", group_column="patient", clients=7, partition=partition)
    data = read_data(config)
    dealt = deal_data(config, data)[1]
    held = [set(data.train.groups[dealt[client]]) for client in range(7)]
    assert sum(map(len, held)) == len(set(data.train.groups))
    assert sorted(dealt.rows) == list(range(len(data.train)))


def test_clients_that_are_dealt_anew_are_compared_on_all_rows():
    train(Config(dataset="sites.npz", partition="iid", clients=2, rounds=1, baselines=True, out="run"))
    assert float(read_csv("run/baselines.csv")["1"][1]) == metrics("run/alone-1")[-1]["auc"]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ((["yes", "no"], ["1", "0"]), {"positive": "yes"}, "has the labels '0' and '1', but a.csv has 'no' and 'yes'"),
        ((["yes", "no"], ["yes", "no", "yse"]), {}, "the label has 3 values"),
        ((["yes", "no"], ["1", "0"]), {"positive": "yes,1"}, None),
    ],
)
def test_doubtful_labels_are_not_guessed_at(labels, settings, message):
    Path("folder").mkdir()
    for name, own in zip("ab", labels, strict=True):
        rows = (f"{row % 7},{own[row % len(own)]}" for row in range(60))
        Path(f"folder/{name}.csv").write_text("\n".join(["dose,sick", *rows]))
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        assert build(dataset="folder", **settings).task.p == pytest.approx(0.5, abs=0.02)
