"""Which model a run hands over, and what it says when that is no good. All the rows are synthetic."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from fedminimax import Config, DivergedError, InputError, load, train
from fedminimax.cli import main
from fedminimax.metrics.binary import Decision
from tests.support import metrics, status


def write_table(rows=900, signal=1.0, share=0.4, columns=30, path="rows.csv"):
    """A fifth of the rows are marked as test. With so many columns of noise, a network soon overfits."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    risk = signal * x[:, 0] + rng.normal(size=rows)
    split = np.array(["train", "train", "train", "validation", "test"])[np.arange(rows) % 5]
    frame = pl.DataFrame(x.round(3)).with_columns(split=split, y=(risk > np.quantile(risk, 1 - share)).astype(int))
    frame.write_csv(path)
    frame.filter(split="test").write_csv("test.csv")
    quick = {"model": "table-net", "algorithm": "CDMA_NC", "clients": 4}
    return {"dataset": path, "split_column": "split", "positive": "1", **quick}


def test_a_run_stands_for_the_model_that_validation_chose(capsys):
    result = train(Config(**write_table(), rounds=60, eval_every=5, out="run"))
    rows, report = metrics("run"), json.loads(Path("run/report.json").read_text())
    best = max(rows, key=lambda row: row["val_auc"])
    assert 0 < best["round"] < 60
    assert (report["round"], report["test"]["auc"]) == (best["round"], pytest.approx(best["auc"]))
    assert f"In round {best['round']:.0f}: auc {best['auc']:.4f}" in capsys.readouterr().out
    torch.testing.assert_close(dict(result.model.state_dict()), load_file("run/best.safetensors"), rtol=0, atol=0)
    for name, row in (("run", best), ("run/model.safetensors", rows[-1])):
        scored = load(name).predict("test.csv")
        assert roc_auc_score(scored["y"].cast(int), scored["score"]) == pytest.approx(row["auc"])
    called = load("run").predict("test.csv").filter(y="1")["probability"] >= report["threshold"]
    assert called.mean() == pytest.approx(report["test"]["sensitivity"])
    assert Config(init="run").init.endswith("best.safetensors")


def test_a_handful_of_validation_rows_do_not_choose(capsys):
    train(Config(**write_table(share=0.05), rounds=60, eval_every=5, out="run"))
    assert status("run")["best_round"] < 60
    assert status("run")["model"] == "model.safetensors"
    assert "too few to go by" in capsys.readouterr().out


def test_a_calibration_never_reverses_the_order():
    logits = np.linspace(-2, 2, 40)
    probabilities = Decision.fitted(logits, positive=logits < -1).probability(logits)
    assert (np.diff(probabilities) > 0).all()
    assert probabilities == pytest.approx(0.25, abs=0.03)


# A tenth of the rows are positive, so in each step the first rates multiply b by 1 − 30·2p = −4.8, and the second α by
# 1 − 14·2p(1 − p) = −1.4. In so many rounds, either blows the loss up and stays far from overflowing.
@pytest.mark.parametrize(
    "flags", ["--primal-lr 30 --dual-lr 0.1 --rounds 4", "--dual-lr 14 --primal-lr 0.01 --rounds 20"]
)
def test_a_collapsed_run_is_not_finished_and_its_advice_works(flags, capsys):
    command = ["--algorithm", "CDMA_NC", "--local-steps", "2", "--score", "sigmoid", "--ema", "0", *flags.split()]
    assert main([*command, "--out", "run"]) == 3
    error = capsys.readouterr().err.splitlines()[-1]
    assert "blown up" in error
    assert status("run")["state"] == "collapsed"
    assert main([*command, "--out", "run"]) == 3  # Running it again does not make it sound.

    np.savez("new.npz", x=np.zeros((2, 1, 8, 8), np.uint8))
    for words in (["predict", "run", "new.npz", "--out", "new.csv"], ["export", "run", "--out", "new.onnx"]):
        assert main(words) == 2
        assert "is of no use, since training has collapsed" in capsys.readouterr().err

    advised = re.search(r"give (--.*?)\.$", error)[1].split()
    assert main([*command, *advised, "--rounds", "20", "--out", "again"]) == 0
    assert metrics("again")[-1]["auc"] > 0.75


def test_a_run_that_collapses_late_still_hands_over_its_best():
    settings = write_table(signal=3, columns=3) | {"primal_lr": 0.3, "dual_lr": 14, "warmup_rounds": 30}
    settings |= {"model": "mlp", "score": "sigmoid", "ema": 0.9}
    with pytest.raises(DivergedError, match="blown up"):
        train(Config(**settings, rounds=14, local_steps=4, eval_every=2, out="run"))
    with pytest.warns(UserWarning, match="collapsed later on"):
        scored = load("run").predict("test.csv")
    assert roc_auc_score(scored["y"].cast(int), scored["score"]) > 0.8
    with pytest.raises(InputError, match="of no use"):
        load("run/model.safetensors").predict("test.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "settings", "words"),
    [
        ({"signal": 0}, {}, "better than chance"),
        ({"signal": 0}, {"task": "classify"}, "better than chance"),
        ({"share": 0.1}, {"task": "robust"}, "commonest class"),
    ],
)
def test_a_model_that_has_not_learnt_says_so_wherever_it_goes(table, settings, words, capsys):
    train(Config(**write_table(**table), **settings, rounds=10, out="run"))
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert words in status("run")["shortfall"]
    for command in (["predict", "run", "test.csv", "--out", "new.csv"], ["export", "run", "--out", "new.onnx"]):
        assert main(command) == 0
        assert words in capsys.readouterr().err


def test_a_run_that_ends_worse_than_it_began_says_so():
    train(Config(task="saddle", algorithm="CDMA_NC", primal_lr=0.3, dual_lr=0.3, server_lr=8, rounds=1, out="run"))
    assert "no better than in round 0" in status("run")["shortfall"]


@pytest.mark.parametrize("task", ["auc", "classify", "fair"])
def test_a_model_that_has_learnt_rare_positives_is_not_doubted(task):
    train(Config(**write_table(rows=3000, share=0.03, signal=1.5, columns=3), task=task, rounds=30, out="run"))
    assert (status("run")["shortfall"], status("run")["warnings"]) == (None, [])


def test_the_best_of_a_run_that_diverged_at_once_says_that_it_is_untrained():
    with pytest.raises(DivergedError, match="non-finite"):
        train(Config(**write_table(), primal_lr=1e4, out="run"))
    with pytest.warns(UserWarning, match="untrained"):
        load("run/best.safetensors").predict("test.csv")
