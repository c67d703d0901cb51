"""What the card says is true of the model that it describes."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.inference.protection import protection
from tests.inference.runs import trained
from tests.support import metrics, status, write_clients

PRIVATE = {"dp": "example", "epsilon": 6, "rounds": 1, "local_steps": 1, "model": "linear"}
EXACT = "This page has exact figures"


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them would take most of the time."""
    monkeypatch.setattr("fedminimax.inference.card._curves", lambda _: [])


def card(*words):
    assert main(["card", *words]) == 0
    return Path("card.html").read_text()


def test_the_result_is_that_of_the_delivered_model_and_not_of_the_last():
    # The validation rows contradict the training rows, so training only makes them worse.
    kind, part = np.arange(900) % 3, np.repeat(["train", "validation", "test"], 300)
    for name, label in (("first", kind), ("second", (kind + (part == "train")) % 3)):
        pl.DataFrame({"kind": np.array(list("abc"))[kind], "part": part, "y": label}).write_csv(f"{name}.csv")
    settings = {"task": "classify", "model": "linear", "split_column": "part", "primal_lr": 1, "rounds": 10, "ema": 0}
    trained(**settings, dataset="first.csv", out="first")
    trained(**settings, dataset="second.csv", init="first", patience=1)
    assert (status("run")["best_round"], [row["accuracy"] for row in metrics("run")]) == (0, [1, 0])
    assert re.search("<td>accuracy</td><td>(.*?)</td>", card("run"))[1] == "1.000"


def test_a_plain_run_promises_no_privacy_and_a_simulation_no_masks():
    trained(dataset=write_clients(), secure_aggregation=True)
    assert "<p>The model was trained without differential privacy, so it may reveal training rows.</p>" in card("run")


def test_masks_are_said_to_hide_the_updates_and_no_more():
    _, masks = protection({"secure_aggregation": True}, spent=None, has_exact_figures=True)
    assert masks.startswith("The sites' updates were masked")


def test_only_a_page_without_exact_figures_is_covered_by_epsilon():
    train(Config(**PRIVATE, dataset=write_clients(), out="run"))
    shared = card("run")
    assert "Each row is protected with ε = 6 and δ = 1e-06, for all that the run shares." in shared
    assert EXACT not in shared
    assert EXACT in card("run/private")
    assert main(["evaluate", "run", "clients.npz", "--resamples", "100"]) == 0
    assert EXACT in card("run", "--evaluation", "evaluation")


def test_the_epsilon_is_that_of_the_held_out_rows_where_they_had_more_than_the_training():
    train(Config(**PRIVATE, dataset=write_clients(), out="run"))
    train(Config(out="run", rounds=2, epsilon=40))
    assert metrics("run")[-1]["epsilon"] < 20
    assert "ε = 40 " in card("run")


def test_the_card_names_what_epsilon_leaves_out():
    trained(dataset=write_clients(), model="linear", out="first")
    train(Config(**PRIVATE | {"dp": "client"}, dataset="clients.npz", statistics_epsilon=0, init="first", out="run"))
    page = card("run")
    for words in ("Each client is", "for the weights alone", "is trusted", "what the starting model had learnt", EXACT):
        assert words in page


def test_noise_from_a_stored_seed_is_not_called_protection():
    train(Config(**PRIVATE, dataset=write_clients(), privacy_seed="known", out="run"))
    assert 'privacy_seed = "known"' in Path("run/config.toml").read_text()
    page = card("run")
    assert "is protected" not in page
    assert "The model is not private" in page
