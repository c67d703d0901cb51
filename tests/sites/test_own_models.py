"""Personal layers and fine-tuning at real sites. The patients are synthetic, and one site reverses its labels."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file

from fedminimax import Config, load
from fedminimax.cli import main
from fedminimax.sites.coordinator.site_owners import last_orders
from fedminimax.sites.site.disclosure import disclosure
from tests.sites.support import NAMES, UNMASKED, invite, log, simulate, spies
from tests.support import CHECKOUT, TO_ROUNDING, gap, metrics, weights

FLAGS = ["--task", "classify", "--model", "mlp", "--algorithm", "FedAvg", "--local-steps", 5, "--rounds", 6]
FLAGS += ["--eval-every", 2, "--primal-lr", 0.2]
PERSONAL = [*FLAGS, "--personal", "head"]
WITH_BATCH_NORM = """
from torch import nn


def build(shape, outputs):
    return nn.Sequential(nn.BatchNorm1d(shape[0], momentum=0.5), nn.Linear(shape[0], outputs))
"""


def write_patients(reversed_at="west"):
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        rng, rows = np.random.default_rng(number), 300 + 50 * number
        age, dose = rng.normal(50, 10, rows).round(6), rng.normal(5, 2, rows).round(6)
        is_ill = (age + 5 * dose > 75) != (site == reversed_at)
        pl.DataFrame({"age": age, "dose": dose, "ill": np.where(is_ill, "yes", "no")}).write_csv(f"data/{site}.csv")


def hold_study(programs, *words, **options):
    programs.serve(*words, **options)
    for site in NAMES:
        programs.join(site)
    programs.finish()


def own_weights(file, client=0):
    return torch.cat([rows[client].flatten() for _, rows in sorted(load_file(file).items())])


def sent(site):
    return [json.loads(line) for line in Path(f"runs/{site}/sent.jsonl").read_text().splitlines()]


def assert_own_models_are_those_of(simulated):
    for client, site in enumerate(NAMES):
        expected = own_weights(f"{simulated}/personal.safetensors", client)
        assert gap(own_weights(f"runs/{site}/personal.safetensors"), expected) < TO_ROUNDING


def test_each_site_of_a_masked_study_gets_and_uses_the_own_model_of_the_simulation(programs, capsys):
    write_patients()
    invite(*NAMES)
    hold_study(programs, *PERSONAL)
    simulated = simulate(*PERSONAL)
    assert_own_models_are_those_of(simulated)
    for name in ("personal_accuracy", "val_personal_accuracy"):
        assert [row[name] for row in metrics("run")] == pytest.approx([row[name] for row in metrics(simulated)])
    assert not list(Path("run").rglob("personal.*"))
    assert all(each["tensors"].keys() == {"words", "numbers"} for each in sent("west") if "tensors" in each)
    own_figures = pl.read_csv("runs/west/personal.csv").drop("shared_accuracy")
    assert own_figures.equals(pl.read_csv(f"{simulated}/personal.csv").drop("shared_accuracy")[2])
    assert "personal_accuracy" in pl.read_csv("runs/west/metrics.csv").columns

    capsys.readouterr()
    assert main(["predict", "runs/west", "data/west.csv", "--out", "own.csv"]) == 0
    assert main(["evaluate", "runs/west", "data/west.csv", "--resamples", "100"]) == 0
    assert capsys.readouterr().out.count("Using the own model of the site west") == 2
    own = pl.read_csv("own.csv")
    assert (own["prediction"] == own["ill"]).mean() > 0.85
    shared = load("runs/west/model.safetensors").predict("data/west.csv")
    assert shared["score"].equals(load("run").predict("data/west.csv")["score"])
    assert main(["card", "runs/west", "--evaluation", "evaluation"]) == 2
    assert "west/model.safetensors without --client" in capsys.readouterr().err


def test_without_masks_the_coordinator_has_each_sites_figures_and_the_shared_copy_learns(programs):
    write_patients(reversed_at="")
    invite(*NAMES)
    hold_study(programs, *PERSONAL, *UNMASKED)
    simulated = simulate(*PERSONAL)
    assert_own_models_are_those_of(simulated)
    assert pl.read_csv("run/personal.csv")["personal_accuracy"].equals(
        pl.read_csv(f"{simulated}/personal.csv")["personal_accuracy"]
    )
    assert metrics("run")[-1]["accuracy"] > 0.85


@pytest.mark.slow
def test_a_killed_study_ends_with_the_unbroken_ones_models(programs):
    write_patients()
    invite(*NAMES)
    words = [*PERSONAL, "--primal-lr", "auto", "--checkpoint-every", 3]
    hold_study(programs, *words, out="whole")
    shutil.move("runs", "unbroken")
    programs.serve(*words, changes=[partial(spies.coordinator_crashing, "has the seeds", 5)])
    for site in NAMES:
        programs.join(site)
    assert programs.status("serve") == 9
    programs.kill("west")
    programs.serve(*words, listen=programs.address)
    programs.join("west")
    programs.finish()
    assert torch.equal(weights("run"), weights("whole"))
    for site in NAMES:
        assert torch.equal(*(own_weights(f"{runs}/{site}/personal.safetensors") for runs in ("runs", "unbroken")))


@pytest.mark.slow
def test_a_finished_study_can_be_fine_tuned_and_hands_the_models_out_again(programs):
    write_patients()
    invite(*NAMES)
    hold_study(programs, *FLAGS)
    hold_study(programs, *FLAGS, "--fine-tune-steps", 30)
    simulated = simulate(*FLAGS, "--fine-tune-steps", 30)
    assert_own_models_are_those_of(simulated)
    assert "personal_accuracy" in log("serve")

    shutil.rmtree("runs")
    hold_study(programs, "--join-time", "1m")
    assert_own_models_are_those_of(simulated)


@pytest.mark.parametrize("words", [[], pytest.param(UNMASKED, marks=pytest.mark.slow)], ids=["masked", "unmasked"])
def test_in_a_private_study_the_own_model_and_its_figures_stay_in_the_sites_private_folder(words, programs):
    write_patients()
    invite(*NAMES)
    hold_study(programs, *PERSONAL, "--dp", "example", "--epsilon", 8, "--clip", 1, *words)
    assert {path.parent.name for path in Path().rglob("personal.*")} == {"private"}
    assert not Path("run/private").exists()
    assert "personal_" not in Path("runs/west/sent.jsonl").read_text() + Path("run/metrics.csv").read_text()
    assert metrics("run")[-1]["epsilon"] == pytest.approx(8, rel=0.01)
    assert "personal_accuracy" in pl.read_csv("runs/west/private/metrics.csv").columns
    with pytest.warns(UserWarning, match="ε does not cover the model of client west"):
        load("runs/west").predict("data/west.csv")


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], UNMASKED], ids=["masked", "unmasked"])
def test_the_shared_model_gets_statistics_for_a_personal_batch_norm(words, programs):
    """With those it calls all the rows of two sites alike, which must not cost the sites their own models."""
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        x = np.random.default_rng(number).normal(10 * number, 1, (200, 2)).astype(np.float32)
        np.savez(f"data/{site}.npz", x=x, y=(x[:, 0] > 10 * number).astype(int))
    Path("net.py").write_text(WITH_BATCH_NORM)
    invite(*NAMES)
    programs.serve(*FLAGS, "--model", "net.py:build", "--personal", "0", *words)
    for site in NAMES:
        programs.join(site, "--model", "net.py:build", file=f"data/{site}.npz")
    programs.finish()
    means = [load(run).network[0].running_mean.mean().item() for run in ("run", *(f"runs/{site}" for site in NAMES))]
    assert means == pytest.approx([10, 0, 10, 20], abs=0.6)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "in place of its own layers (head), each update has a step for the shared model's copy"),
        ({"personal": (), "fine_tune_steps": 5}, "stays here; at the end, its main metric leaves"),
        ({"dp": "example", "epsilon": 3}, "its figures stay here too"),
    ],
)
def test_the_consent_screen_says_what_leaves_of_the_own_model(settings, said):
    config = Config(**{"dataset": "table-at-sites", "personal": "head"} | settings)
    assert said in " ".join(disclosure(config, Config(), "table").split())


def test_a_gan_is_refused_before_any_site_is_waited_for(capsys):
    invite(*NAMES)
    assert main(["serve", "--listen", "127.0.0.1:0", "--task", "gan", "--personal", "discriminator"]) == 2
    assert "not judged on held-out rows" in capsys.readouterr().err


def test_the_first_format_of_a_sites_own_model_and_of_its_orders_still_opens():
    """They are from the masked study above."""
    stored = CHECKOUT / "tests/sites/own-1"
    patients = pl.DataFrame({"age": [30.0, 70.0], "dose": [3.0, 7.0]})
    assert load(stored / "west").predict(patients)["prediction"].to_list() == ["yes", "no"]
    order, states, start = last_orders(stored / "run")
    assert (order.round, order.steps, order.rate, [*states], [*start]) == (6, 20, 0.2, [*NAMES], ["z"])


@pytest.mark.parametrize("own", [["--personal", "head"], ["--fine-tune-steps", "5"]])
def test_limits_are_refused_since_the_sites_own_models_would_break_them(own, capsys):
    invite(*NAMES)
    limited = ["--task", "constrained", "--constraint", "false_positive_rate", "--max-fpr", "0.2"]
    assert main(["serve", "--listen", "127.0.0.1:0", *limited, *own]) == 2
    assert "once each site changes its own model" in capsys.readouterr().err
